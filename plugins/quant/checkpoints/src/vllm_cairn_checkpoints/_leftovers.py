"""Tensors in ModelSlim's checkpoints for which the model's class has no name."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn

from vllm_cairn.loading import Tensors, WeightTransform
from vllm_cairn_checkpoints._modelslim import WRAPPED_NORM
from vllm_cairn_checkpoints._rotation import FINAL_NORM


class SortOutLeftovers(WeightTransform):
    order = -960

    def __init__(self, is_draft: bool) -> None:
        self._is_draft = is_draft

    def load(
        self,
        model: nn.Module,
        read_checkpoint: Callable[[], Tensors],
        proceed: Callable[[Callable[[], Tensors]], None],
    ) -> None:
        proceed(lambda: self._sorted_out(read_checkpoint()))

    def _sorted_out(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        smoothed: dict[str, Tensor] = {}
        for stored, tensor in tensors:
            if FINAL_NORM.fullmatch(stored):  # The model's `rotation` reads it.
                if self._is_draft:  # Core refuses an untouched tensor in a layer that is in use.
                    tensor.detach()
                continue
            name = WRAPPED_NORM.sub("", stored)
            yield name, tensor
            if name != stored:
                smoothed[name] = tensor
            elif name in smoothed:  # The wrapped copy holds, whichever comes first.
                yield name, smoothed[name]
