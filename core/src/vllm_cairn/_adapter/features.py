"""Refusing the features that no plugin provides, and warning of settings that have no effect."""

from __future__ import annotations

import copy
import dataclasses
import logging
import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from vllm_cairn._compose.composition import catalogue
from vllm_cairn.errors import StartupError, suggest
from vllm_cairn.features import FEATURES, Feature
from vllm_cairn.settings import Settings

_log = logging.getLogger("vllm.cairn")
_NO_EFFECT = "%s has no effect: it is for vLLM's own runner, compiler or GPU kernels."


def absent(settings: Settings) -> Iterator[StartupError]:
    """The refusal of each feature that is asked for and not provided."""
    config, provided = settings.vllm_config, settings.plugins.features()
    if "kv_quantization" not in provided and _asks_for_no_cache_dtype(config):
        config.cache_config.cache_dtype = "auto"
    for feature in (each for each in FEATURES if each.name == "kv_quantization"):
        if _is_on(feature, config) and _is_vllms_choice(config, feature.setting):
            _reset(feature.setting, config)  # A plugin would take it for the user's wish.
    for feature in (
        each for each in FEATURES if each.name not in provided and _is_on(each, config)
    ):
        what, remedy = feature.what, feature.remedy or f"Start without {feature.what}."
        if feature.chosen_by_vllm and _is_vllms_choice(config, feature.setting):
            if feature.chosen_by_vllm == "tuning":
                _reset(feature.setting, config)
                continue
            what, remedy = "The model", "Serve another model."
        hint = settings.plugins.hint("features", feature.name)
        yield StartupError(
            f"{what} needs the feature '{feature.name}', which no plugin in use provides.",
            f"{hint} Or {remedy[0].lower()}{remedy[1:]}" if hint else remedy,
        )


def drop_gpu_graph_sizes(config: Any) -> None:
    """For some models vLLM asks for many more graphs than usual. The device has its own sizes."""
    names = (name for name in vars(config.compilation_config) if "cudagraph_capture" in name)
    paths = [path for name in names if _value(path := f"compilation_config.{name}", config)]
    for path in paths if paths and _is_vllms_choice(config, *paths) else ():
        _reset(path, config)


def settle_cache_dtype(config: Any) -> None:
    """The model's own dtype is "auto", once plugins have seen that the user insists on floats."""
    if config.cache_config.cache_dtype == str(config.model_config.dtype).removeprefix("torch."):
        config.cache_config.cache_dtype = "auto"


def warn_of_unused(settings: Settings) -> None:
    config, names = settings.vllm_config, {feature.name for feature in FEATURES}
    for package, name in settings.plugins.offers("cairn_features"):
        if name not in names:
            _log.warning(
                "%s claims '%s', which is no feature. %s", package, name, suggest(name, names)
            )
    for name in sorted(os.environ):
        if any(fnmatchcase(name, pattern) for pattern in catalogue()["unused variables"]):
            _log.warning(_NO_EFFECT, name)
    for path in catalogue()["unused settings"]:
        value = _value(path, config)
        if (
            value is not None
            and value != _default(path, config)
            and not _is_vllms_choice(config, path)
        ):
            _log.warning(_NO_EFFECT, path)


def _value(path: str, config: Any) -> Any:
    if path.startswith("env."):
        return os.environ.get(path.removeprefix("env."))
    for name in path.split("."):
        config = getattr(config, name, None)  # An older vLLM may lack it.
    return config


def _is_on(feature: Feature, config: Any) -> bool:
    value = _value(feature.setting, config)
    is_off = value in (None, [], (), {}) or getattr(value, "name", value) in feature.off
    return not is_off and (not feature.contains or feature.contains in str(value))


def _asks_for_no_cache_dtype(config: Any) -> bool:
    """It may be the model's own, or one that vLLM took from the checkpoint's description."""
    from vllm.utils.torch_utils import resolve_kv_cache_dtype_string

    model = config.model_config
    own = str(model.dtype).removeprefix("torch.")
    return config.cache_config.cache_dtype in (own, resolve_kv_cache_dtype_string("auto", model))


def _is_vllms_choice(config: Any, *paths: str) -> bool:
    """Whether vLLM's defaults for this model give the same values, had the user given none."""
    unset = copy.deepcopy(config)
    for path in paths:
        _reset(path, unset)
    vars(unset.model_config)["config_updated"] = False
    unset.try_verify_and_update_config()
    return all(_value(path, unset) == _value(path, config) for path in paths)


def _default(path: str, config: Any) -> Any:
    section, _, name = path.rpartition(".")
    declared = type(_value(section, config) if section else config)
    if section in ("", "model_config", "speculative_config", "model_config.multimodal_config"):
        field = next(each for each in dataclasses.fields(declared) if each.name == name)
        return getattr(field.default, "default", field.default)  # pydantic's hold it inside.
    return None if name == "cudagraph_mode" else getattr(declared(), name)


def _reset(path: str, config: Any) -> None:
    section, _, name = path.rpartition(".")
    setattr(_value(section, config) if section else config, name, _default(path, config))
