"""MXFP4 weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl
from vllm_cairn_checkpoints.names import registered

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.quantization import QuantScheme


@hookimpl
def cairn_quantizations() -> dict[str, str]:
    return registered("mxfp4")


@hookimpl
def cairn_quant_schemes() -> list[QuantScheme]:
    from vllm_cairn_mxfp4._schemes import Mxfp4Scheme

    return [Mxfp4Scheme()]


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_mxfp4._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_mxfp4._examples import TRIALS

    return TRIALS
