"""Moving tensors to the host and back, whatever their format."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
import torch_npu
from torch import Tensor

from vllm_cairn_ascend._formats import ND, in_format

_PLAIN_FORMATS = 0, ND, 30  # NCHW and NCDHW are row-major too.


class _Parked:
    """The views of one storage."""

    def __init__(self, views: Sequence[Tensor]) -> None:
        largest = max(views, key=Tensor.numel)
        self._device, self._format = largest.device, int(torch_npu.get_npu_format(largest))
        if self._format in _PLAIN_FORMATS:
            size = largest.untyped_storage().nbytes() // largest.element_size()
            whole = largest.as_strided((size,), (1,), 0)
        else:  # A tiled matrix is only ever viewed whole, though perhaps transposed.
            stored_order = sorted(range(largest.dim()), key=largest.stride, reverse=True)
            whole = torch_npu.npu_format_cast(largest.permute(stored_order), ND)
        self._values = whole.cpu()
        self._views = [(v, (v.shape, v.stride(), v.storage_offset())) for v in views]
        for view in views:
            view.data = view.new_empty(0)

    def restore(self) -> None:
        whole = self._values.to(self._device)
        if self._format not in _PLAIN_FORMATS:
            whole = in_format(whole, self._format)
        for view, place in self._views:
            view.data = (whole if view.dtype is whole.dtype else whole.view(view.dtype)).as_strided(
                *place
            )


@torch.no_grad()
def park(tensors: Sequence[Tensor]) -> Callable[[], None]:
    by_storage = defaultdict(list)
    for tensor in tensors:
        if tensor.device.type == "npu" and tensor.numel():
            by_storage[tensor.untyped_storage().data_ptr()].append(tensor)
    parked: list[_Parked] = []

    @torch.no_grad()
    def restore() -> None:
        while parked:
            parked[-1].restore()
            parked.pop()  # Only now, so that waking can be tried again if the card was full.

    try:
        parked.extend(map(_Parked, by_storage.values()))
    except Exception:  # The host may be full.
        restore()
        raise
    return restore
