"""The native kernels, under the names of the operations that they implement."""

from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._kernels import (
    adapters,
    attention,
    deepseek,
    experts,
    groups,
    int8,
    int8_cache,
    int8_entries,
    kimi,
    latent,
    linear,
    recurrent,
    rowwise,
    sampling,
    sparse,
)
from vllm_cairn_cpu._native import Library


def kernels_of(library: Library) -> list[Kernel]:
    common = linear, int8, groups, rowwise, attention, experts, adapters, sampling
    special = latent, sparse, int8_cache, int8_entries, recurrent, kimi, deepseek
    return [kernel for module in (*common, *special) for kernel in module.kernels(library)]
