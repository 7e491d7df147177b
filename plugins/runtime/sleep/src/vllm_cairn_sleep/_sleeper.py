"""The calls.

Graphs hold addresses, so they are dropped with the caches and captured anew on waking. That needs
no allocator of its own on any device.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from vllm_cairn.collectives import on_every_rank
from vllm_cairn.ledger import Schedule
from vllm_cairn.loading import Tensors
from vllm_cairn.services import Service, Worker
from vllm_cairn_sleep._holdings import held_by

_WEIGHTS, _CACHE = "weights", "kv_cache"
_NO_WEIGHTS = "Sleep level 2 dropped the weights that were given as tensors. Call reload_weights."


class Sleeper(Service):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._config: Any = worker.device.settings.vllm_config
        self.stands_by = not self._config.model_config.enable_sleep_mode
        self._asleep: set[str] = set()
        self._unpark: Callable[[], None] | None = None
        self._lost = False
        self._given = False  # Whether the weights came as tensors, of which no file has a copy.
        self._has_stand_ins = False  # Whether the checkpoint's have had to take their place.

    def calls(self) -> dict[str, Callable[..., Any]]:
        offered = self.check_sleep, self.sleep, self.discard, self.wake_up, self.reload_weights
        return {call.__name__: call for call in offered}

    def check_sleep(self, level: int) -> None:
        if level not in (1, 2):
            raise ValueError(f"There is no sleep level {level}. Use 0, 1 or 2.")
        if self._config.kv_transfer_config:
            raise ValueError("A KV connector keeps hold of the caches. Start without one to sleep.")

    def sleep(self, level: int = 1) -> None:
        was_awake = not self._asleep
        self.check_sleep(level)
        self.discard([_CACHE])
        try:
            on_every_rank(self._park if level == 1 else self._drop, "The engine stays awake")
        except ValueError:
            self._bring_back()
            if was_awake:
                self.wake_up()
            raise
        self._asleep.add(_WEIGHTS)
        self._worker.device.trim()

    def discard(self, tags: Iterable[str]) -> None:
        if set(tags) != {_CACHE}:
            raise ValueError(
                f"Only '{_CACHE}' can be discarded. For the weights, sleep at level 2."
            )
        self.check_sleep(1)
        self._asleep.add(_CACHE)
        self._worker.drop_caches()
        self._worker.device.trim()

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        still = self._asleep - set(tags or self._asleep)
        if _WEIGHTS not in still:
            on_every_rank(self._bring_back, "The engine stays asleep")
        if not still:
            if self._lost:
                given = self._given
                self.reload_weights()  # Steps need some, if only to fail their requests.
                self._given = self._has_stand_ins = given
            self._worker.restore_caches()
        self._asleep = still

    def begin(self, schedule: Schedule) -> None:
        ledger = self._worker.ledger
        for arrival in schedule.arrivals if self._has_stand_ins else ():
            ledger.fail(ledger[arrival.id], _NO_WEIGHTS)

    def _weights(self) -> list[Tensor]:
        parts = self._worker.parts
        return held_by(each.model.module for each in (parts.target, *parts.draft_passes))

    def _park(self) -> None:
        self._unpark = self._worker.device.park(self._weights())

    def _drop(self) -> None:
        self._lost = True
        for tensor in self._weights():
            tensor.data = tensor.new_empty(0)

    def _bring_back(self) -> None:
        if self._unpark:
            self._unpark()
            self._unpark = None

    def reload_weights(
        self,
        weights_iterator: Tensors | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        if not is_checkpoint_format:
            raise ValueError("Cairn packs weights itself. Give them as a checkpoint has them.")
        loading, target = self._config.load_config, self._config.model_config
        draft = getattr(self._config.speculative_config, "draft_model_config", target)
        # A draft that lies in the target's checkpoint, as an MTP layer does, moves with it.
        models = [each for each in (target, draft) if each.model == target.model]
        paths, load_format = [(m.model, m.model_weights) for m in models], loading.load_format
        for model in models if weights_path else ():
            model.model, model.model_weights = weights_path, ""
        if load_format == "dummy" and (weights_path or weights_iterator is not None):
            loading.load_format = "auto"
        try:
            self._worker.rebuild(weights_iterator)
        except ValueError:
            for model, path in zip(models, paths, strict=True):
                model.model, model.model_weights = path
            loading.load_format = load_format
            raise
        if not weights_path:
            loading.load_format = load_format
        self._unpark, self._given = None, weights_iterator is not None
        self._lost = self._has_stand_ins = False
