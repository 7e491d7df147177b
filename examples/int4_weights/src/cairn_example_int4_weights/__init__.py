"""A scheme for some of a checkpoint's layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.quantization import QuantScheme


@hookimpl
def cairn_quant_schemes() -> list[QuantScheme]:
    from cairn_example_int4_weights._scheme import Int4Scheme

    return [Int4Scheme()]
