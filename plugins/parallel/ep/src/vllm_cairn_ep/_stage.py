"""The stage at which ranks that share experts agree on a step's size."""

from collections import Counter
from collections.abc import Callable

import attrs
import torch
import torch.distributed as dist
from vllm.distributed import get_dp_group

from vllm_cairn.step import Batch, Extent, Stage
from vllm_cairn_ep._head import Rounds
from vllm_cairn_ep.placement import SpreadExperts
from vllm_cairn_moe.experts import Experts


class ExpertStage(Stage):
    """vLLM gives an idle engine a step of padding for each step of the others, so all get here."""

    # Outside the graphs: with one extent, all engines replay the same bucket, or none does.
    order = 200

    def __init__(self, model: torch.nn.Module, rounds: Rounds | None) -> None:
        self._engines, self._rounds = get_dp_group(), rounds
        self._placements = [
            layer.placement
            for layer in model.modules()
            if isinstance(layer, Experts) and isinstance(layer.placement, SpreadExperts)
        ]
        self.has_experts = bool(self._placements)
        self._idle_steps = 0

    def lay_out(self, batch: Batch, proceed: Callable[[Batch], torch.Tensor]) -> torch.Tensor:
        if self._engines.world_size == 1:
            return proceed(batch)
        if self._rounds:
            self._rounds.before_pass()
        # On the host, so that the device is not waited for.
        largest = torch.tensor(attrs.astuple(batch.extent), device="cpu")
        dist.all_reduce(largest, dist.ReduceOp.MAX, self._engines.cpu_group)
        tokens, longest_row, prompts, split = largest.tolist()
        self._idle_steps += not any(row.request for row in batch.rows)
        peers = Extent(tokens, longest_row, bool(prompts), bool(split))
        return proceed(attrs.evolve(batch, peers=peers))

    def forward(self, view: Batch, proceed: Callable[[], torch.Tensor]) -> torch.Tensor:
        for placement in self._placements:
            placement.most_tokens = view.extent.tokens
        return proceed()

    def statistics(self) -> dict[str, int]:
        exchanges = sum((each.exchanges for each in self._placements), Counter[str]())
        held = max((len(each.held) for each in self._placements), default=0)
        return {"experts_here": held, "idle_steps": self._idle_steps, **exchanges}
