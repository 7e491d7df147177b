"""4-bit and 8-bit weights from AWQ, GPTQ, compressed-tensors and ModelSlim."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl
from vllm_cairn_checkpoints.names import registered

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.quantization import QuantScheme


@hookimpl
def cairn_quantizations() -> dict[str, str]:
    return registered("awq", "gptq", "auto-round")


@hookimpl
def cairn_quant_schemes() -> list[QuantScheme]:
    from vllm_cairn_wna16._schemes import Awq, CompressedTensors, Gptq, ModelSlim

    return [Awq(), CompressedTensors(), Gptq(), ModelSlim()]


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_wna16._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_wna16._examples import TRIALS

    return TRIALS
