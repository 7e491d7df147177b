"""Steps of padding that reach every kernel of a model, before it has caches or graphs."""

from collections.abc import Sequence
from weakref import WeakSet

import torch

from vllm_cairn.kernels import Kernel, other_kernels
from vllm_cairn.runner import Runner
from vllm_cairn.services import Worker
from vllm_cairn.step import Batch, Extent

__all__ = ["rehearse"]

# Beyond the steps that count as decoding, for which some exchanges and kernels differ.
_LONG_ROW = 264

_rehearsed: WeakSet[Runner] = WeakSet()


@torch.inference_mode()
def rehearse(worker: Worker, kernels: Sequence[Kernel]) -> None:
    """Run a short and a long row through each model, and a draw, unless that has been done.

    Only these `kernels` are used, and their calls are not counted.
    """
    if worker.runner in _rehearsed:
        return
    _rehearsed.add(worker.runner)
    settings, target = worker.device.settings, worker.parts.target
    longest = min(_LONG_ROW, settings.max_tokens, settings.max_length)
    worker.allocate_padding_caches()
    with other_kernels(kernels):
        for service in worker.parts.services:
            service.rehearse_largest()
        for each in target, *worker.parts.draft_passes:
            each.idle()
            like_a_prompt = Batch(peers=Extent(prompts=each is target))
            hidden = each.run(like_a_prompt.padded([each.model.row_length or longest]))
            if each is target and each.model.has_head:
                worker.runner.rehearse_sample(hidden[:1])
    worker.drop_caches()
