"""Splitting the head's matrix among data-parallel engines.

Engines need logits at different times, and an idle one never. So between two passes that they run
together, they hold rounds. In each, any of them may bring rows, and all multiply them by their
share. An engine that needs no more serves the others until a round is empty.
"""

import logging
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import attrs
import torch
import torch.distributed as dist
from torch import Tensor, nn
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_cairn.collectives import Group, padded
from vllm_cairn.device import Device
from vllm_cairn.loading import ModelEdit
from vllm_cairn.model import Model
from vllm_cairn.services import Service
from vllm_cairn_ep._options import head_ranks

_log = logging.getLogger("vllm.cairn.ep")
_FLOATS = UnquantizedEmbeddingMethod, UnquantizedLinearMethod
_made: WeakKeyDictionary[Device, "Rounds"] = WeakKeyDictionary()


class Rounds(Service):
    def __init__(self, device: Device) -> None:
        parallel, size = device.settings.vllm_config.parallel_config, head_ranks(device.settings)
        grid = torch.arange(dist.get_world_size(), device="cpu").view(-1, size, parallel.world_size)
        ranks = grid.mT.flatten(0, 1).tolist()
        handle: Any = dist.new_subgroups_by_enumeration(ranks)[0]
        self.group = Group(handle.rank(), size, handle)
        self._hosts: Any = dist.new_subgroups_by_enumeration(ranks, backend="gloo")[0]
        self._head: Any = None
        self._is_open, self._where = False, device.torch_device
        self._counts: Counter[str] = Counter(head_rounds=0, head_rounds_served=0)

    @classmethod
    def of(cls, device: Device) -> "Rounds":
        """One for all models of a worker, as every rank must help to make its groups."""
        if device not in _made:
            _made[device] = cls(device)
        return _made[device]

    def attach(self, model: Model) -> None:
        heads = (each for each in model.module.modules() if isinstance(each, ParallelLMHead))
        self._head = next((x for x in heads if hasattr(x, "engines_share")), None)

    def close(self) -> None:
        self._head = None

    def before_pass(self) -> None:
        """Of those that all engines run together."""
        self.rest()
        self._is_open = self._head is not None

    def rest(self) -> None:
        while self._is_open and (most := self.agree(0)):
            head = self._head
            shape = most, head.embedding_dim
            nothing = torch.zeros(shape, dtype=head.params_dtype, device=self._where)
            head.engines_share.exchange(head, nothing)
            self._counts.update(head_rounds_served=1)
        self._is_open = False

    def agree(self, rows: int) -> int:
        """The most rows that an engine brings. It is on the host, so no device is waited for."""
        most = torch.tensor(rows, device="cpu")
        dist.all_reduce(most, dist.ReduceOp.MAX, self._hosts)
        self._counts.update(head_rounds=rows > 0)
        return int(most)

    def statistics(self) -> Mapping[str, int]:
        return dict(self._counts)


@attrs.frozen
class _Share:
    """Takes the place of the head's `quant_method`."""

    _format: Any
    _rounds: Rounds

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(layer.params_dtype)
        parts = self.exchange(layer, padded(rows, self._rounds.agree(len(rows))))
        logits = parts[:, : len(rows)].transpose(0, 1).reshape(*x.shape[:-1], -1)
        logits = logits[..., : layer.num_embeddings_per_partition]
        return logits if bias is None else logits + bias

    def exchange(self, layer: Any, rows: Tensor) -> Tensor:
        """Their logits, as [ranks, rows, a rank's share of the vocabulary]."""
        group = self._rounds.group
        everyones: Tensor = self._format.apply(layer, group.all_gather(rows), None)
        return group.all_to_all(everyones.unflatten(0, (group.size, -1)))[0]


class SplitHead(ModelEdit):
    order = -100  # So that an adapter adds to whole logits.

    def __init__(self, rounds: Rounds) -> None:
        self._rounds = rounds
        self._cut: list[Any] = []

    def built(self, model: nn.Module) -> None:
        # Not before it has loaded, so that a missing or misshapen head is still noticed.
        if head := next((x for x in model.modules() if isinstance(x, ParallelLMHead)), None):
            vars(head)["process_weights_after_loading"] = partial(self._keep_share, model, head)

    def loaded(self, model: nn.Module) -> None:
        for head in self._cut:
            head.quant_method = head.engines_share = _Share(head.quant_method, self._rounds)
        if not self._cut and get_pp_group().is_last_rank:
            _log.warning(
                "lmhead_tensor_parallel_size has no effect: the head is quantized, or is the "
                "embedding too."
            )

    def _keep_share(self, model: nn.Module, head: Any) -> None:
        del vars(head)["process_weights_after_loading"]
        tables = (each for each in model.modules() if isinstance(each, VocabParallelEmbedding))
        is_tied = any(x is not head and getattr(x, "weight", None) is head.weight for x in tables)
        if is_tied or type(head.quant_method) not in _FLOATS:
            return
        group = self._rounds.group
        each = -(-len(head.weight) // group.size)
        head.weight.data = padded(head.weight.data[group.rank * each :][:each], each).clone()
        self._cut.append(head)
