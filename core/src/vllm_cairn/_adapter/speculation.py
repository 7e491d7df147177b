"""vLLM's speculative methods, and the configuration of a draft model."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from pkgutil import resolve_name
from typing import Any, get_args

import attrs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.config.speculative import SpeculativeMethod
from vllm.v1.worker.gpu.spec_decode import speculator_config

from vllm_cairn._adapter import layouts
from vllm_cairn._compose import composition
from vllm_cairn.errors import StartupError
from vllm_cairn.settings import Settings

_PACKAGES = {
    **dict.fromkeys(["ngram", "ngram_gpu", "suffix"], "vllm-cairn-lookup"),
    **dict.fromkeys(["eagle", "eagle3", "mtp", "draft_model"], "vllm-cairn-eagle"),
    **dict.fromkeys(["dflash", "dspark"], "vllm-cairn-dspark"),
}


class PluginMethod(speculator_config.SpeculatorConfig):
    speculator_class = "vllm_cairn.drafting.Drafter"  # Only vLLM's own runner would build it.
    supported_options = frozenset({"speculator_options"})


def register_methods(names: Iterable[str]) -> None:
    for name in set(names) - set(get_args(SpeculativeMethod)):
        speculator_config.register_speculative_method(name, PluginMethod)


def method_config(method: str) -> Any:
    """What vLLM wants as the `speculator_config_class` of a draft model's class."""
    return resolve_name(speculator_config._CONFIG_BY_METHOD[method])


def drafter_name(config: VllmConfig, drafters: Mapping[str, str]) -> str:
    spec: Any = config.speculative_config
    if (method := spec.custom_method or spec.method) not in drafters:
        remedy = f"Choose from: {', '.join(sorted(drafters)) or 'none'}."
        raise StartupError(
            f"--speculative-config has the method '{method}', which no plugin in use provides.",
            composition.how_to_get(_PACKAGES[method]) if method in _PACKAGES else remedy,
        )
    return drafters[method]


def review(config: VllmConfig) -> None:
    """Refuse a draft that nothing can run."""
    spec: Any = config.speculative_config
    # Of the methods without a model, some name the target here, and others nothing.
    spec.draft_model_config = spec.draft_model_config or spec.target_model_config
    drafter_name(config, composition.current().drafters())
    if spec.draft_model_config is spec.target_model_config:
        return
    try:
        layouts.refuse_misfit(spec.draft_model_config, config.parallel_config)
    except StartupError as misfit:
        raise StartupError(f"The draft model does not fit. {misfit.cause}", misfit.remedy) from None


def shares_checkpoint(config: VllmConfig) -> bool:
    """Whether the draft's weights lie among the target's, as an MTP layer's do."""
    spec: Any = config.speculative_config
    return bool(spec and spec.draft_model_config.model == config.model_config.model)


def draft_settings(settings: Settings) -> Settings:
    config: Any = copy.copy(settings.vllm_config)
    spec = config.speculative_config
    # It reads every token of the target, so its tables must be as long.
    config.model_config = copy.copy(spec.draft_model_config)
    config.model_config.max_model_len = settings.max_length
    config.load_config = spec.draft_load_config or config.load_config
    config.quant_config = VllmConfig.get_quantization_config(
        config.model_config, config.load_config
    )
    parallel = config.parallel_config = copy.copy(config.parallel_config)
    parallel.pipeline_parallel_size = 1
    parallel.enable_expert_parallel &= config.model_config.is_moe
    compilation = config.compilation_config = copy.copy(config.compilation_config)
    compilation.static_forward_context, compilation.static_all_moe_layers = {}, []
    if spec.enforce_eager:
        compilation.cudagraph_mode = CUDAGraphMode.NONE
    return attrs.evolve(settings, vllm_config=config, is_draft=True)
