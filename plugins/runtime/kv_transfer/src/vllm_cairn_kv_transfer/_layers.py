"""Cairn's caches as a connector expects to find them."""

import copy
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend

from vllm_cairn import StartupError
from vllm_cairn.caches import CacheShape
from vllm_cairn.services import Worker


class _CacheHolder(AttentionLayerBase):
    """A layer in which a KV connector finds a cache that exists already."""

    def __init__(self, cache: Tensor, backend: type[AttentionBackend]) -> None:
        self.kv_cache = cache
        self._backend = backend

    def get_attn_backend(self) -> type[AttentionBackend]:
        return self._backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> None:
        """It needs no other."""


def views_of(worker: Worker) -> dict[str, Tensor]:
    """Each is [blocks, heads, tokens, width], but a block's inside is in the device's own order.

    So only whole blocks may be moved. Each region after a layer's first is a layer of its own.
    """
    size, pages = worker.device.settings.vllm_config.cache_config.block_size, worker.pages()
    for name in (each for group in worker.cache_plan.kv_cache_groups for each in group.layer_names):
        is_here = any(name in tensor.layers for tensor in worker.cache_plan.kv_cache_tensors)
        if is_here and (name not in pages or any(r.shape[1] % size for r in pages[name][1])):
            raise StartupError(
                f"The cache of {name} is of a kind that cannot be transferred.",
                "Start without --kv-transfer-config.",
            )
    views = {}
    for name, (spec, regions) in pages.items():
        for number, region in enumerate(regions):
            if type(spec) is CacheShape:
                view = region.view(spec.dtype).unflatten(1, (spec.heads, size, -1))
                views[name + ".values" * number] = view
            else:
                views[name + f".region_{number}" * bool(number)] = region.unflatten(
                    1, (1, size, -1)
                )
    return views


def config_with(worker: Worker, views: dict[str, Tensor]) -> VllmConfig:
    """A copy of the configuration, in which connectors find `views` as the model's layers."""
    config: Any = copy.copy(worker.device.settings.vllm_config)
    size, ranks = config.cache_config.block_size, config.parallel_config.tensor_parallel_size
    specs = {spec for spec, _ in worker.pages().values()}
    layouts = {worker.device.cache_layout(s, size) if type(s) is CacheShape else s for s in specs}
    # A connector would rearrange blocks between servers that differ in these. It checks only that
    # their backends have one name.
    name = f"CAIRN {size} {ranks} {sorted(map(repr, layouts))}"
    backend = type("Backend", (AttentionBackend,), {"get_name": staticmethod(lambda: name)})
    compilation = config.compilation_config = copy.copy(config.compilation_config)
    compilation.static_forward_context = {n: _CacheHolder(x, backend) for n, x in views.items()}
    copied: VllmConfig = config
    return copied
