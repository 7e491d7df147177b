"""Finding a place for each choice of an expert, and counting it, without the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_cairn.device import Device
from vllm_cairn_ep.placement import Ranks, SpreadExperts
from vllm_cairn_moe.placement import GroupedProduct, Shared

# Tokens take turns at an expert's replicas, in a cycle of this length. It is prime, so that
# rows of one length do not fall into step with it.
_TURNS = 127


class Tokens:
    """What the layers of a model must know of each token of a step."""

    def __init__(self, device: Device) -> None:
        parallel = device.settings.vllm_config.parallel_config
        self._device, self._slack = device, parallel.tensor_parallel_size  # Shards may run over.
        shape = 2, device.settings.max_tokens + self._slack
        self.values = torch.zeros(shape, dtype=torch.int32, device=device.torch_device)

    def fill(self, first_turn: int, is_counted: np.ndarray) -> None:
        """Ranks that have the same tokens must give them the same turns."""
        counted = np.pad(is_counted, (0, self._slack))
        turns = (first_turn + np.arange(len(counted))) % _TURNS
        self._device.upload(np.stack([turns, counted]).astype(np.int32), self.values)


class MappedExperts(SpreadExperts):
    """It has at least `spares` more places than experts, and as many on each rank."""

    layout: np.ndarray
    """The expert in each place."""

    loads: Tensor | None = None
    """If set, each place's count grows with the choices of this rank's counted tokens."""

    def __init__(self, count: int, ranks: Ranks, spares: int, tokens: Tokens) -> None:
        super().__init__(count + spares + -(count + spares) % ranks.everyone.size, ranks)
        self.count, self.tokens, self._device = count, tokens, ranks.device
        self._table = tokens.values.new_empty(count * _TURNS)
        self.adopt(np.arange(self.places) % count)

    def adopt(self, layout: np.ndarray) -> None:
        """The table stays where it is, so graphs follow. The weights are the caller's to move."""
        self.layout, self.held = layout, layout[self.own.start : self.own.stop].tolist()
        replicas = np.bincount(layout)[:, None]
        firsts = replicas.cumsum()[:, None] - replicas
        table = layout.argsort(kind="stable")[firsts + np.arange(_TURNS) % replicas]
        self._device.upload(table.astype(np.int32).ravel(), self._table)

    def answer(self, choices: Sequence[Tensor], run: GroupedProduct, shared: Shared) -> Tensor:
        x, weights, chosen = choices
        turns, counted = self.tokens.values[:, self.shards.rank * len(x) :][:, : len(x), None]
        places = self._table.index_select(0, turns.add(chosen, alpha=_TURNS).flatten())
        if self.loads is not None:
            self.loads.index_add_(0, places, counted.expand_as(chosen).contiguous().view(-1))
        return super().answer((x, weights, places.view(chosen.shape)), run, shared)
