"""The native kernels, under the names of the operations that they implement."""

from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._kernels import (
    adapters,
    attention,
    experts,
    int8,
    kimi,
    latent,
    linear,
    recurrent,
    rowwise,
    sampling,
)
from vllm_cairn_cpu._native import Library


def kernels_of(library: Library) -> list[Kernel]:
    modules = linear, int8, rowwise, attention, latent, recurrent, experts, kimi, adapters, sampling
    return [kernel for module in modules for kernel in module.kernels(library)]
