"""Describing this rank's caches to the other side."""

import math
from collections.abc import Mapping, Sequence

import torch.distributed as dist
from vllm.distributed import get_dcp_group, get_tp_group

from vllm_cairn import StartupError
from vllm_cairn.planes import Plane
from vllm_cairn.services import Worker
from vllm_cairn_kv_transfer.handover._messages import Form, Rank


def this_rank(worker: Worker, planes: Mapping[str, Sequence[Plane]], address: bytes) -> Rank:
    parallel = worker.device.settings.vllm_config.parallel_config
    blocks = worker.cache_plan.num_blocks
    sharers, heads = get_dcp_group().ranks, get_tp_group()
    return Rank(
        number=dist.get_rank(),
        address=address,
        regions=sorted(each.data_ptr() for each in worker.cache_memory()),
        tensor_rank=heads.rank_in_group,
        tensor_size=heads.world_size,
        sharers=sharers,
        run=max(1, parallel.cp_kv_cache_interleave_size),
        planes={
            name: [(p.data.data_ptr(), form_of(name, p, blocks, len(sharers))) for p in own]
            for name, own in planes.items()
        },
    )


def form_of(name: str, plane: Plane, blocks: int, sharers: int) -> Form:
    """`blocks` counts the scheduler's."""
    data, shards = plane.data, sharers if getattr(plane.index, "is_sharded", False) else 1
    _, entries, heads, width = data.shape
    a, b, c = (data.stride(n) if data.shape[n] > 1 else 0 for n in (1, 2, 3))
    elements = math.prod(data.shape[1:])
    has_gaps = (entries - 1) * a + (heads - 1) * b + (width - 1) * c >= elements
    if has_gaps or (shards > 1 and plane.tokens > 1):
        raise StartupError(
            f"The cache of {name} is of a kind that cannot be transferred in this layout.",
            f"Start without {'context parallelism' if shards > 1 else '--kv-transfer-config'}.",
        )
    return Form(
        dtype=str(data.dtype).removeprefix("torch."),
        shape=(entries, heads, width),
        strides=(a, b, c),
        bytes=elements * data.itemsize,
        stride=data.stride(0) * data.itemsize,
        parts=len(data) // blocks,
        group=plane.group,
        tokens=plane.tokens,
        is_state=plane.is_state,
        forgets=plane.is_state or bool(plane.window),
        sections=plane.sections or (heads,),
        shards=shards,
    )
