"""Moving hidden states down the pipeline, and tokens back up."""

from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import get_pp_group

from vllm_cairn.collectives import sibling
from vllm_cairn.step import Batch, Stage


class PipelineStage(Stage):
    # Just outside the graphs, which then hold no waiting for another stage.
    order = 900

    def __init__(self, input_buffer: torch.Tensor | None, in_flight: int) -> None:
        self._inputs = input_buffer
        self._in_flight = in_flight
        self._group = get_pp_group()
        # On a card one communicator's work is in order, so tokens would hold up the next batch.
        self._token_group = sibling(self._group, "cairn_tokens")
        self._sending: deque[tuple[Any, torch.Tensor]] = deque()
        self._counts: Counter[str] = Counter(pipeline_bytes_sent=0)

    def forward(self, view: Batch, proceed: Callable[[], torch.Tensor]) -> torch.Tensor:
        group = self._group
        if self._inputs is not None:
            dist.recv(self._inputs[: view.size], group.prev_rank, group.device_group)
        hidden = proceed()
        if not group.is_last_rank:
            message = hidden.clone()  # The next replay overwrites its result.
            self._sending.append(
                (dist.isend(message, group.next_rank, group.device_group), message)
            )
            self._counts["pipeline_bytes_sent"] += message.nbytes
            if len(self._sending) > self._in_flight:
                self._sending.popleft()[0].wait()
        return hidden

    def share(self, tokens: torch.Tensor) -> Callable[[], object]:
        work: Any = dist.broadcast(tokens, self._group.last_rank, self._token_group, async_op=True)
        return work.wait  # type: ignore[no-any-return]

    def statistics(self) -> dict[str, int]:
        return dict(self._counts)
