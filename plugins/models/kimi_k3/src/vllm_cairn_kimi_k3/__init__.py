"""Kimi K3, and Kimi Linear."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.checks import Example


@hookimpl
def cairn_features() -> list[str]:
    return ["kimi"]


@hookimpl
def cairn_models() -> dict[str, str]:
    return {
        "KimiLinearForCausalLM": "vllm_cairn_kimi_k3._model:KimiForCausalLM",
        "KimiK3ForConditionalGeneration": "vllm_cairn_kimi_k3._with_images:KimiWithImages",
    }


@hookimpl
def cairn_quantizations() -> dict[str, str]:
    return {"mxfp4_experts": "vllm_cairn_kimi_k3._quantization:Mxfp4Experts"}


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_kimi_k3._examples import EXAMPLES

    return EXAMPLES
