"""The cycle of counting, moving and resting. Ranks that share experts run each step together."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence

import attrs
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_ep_group

from vllm_cairn.collectives import Group, tensor_group
from vllm_cairn.device import Device
from vllm_cairn.settings import Settings
from vllm_cairn.step import Batch, Kind, Stage
from vllm_cairn_eplb._moving import move
from vllm_cairn_eplb._options import BalanceOptions
from vllm_cairn_eplb._placement import MappedExperts, Tokens
from vllm_cairn_eplb._policy import better_layout, transfers
from vllm_cairn_eplb._recording import Recorder

_log = logging.getLogger("vllm.cairn.eplb")
_KINDS = {"prefill": {Kind.PREFILL}, "decode": {Kind.DECODE, Kind.VERIFY}}


@attrs.frozen
class Layer:
    placement: MappedExperts
    tensors: Sequence[Tensor]


class MappingStage(Stage):
    """All that a fixed map needs."""

    order = 300

    def __init__(self, tokens: Tokens | None) -> None:
        self._tokens, self._ranks = tokens, get_ep_group()
        # So that steps of a single token use all replicas too.
        self._turn = self._ranks.rank_in_group // tensor_group().size
        self._counted: set[Kind] = set()

    def forward(self, view: Batch, proceed: Callable[[], Tensor]) -> Tensor:
        if self._tokens:
            rows = np.array([row.kind in self._counted for row in view.rows])
            self._tokens.fill(self._turn, rows[view.token_rows])
            self._turn += 1
        return proceed()


class BalanceStage(MappingStage):
    """`depth` is the most `layers` in any pipeline stage, so that all have the same cycle."""

    def __init__(
        self,
        settings: Settings,
        device: Device,
        layers: Sequence[Layer],
        depth: int,
        recorder: Recorder | None,
    ) -> None:
        super().__init__(layers[0].placement.tokens if layers else None)
        self._device, self._layers, self._recorder = device, layers, recorder
        self._config = config = settings.vllm_config.parallel_config.eplb_config
        self._name = "the draft's experts" if settings.is_draft else "experts"
        self._moving_steps = depth if config.use_async else 1
        self._step = 0
        self._loads: list[np.ndarray] = []
        self._counts: Counter[str] = Counter(experts_moved=0, balance_windows=0, counted_choices=0)

        phases = settings.options(BalanceOptions).eplb_config.phases or _KINDS
        # Tensor-parallel ranks have the same tokens, unless they share them out.
        is_source = not tensor_group().rank or any(x.placement.shards.size > 1 for x in layers)
        self._kinds = {kind for phase in phases for kind in _KINDS[phase] if is_source}
        self._sizes = [layer.placement.places for layer in layers]
        self._tally = torch.zeros(sum(self._sizes), dtype=torch.int32, device=device.torch_device)
        for layer, loads in zip(layers, self._tally.split(self._sizes), strict=True):
            layer.placement.loads = loads

    def warm_up(self, dummy_run: Callable[[Batch], object]) -> None:
        """Each expert moves to its own place, so that the memory for moving is measured."""
        for layer in sorted(self._layers, key=lambda x: sum(t.nbytes for t in x.tensors))[-1:]:
            self._move(layer, [(place, place) for place in range(layer.placement.places)])

    def lay_out(self, batch: Batch, proceed: Callable[[Batch], Tensor]) -> Tensor:
        config, step = self._config, self._step
        self._step = (step + 1) % (config.step_interval + self._moving_steps)
        self._counted = self._kinds if step < config.window_size else set()
        if self._layers and step == config.window_size:
            self._end_window()
        is_due = config.log_balancedness and not step % config.log_balancedness_interval
        if self._layers and is_due and 0 < step < config.window_size:
            self._report(self._read())
        if 0 <= (turn := step - config.window_size) < self._moving_steps:
            layers = list(zip(self._layers, self._loads, strict=True))
            for layer, loads in layers[turn :: self._moving_steps]:
                self._balance(layer, loads)
            if self._recorder and turn == self._moving_steps - 1:
                self._recorder.record([layer.placement.layout for layer in self._layers])
        return proceed(batch)

    def statistics(self) -> dict[str, int]:
        return {"expert_ranks": self._ranks.world_size, **self._counts}

    def _read(self) -> list[np.ndarray]:
        """The loads of each layer's places, from all ranks. It waits for the device."""
        (own,) = self._device.download(self._tally)()
        total = own.view(np.uint32).astype(np.int64)
        dist.all_reduce(torch.from_numpy(total), group=self._ranks.cpu_group)
        return np.split(total, np.cumsum(self._sizes)[:-1])

    def _end_window(self) -> None:
        self._loads = self._read()
        self._tally.zero_()
        busiest, total = self._report(self._loads)
        self._counts.update(balance_windows=1, counted_choices=total, busiest_rank_choices=busiest)

    def _report(self, loads: Sequence[np.ndarray]) -> tuple[int, int]:
        """Each layer waits for its own busiest rank. Returns the sum of those, and that of all."""
        ranks = self._ranks.world_size
        by_rank = np.array([each.reshape(ranks, -1).sum(1) for each in loads])
        busiest, total = int(by_rank.max(1).sum()), int(by_rank.sum())
        if total and self._ranks.is_first_rank:
            text = "The busiest rank had %.2f times the mean load, over %d choices of %s."
            _log.info(text, busiest * ranks / total, total, self._name)
        return busiest, total

    def _balance(self, layer: Layer, loads: np.ndarray) -> None:
        if not loads.any():
            return
        ranks, old = self._ranks, layer.placement.layout
        # One rank decides: how NumPy sorts ties depends on the processor.
        new = np.array(better_layout(old, loads, ranks.world_size) if ranks.is_first_rank else old)
        dist.broadcast(torch.from_numpy(new), ranks.first_rank, ranks.cpu_group)
        if pairs := transfers(old, new, ranks.world_size):
            self._move(layer, pairs)
            layer.placement.adopt(new)
            self._counts.update(experts_moved=len(pairs))

    def _move(self, layer: Layer, pairs: Sequence[tuple[int, int]]) -> None:
        move(layer.tensors, pairs, len(layer.placement.own), Group.of(self._ranks), self._device)
