"""Keeping requests with different salts apart in the server's cache of preprocessed media.

That cache goes by an item's content or `uuid`, and by the options that it was decoded with. So a
subclass of each of vLLM's renderers adds the salt to those options, once decoding is over.
"""

from functools import cache
from pkgutil import resolve_name
from typing import Any

from vllm.renderers.base import BaseRenderer
from vllm.renderers.registry import RENDERER_REGISTRY

from vllm_cairn_multimodal._sounds import refuse_empty_sounds


def salt_renderers() -> None:
    renderers = RENDERER_REGISTRY.renderers  # `register` would warn of each.
    for mode, (module, name) in renderers.items():
        if module != __name__:
            renderers[mode] = __name__, f"{module}:{name}".replace(".", "/")


def __getattr__(name: str) -> type:
    """The registry imports a renderer by its name, and only if it is used."""
    if ":" not in name:
        raise AttributeError(name)
    return _salted(resolve_name(name.replace("/", ".")))


@cache
def _salted(renderer: type) -> type:
    return type(renderer.__name__, (_Salting, renderer), {})


class _Salting(BaseRenderer[Any]):
    def _process_tokens(self, prompt: Any, *, skip_mm_cache: bool = False) -> Any:
        return super()._process_tokens(_with_salt(prompt), skip_mm_cache=skip_mm_cache)

    async def _process_tokens_async(self, prompt: Any, *, skip_mm_cache: bool = False) -> Any:
        return await super()._process_tokens_async(_with_salt(prompt), skip_mm_cache=skip_mm_cache)


def _with_salt(prompt: Any) -> Any:
    if not (media := prompt.get("multi_modal_data")):
        return prompt
    refuse_empty_sounds(media)
    salt, options = prompt.get("cache_salt"), dict(prompt.get("media_io_kwargs") or {})
    for modality in media:
        # Also without a salt, or a client could give another's among these options.
        if salt or "cache_salt" in options.get(modality, ()):
            options[modality] = {**options.get(modality, {}), "cache_salt": salt}
    return {**prompt, "media_io_kwargs": options}
