"""4-bit weights with int8 activations."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.loading import ModelEdit
    from vllm_cairn.quantization import QuantScheme
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_quantizations() -> dict[str, str]:
    return {"w4a8": f"{__name__}._on_loading:OnLoading"}


@hookimpl
def cairn_quant_schemes() -> list[QuantScheme]:
    from vllm_cairn_w4a8._schemes import CompressedTensors, ModelSlim

    return [CompressedTensors(), ModelSlim()]


@hookimpl
def cairn_model_edits(settings: Settings) -> list[ModelEdit]:
    model = settings.vllm_config.model_config
    # vLLM reads the head's matrix directly when it is to be applied in another dtype.
    if model.quantization != "w4a8" or model.head_dtype != model.dtype:
        return []
    from vllm_cairn_w8a8.vocabulary import QuantizeVocabulary

    return [QuantizeVocabulary()]


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_w4a8._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_w4a8._examples import TRIALS

    return TRIALS
