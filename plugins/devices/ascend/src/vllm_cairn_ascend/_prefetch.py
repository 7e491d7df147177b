"""Fetching the next matrix into the card's L2 cache while the vector units work."""

import torch
import torch_npu

from vllm_cairn_ascend._side_streams import SideStream

# A small share of an A2's 192 MB, so that the activations and the KV cache are not evicted.
_BYTES = 18 << 20


class Prefetcher:
    """Learns which matrix follows which from the order in which the model uses them."""

    def __init__(self) -> None:
        self._stream = SideStream()
        self._following: dict[int, torch.Tensor] = {}
        self._latest: torch.Tensor | None = None

    def before(self, matrix: torch.Tensor) -> None:
        if self._latest is not None:
            self._following[self._latest.data_ptr()] = matrix
        self._latest = matrix
        self._stream.join()

    def after(self, matrix: torch.Tensor, product: torch.Tensor) -> None:
        following = self._following.get(matrix.data_ptr())
        if following is not None:
            with self._stream.fork():
                torch_npu.npu_prefetch(following, product, _BYTES)
