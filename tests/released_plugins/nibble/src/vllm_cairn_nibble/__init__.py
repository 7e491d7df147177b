"""A quantization method. Cairn imports this module before torch, so it stays light."""

from vllm_cairn import hookimpl

METHOD = "nibble_int4"


@hookimpl
def cairn_quantizations() -> dict[str, str]:
    return {METHOD: f"{__name__}._method:Int4"}
