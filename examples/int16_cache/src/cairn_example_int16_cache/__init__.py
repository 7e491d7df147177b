"""A cache kind, and the attention that declares it."""

from vllm_cairn import hookimpl


@hookimpl
def cairn_caches() -> dict[type, type]:
    from cairn_example_int16_cache._cache import Int16Kind, Int16Spec

    return {Int16Spec: Int16Kind}


@hookimpl
def cairn_attention() -> dict[str, type]:
    from cairn_example_int16_cache._attention import Int16Attention

    return {"decoder": Int16Attention}
