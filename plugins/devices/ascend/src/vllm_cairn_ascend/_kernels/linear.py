"""Matrix products, with weights in the NZ format if that is asked for."""

import torch
from torch.nn import functional

from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Weight
from vllm_cairn_ascend._kernels._nz import suits_nz, to_nz
from vllm_cairn_ascend._prefetch import Prefetcher


def kernels(nz: bool, prefetcher: Prefetcher | None) -> list[Kernel]:
    def pack_weight(matrix: torch.Tensor, embeds: bool) -> Weight:
        rows, columns = matrix.shape
        # A lookup in an NZ table would convert all of it back, at every step.
        if nz and not embeds and suits_nz(matrix):
            return Weight(to_nz(matrix), rows, columns, matrix.dtype, "nz")
        return Weight(matrix, rows, columns, matrix.dtype)

    def linear(
        x: torch.Tensor, weight: Weight, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        if prefetcher:
            prefetcher.before(weight.data)
        product = functional.linear(x.to(weight.dtype), weight.data, bias)
        if prefetcher:
            prefetcher.after(weight.data, product)
        return product.to(dtype)

    return [
        Kernel("pack_weight", "ascend", pack_weight),
        Kernel("linear", "ascend", linear, lambda x, weight, *_: weight.format in ("plain", "nz")),
    ]
