"""LoRA."""

from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._kernels._panels import by_rows
from vllm_cairn_cpu._native import DTYPES, Library
from vllm_cairn_cpu._signature import Signature

_LOW_RANK = Signature(
    x="T[tokens* inputs]/",
    down="T[adapters rank inputs]",
    up="T[adapters rank outputs]",
    slots="i32[tokens*]",
    out="T[tokens* outputs]/outputs",
)


def kernels(library: Library) -> list[Kernel]:
    def add_low_rank(x: Tensor, down: Tensor, up: Tensor, slots: Tensor, out: Tensor) -> None:
        x = by_rows(x)
        library.launch(
            "low_rank",
            *(x, x.stride(0), down, up, slots, out, out.stride(0), DTYPES[x.dtype]),
            *(len(x), *down.shape, up.shape[2]),
        )

    return [Kernel("vllm_cairn_lora.ops:add_low_rank", "cpu", add_low_rank, _LOW_RANK.fits)]
