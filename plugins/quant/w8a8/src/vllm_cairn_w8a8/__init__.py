"""Int8 weights and activations."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.loading import ModelEdit, WeightTransform
    from vllm_cairn.quantization import QuantScheme
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_quantizations() -> dict[str, str]:
    return {"w8a8": f"{__name__}._methods:OnLoading"}


@hookimpl
def cairn_quant_schemes() -> list[QuantScheme]:
    from vllm_cairn_w8a8._methods import Int8Scheme

    return [Int8Scheme()]


@hookimpl
def cairn_model_edits(settings: Settings) -> list[ModelEdit]:
    model = settings.vllm_config.model_config
    # vLLM reads the head's matrix directly when it is to be applied in another dtype.
    if model.quantization != "w8a8" or model.head_dtype != model.dtype:
        return []
    from vllm_cairn_w8a8.vocabulary import QuantizeVocabulary

    return [QuantizeVocabulary()]


@hookimpl
def cairn_weight_transforms(settings: Settings) -> list[WeightTransform]:
    config = settings.vllm_config
    if not config.model_config.quantization or config.load_config.load_format == "dummy":
        return []
    from vllm_cairn_w8a8._transform import ReceiveInt8

    return [ReceiveInt8(settings)]


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_w8a8._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_w8a8._examples import TRIALS

    return TRIALS
