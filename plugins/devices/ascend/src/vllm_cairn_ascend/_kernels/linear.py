"""Matrix products, with weights in the NZ format if that is asked for."""

import torch
import torch_npu
from torch.nn import functional

from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Weight
from vllm_cairn_ascend._prefetch import Prefetcher

_FRACTAL_NZ = 29


def kernels(nz: bool, prefetcher: Prefetcher | None) -> list[Kernel]:
    if nz:
        torch_npu.npu.config.allow_internal_format = True

    def pack_weight(matrix: torch.Tensor, embeds: bool) -> Weight:
        rows, columns = matrix.shape
        # A lookup in an NZ table would convert all of it back, at every step.
        if nz and not embeds and matrix.dtype in (torch.float16, torch.bfloat16):
            tiled = torch_npu.npu_format_cast(matrix.contiguous(), _FRACTAL_NZ)
            return Weight(tiled, rows, columns, matrix.dtype, "nz")
        return Weight(matrix, rows, columns, matrix.dtype)

    def linear(
        x: torch.Tensor, weight: Weight, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        if prefetcher:
            prefetcher.before(weight.data)
        product = functional.linear(x, weight.data, bias)
        if prefetcher:
            prefetcher.after(weight.data, product)
        return product.to(dtype)

    return [Kernel("pack_weight", "ascend", pack_weight), Kernel("linear", "ascend", linear)]
