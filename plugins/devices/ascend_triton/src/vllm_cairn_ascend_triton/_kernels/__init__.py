"""The kernels, under the names of the operations that they implement."""

from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel
from vllm_cairn_ascend_triton._kernels import (
    compression,
    convolution,
    draws,
    entries,
    experts,
    filters,
    gated_norm,
    heads,
    kimi,
    mxfp4,
    recurrence,
    rotary,
    rowwise,
    sinks,
    sparse_attention,
    states,
    streams,
    turning,
    wide_heads,
    writes,
)


def kernels_of(device: Device) -> list[Kernel]:
    return [
        *draws.KERNELS,
        *experts.KERNELS,
        *heads.KERNELS,
        *mxfp4.KERNELS,
        *rotary.KERNELS,
        *rowwise.KERNELS,
        *writes.KERNELS,
        *convolution.KERNELS,
        *gated_norm.KERNELS,
        *kimi.KERNELS,
        *recurrence.KERNELS,
        *states.KERNELS,
        *turning.KERNELS,
        *entries.KERNELS,
        *compression.KERNELS,
        *sparse_attention.KERNELS,
        *streams.KERNELS,
        *wide_heads.KERNELS,
        *sinks.KERNELS,
        *filters.KERNELS,
    ]
