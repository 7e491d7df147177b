"""Giving a model's layers their codings."""

import logging
from collections import Counter
from collections.abc import Iterator

import attrs
from torch import nn

from vllm_cairn import StartupError
from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import PagedLayer
from vllm_cairn.loading import ModelEdit
from vllm_cairn_int8_cache._choice import FLAGS, Choice
from vllm_cairn_int8_cache._codings import coding_for
from vllm_cairn_int8_cache._declared import place_of
from vllm_cairn_paged.coding import CodableLayer
from vllm_cairn_paged.layer import PagedAttention

_log = logging.getLogger("vllm.cairn")


class FlaggedAttention(PagedAttention):
    """Takes the layers to which vLLM passes the flag. They get their coding like all others."""

    supports = frozenset({"kv_cache_dtype"})

    @classmethod
    def accepts(cls, shape: AttentionShape) -> bool:
        return shape.extras.get("kv_cache_dtype") in FLAGS

    def __init__(self, shape: AttentionShape) -> None:
        super().__init__(attrs.evolve(shape, extras={}))


class CodeCaches(ModelEdit):
    def __init__(self, choice: Choice) -> None:
        self._choice = choice

    def built(self, model: nn.Module) -> None:
        counts: Counter[str] = Counter()
        for name, layer in paged_layers(model):
            if not isinstance(layer, CodableLayer):
                self._require_no_stored_scales(name)
            elif layer.content:
                is_index = layer.content == "index keys"
                shape = layer.cache_shape
                is_sparse = shape.contiguous_entries or hasattr(shape, "selected_block")
                if scales := self._choice.scales(place_of(name), is_index, is_sparse):
                    layer.coding = coding_for(layer.content, layer.cache_shape, scales == "stored")
                    counts[f"{layer.content} with scales {scales}"] += 1
        if counts:
            listed = ", ".join(f"{what} in {count} layers" for what, count in counts.items())
            _log.info("The cache is in int8: %s.", listed)

    def _require_no_stored_scales(self, name: str) -> None:
        declared = self._choice.declared
        if declared and self._choice.scales(place_of(name), False, False) == "stored":
            raise StartupError(
                f"{declared.file} declares an int8 cache for {name}, whose attention has none.",
                'Set "use_checkpoint_cache" to false in --additional-config.',
            )


def paged_layers(model: nn.Module) -> Iterator[tuple[str, PagedLayer]]:
    for name, module in model.named_modules():
        layer = getattr(getattr(module, "impl", None), "attention", module)
        if isinstance(layer, PagedLayer) and layer.cache_spec is not None:
            yield name, layer
