"""torch_npu's operators, under the names of the operations that they implement."""

from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel
from vllm_cairn_ascend._kernels import (
    adapters,
    attention,
    collectives,
    experts,
    int4,
    int8,
    int8_entries,
    int8_heads,
    latent,
    linear,
    mxfp4,
    prompts,
    recurrent,
    rowwise,
    sampling,
    sparse,
    weight_only,
)
from vllm_cairn_ascend._kernels._quantized import shared_mixers
from vllm_cairn_ascend._options import AscendOptions
from vllm_cairn_ascend._prefetch import Prefetcher


def kernels_of(device: Device) -> list[Kernel]:
    options = device.settings.options(AscendOptions)
    nz = options.weight_nz_mode == 2
    mixers, zeros = shared_mixers(), weight_only.shared_zeros()
    return [
        *linear.kernels(nz, Prefetcher() if options.weight_prefetch_config.enabled else None),
        *int8.kernels(options.weight_nz_mode > 0, mixers),
        *int4.kernels(mixers, zeros),
        *weight_only.kernels(zeros),
        *mxfp4.kernels(),
        *attention.kernels(device),
        *prompts.kernels(device),
        *int8_heads.kernels(device),
        *int8_entries.KERNELS,
        *experts.kernels(nz, options.multistream_overlap_shared_expert),
        *latent.kernels(device, options.enable_mlapo),
        *collectives.kernels(device),
        *adapters.KERNELS,
        *recurrent.KERNELS,
        *rowwise.KERNELS,
        *sampling.KERNELS,
        *sparse.KERNELS,
    ]
