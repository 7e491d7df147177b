"""torch_npu's operators, under the names of the operations that they implement."""

from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel
from vllm_cairn_ascend._kernels import (
    attention,
    collectives,
    experts,
    int8,
    latent,
    linear,
    recurrent,
    rowwise,
    sampling,
    sparse,
)
from vllm_cairn_ascend._options import AscendOptions
from vllm_cairn_ascend._prefetch import Prefetcher


def kernels_of(device: Device) -> list[Kernel]:
    options = device.settings.options(AscendOptions)
    nz = options.weight_nz_mode == 2
    return [
        *linear.kernels(nz, Prefetcher() if options.weight_prefetch_config.enabled else None),
        *int8.kernels(nz=options.weight_nz_mode > 0),
        *attention.kernels(device),
        *experts.kernels(nz, options.multistream_overlap_shared_expert),
        *latent.kernels(device, options.enable_mlapo),
        *collectives.kernels(device),
        *recurrent.KERNELS,
        *rowwise.KERNELS,
        *sampling.KERNELS,
        *sparse.KERNELS,
    ]
