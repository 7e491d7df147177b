"""Int8 weights and activations."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.loading import ModelEdit, WeightLoader
    from vllm_cairn.settings import Settings

_METHODS = {"ascend": "ModelSlim", "compressed-tensors": "CompressedTensors", "w8a8": "OnLoading"}


@hookimpl
def cairn_quantizations() -> dict[str, str]:
    return {method: f"vllm_cairn_w8a8._methods:{name}" for method, name in _METHODS.items()}


@hookimpl
def cairn_configure(settings: Settings) -> None:
    from vllm_cairn_w8a8._methods import detect

    detect(settings.vllm_config)


@hookimpl
def cairn_model_edits(settings: Settings) -> list[ModelEdit]:
    model = settings.vllm_config.model_config
    # vLLM reads the head's matrix directly when it is to be applied in another dtype.
    if model.quantization != "w8a8" or model.head_dtype != model.dtype:
        return []
    from vllm_cairn_w8a8._layers import QuantizeVocabulary

    return [QuantizeVocabulary()]


@hookimpl
def cairn_weight_loader(settings: Settings) -> WeightLoader | None:
    config = settings.vllm_config
    if config.model_config.quantization not in _METHODS:
        return None
    from vllm_cairn_w8a8._loader import Int8Loader

    return None if config.load_config.load_format == "dummy" else Int8Loader(settings)


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_w8a8._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_w8a8._examples import TRIALS

    return TRIALS
