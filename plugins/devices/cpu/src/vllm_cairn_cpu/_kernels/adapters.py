"""LoRA."""

from torch import Tensor

from vllm_cairn.kernels import Kernel
from vllm_cairn_cpu._kernels._panels import by_rows
from vllm_cairn_cpu._native import DTYPES, Library


def kernels(library: Library) -> list[Kernel]:
    def add_low_rank(x: Tensor, down: Tensor, up: Tensor, slots: Tensor, out: Tensor) -> None:
        x = by_rows(x)
        library.launch(
            "low_rank",
            *(x, x.stride(0), down, up, slots, out, out.stride(0), DTYPES[x.dtype]),
            *(len(x), *down.shape, up.shape[2]),
        )

    return [Kernel("add_low_rank", "cpu", add_low_rank, _takes)]


def _takes(x: Tensor, down: Tensor, up: Tensor, slots: Tensor, out: Tensor) -> bool:
    return (
        x.dtype in DTYPES
        and x.dtype is down.dtype is up.dtype is out.dtype
        and all(each.is_contiguous() for each in (down, up, slots))
        and out.stride(1) == 1
        and (x.shape, out.shape) == ((len(slots), down.shape[2]), (len(slots), up.shape[2]))
    )
