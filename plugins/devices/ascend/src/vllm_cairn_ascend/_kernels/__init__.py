"""torch_npu's operators, under the names of the operations that they implement."""

from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel
from vllm_cairn_ascend._kernels import attention, linear, rowwise, sampling
from vllm_cairn_ascend._options import AscendOptions


def kernels_of(device: Device) -> list[Kernel]:
    nz = device.settings.options(AscendOptions).nz_mode() == 2
    return [
        *linear.kernels(nz, getattr(device, "prefetcher", None)),
        *attention.kernels(device),
        *rowwise.KERNELS,
        *sampling.KERNELS,
    ]
