"""Drafts that a small model makes a block at a time: DFlash and DSpark."""

from vllm_cairn import hookimpl


@hookimpl
def cairn_drafters() -> dict[str, str]:
    return dict.fromkeys(("dflash", "dspark"), "vllm_cairn_dspark._drafter:BlockDrafter")


@hookimpl
def cairn_models() -> dict[str, str]:
    dspark = "vllm_cairn_dspark._model:DSparkModel"
    return {
        "DFlashDraftModel": "vllm_cairn_dspark._model:DFlashModel",
        "Qwen3DSparkModel": dspark,
        "K3DSparkModel": dspark,
    }
