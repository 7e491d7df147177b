"""FP8 checkpoints, converted to W8A8 while loading."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl
from vllm_cairn_checkpoints.names import registered

if TYPE_CHECKING:
    from vllm_cairn.quantization import QuantScheme


@hookimpl
def cairn_quantizations() -> dict[str, str]:
    return registered("fp8")


@hookimpl
def cairn_quant_schemes() -> list[QuantScheme]:
    from vllm_cairn_fp8._schemes import Fp8Scheme

    return [Fp8Scheme()]
