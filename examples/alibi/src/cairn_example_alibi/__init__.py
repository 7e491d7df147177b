"""A provider of attention for one variant."""

from vllm_cairn import hookimpl


@hookimpl
def cairn_attention() -> dict[str, type]:
    from cairn_example_alibi._attention import AlibiAttention

    return {"decoder": AlibiAttention}
