"""Cairn's caches as a connector expects to find them."""

import copy
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionBackend

from vllm_cairn.adapted import CacheHolder
from vllm_cairn.services import Worker


def views_of(worker: Worker) -> dict[str, Tensor]:
    """Each is [blocks, heads, tokens, width], but a block's inside is in the device's own order.

    So only whole blocks may be moved. Where values lie apart, they are a layer of their own.
    """
    size = worker.device.settings.vllm_config.cache_config.block_size
    return {
        name + ".values" * number: plane.view(shape.dtype).unflatten(1, (shape.heads, size, -1))
        for name, (shape, planes) in worker.pages().items()
        for number, plane in enumerate(planes)
    }


def config_with(worker: Worker, views: dict[str, Tensor]) -> VllmConfig:
    """A copy of the configuration, in which connectors find `views` as the model's layers."""
    config: Any = copy.copy(worker.device.settings.vllm_config)
    size, ranks = config.cache_config.block_size, config.parallel_config.tensor_parallel_size
    layouts = {worker.device.cache_layout(shape, size) for shape, _ in worker.pages().values()}
    # A connector would rearrange blocks between servers that differ in these. It checks only that
    # their backends have one name.
    name = f"CAIRN {size} {ranks} {sorted(map(repr, layouts))}"
    backend = type("Backend", (AttentionBackend,), {"get_name": staticmethod(lambda: name)})
    compilation = config.compilation_config = copy.copy(config.compilation_config)
    compilation.static_forward_context = {n: CacheHolder(x, backend) for n, x in views.items()}
    copied: VllmConfig = config
    return copied
