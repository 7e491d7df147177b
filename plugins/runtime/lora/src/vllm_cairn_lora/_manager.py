"""The adapters on the host, and which of them is in each slot of the device."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import attrs
import numpy as np
from torch import Tensor
from vllm.lora.request import LoRARequest

from vllm_cairn.ledger import NewRequest, Request, Schedule
from vllm_cairn.model import Model
from vllm_cairn.services import Service, Worker
from vllm_cairn.step import Batch
from vllm_cairn_lora._reading import Matrices, read_adapter, version_of
from vllm_cairn_lora._slices import LoraSlices


@attrs.define(eq=False)
class _Adapter:
    number: int
    path: str
    matrices: Matrices
    pinned: bool = False


class LoraManager(Service):
    """A request keeps its adapter until it leaves, though unloaded, unless that is replaced."""

    order = -10  # Before any service that embeds the step's tokens.

    def __init__(self, worker: Worker) -> None:
        self._worker, self._ledger, self._device = worker, worker.ledger, worker.device
        self._config: Any = worker.device.settings.vllm_config.lora_config
        self._loaded: dict[int, _Adapter] = {}  # The least recently used comes first.
        self._of_request: WeakKeyDictionary[Request, _Adapter] = WeakKeyDictionary()
        self._versions: dict[tuple[str, str], object] = {}  # By what the prefix cache goes by.
        self._renewed: deque[str] = deque(maxlen=4096)
        self._adapted_tokens = 0

    def calls(self) -> dict[str, Callable[..., Any]]:
        offered = self.add_lora, self.remove_lora, self.pin_lora, self.list_loras
        return {call.__name__: call for call in offered}

    def add_lora(self, lora_request: LoRARequest) -> bool:
        before = self._loaded.get(lora_request.lora_int_id)
        moved = before is not None and before.path != lora_request.lora_path
        return self._adapter_for(lora_request, moved or lora_request.load_inplace) is not before

    def remove_lora(self, lora_id: int) -> bool:
        return self._loaded.pop(lora_id, None) is not None

    def pin_lora(self, lora_id: int) -> bool:
        if lora_id not in self._loaded:
            raise ValueError(f"No adapter with the id {lora_id} is loaded. Add it first.")
        self._loaded[lora_id].pinned = True
        return True

    def list_loras(self) -> set[int]:
        return set(self._loaded)

    def attach(self, model: Model) -> None:
        self._module, self._slices = model.module, LoraSlices.of(model.module)
        self._slots: dict[_Adapter, int] = {}

    def begin(self, schedule: Schedule) -> None:
        ledger = self._ledger
        for arrival in schedule.arrivals:
            if arrival.attached.adapter:
                try:
                    adapter = self._adapter_for(arrival.attached.adapter, self._renews(arrival))
                except ValueError as refusal:
                    ledger.fail(ledger[arrival.id], str(refusal))
                    continue
                # The scheduler counts adapters by their ids, so one id may have one slot only.
                sharing = [r for r, its in self._of_request.items() if its.number == adapter.number]
                self._of_request.update(dict.fromkeys([*sharing, ledger[arrival.id]], adapter))
        needed = {self._of_request.get(ledger[name]) for name in schedule.counts}
        for adapter in filter(None, needed - set(self._slots)):
            slot = len(self._slots)
            if slot == self._config.max_loras:
                slot = self._slots.pop(next(each for each in self._slots if each not in needed))
            self._plug_in(adapter, slot)

    def feed(self, view: Batch, inputs: dict[str, Tensor]) -> None:
        adapters = (row.request and self._of_request.get(row.request) for row in view.rows)
        slots = np.array([self._slots[each] if each else -1 for each in adapters], np.int32)
        self._device.upload(by_token := slots[view.token_rows], self._slices.slots)
        self._adapted_tokens += int((by_token >= 0).sum())

    def logits(self, requests: Sequence[Request], proceed: Callable[[], Tensor]) -> Tensor:
        adapters, head = map(self._of_request.get, requests), self._slices.head
        slots = [self._slots[each] if each and head in each.matrices else -1 for each in adapters]
        if max(slots) < 0:
            return proceed()
        self._slices.head_slots = self._device.upload(np.array(slots, np.int32))
        try:
            return proceed()
        finally:  # A draft may borrow the head, for other rows.
            self._slices.head_slots = None

    def statistics(self) -> dict[str, int]:
        return {"adapted_tokens": self._adapted_tokens}

    def _renews(self, arrival: NewRequest) -> bool:
        """Not again after a preemption, or two such requests could outdate each other for ever."""
        wanted = arrival.attached.adapter and arrival.attached.adapter.load_inplace
        if renews := bool(wanted) and arrival.id not in self._renewed:
            self._renewed.append(arrival.id)
        return renews

    def _adapter_for(self, request: LoRARequest, anew: bool) -> _Adapter:
        """A request that has waited may name a path from before the adapter was replaced."""
        number, loaded = request.lora_int_id, self._loaded
        adapter = known = loaded.get(number)
        if adapter is None or anew:
            matrices = read_adapter(request, self._module, self._device.settings)
            adapter = _Adapter(number, request.lora_path, matrices, bool(known and known.pinned))
            key, version = (request.lora_name, request.lora_path), version_of(request)
            # Requests that named the old path go on with the new one, and cache its blocks.
            if self._versions.get(key, version) != version or (known and known.path != key[1]):
                self._worker.outdate_caches()
            self._versions[key] = version
        loaded.pop(number, None)
        spare = [other for other, each in loaded.items() if not each.pinned]
        for other in spare[: max(0, len(loaded) + 1 - self._config.max_cpu_loras)]:
            del loaded[other]
        loaded[number] = adapter
        return adapter

    def _plug_in(self, adapter: _Adapter, slot: int) -> None:
        by_module = self._slices.by_module
        for piece in {piece for slices in by_module.values() for piece in slices}:
            piece.down[slot].zero_()
            piece.up[slot].zero_()
        for name, pairs in adapter.matrices.items():
            for piece, (down, up) in zip(by_module[name], pairs, strict=True):
                piece.down[slot, ..., : down.shape[-2], :].copy_(down)
                piece.up[slot, ..., : up.shape[-2], :].copy_(up)
        self._slots[adapter] = slot
