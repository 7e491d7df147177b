"""Fetching the next matrix into the card's L2 cache while the vector units work."""

import torch
import torch_npu

# A small share of an A2's 192 MB, so that the activations and the KV cache are not evicted.
_BYTES = 18 << 20


class Prefetcher:
    """Learns which matrix follows which from the order in which the model uses them."""

    def __init__(self) -> None:
        self._stream = torch_npu.npu.Stream()
        self._following: dict[int, torch.Tensor] = {}
        self._latest: torch.Tensor | None = None
        self._fetching = False

    def before(self, matrix: torch.Tensor) -> None:
        if self._latest is not None:
            self._following[self._latest.data_ptr()] = matrix
        self._latest = matrix
        self.join()

    def after(self, matrix: torch.Tensor, product: torch.Tensor) -> None:
        following = self._following.get(matrix.data_ptr())
        if following is None:
            return
        self._stream.wait_stream(torch_npu.npu.current_stream())
        with torch_npu.npu.stream(self._stream):
            torch_npu.npu_prefetch(following, product, _BYTES)
        self._fetching = True

    def join(self) -> None:
        """A capture can neither begin nor end while the side stream is still out."""
        if self._fetching:
            torch_npu.npu.current_stream().wait_stream(self._stream)
            self._fetching = False
