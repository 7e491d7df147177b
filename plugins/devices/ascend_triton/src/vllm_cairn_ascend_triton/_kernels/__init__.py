"""The kernels, under the names of the operations that they implement."""

from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel
from vllm_cairn_ascend_triton._kernels import (
    draws,
)


def kernels_of(device: Device) -> list[Kernel]:
    return [
        *draws.KERNELS,
    ]
