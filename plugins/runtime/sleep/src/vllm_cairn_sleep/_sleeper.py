"""The calls.

Graphs hold addresses, so they are dropped with the caches and captured anew on waking. That needs
no allocator of its own on any device.
"""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from vllm_cairn.loading import Tensors
from vllm_cairn.services import Service, Worker
from vllm_cairn_sleep._holdings import held_by

_log = logging.getLogger("vllm.cairn.sleep")

_WEIGHTS, _CACHE = "weights", "kv_cache"


class Sleeper(Service):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._config: Any = worker.device.settings.vllm_config
        self._asleep: set[str] = set()
        self._unpark: Callable[[], None] | None = None
        self._lost = False
        self._given = False  # Whether the weights came as tensors, of which no file has a copy.

    def calls(self) -> dict[str, Callable[..., Any]]:
        offered = self.sleep, self.discard, self.wake_up, self.reload_weights
        return {call.__name__: call for call in offered}

    def sleep(self, level: int = 1) -> None:
        if level not in (1, 2):
            raise ValueError(f"There is no sleep level {level}. Call wake_up(), and use 0, 1 or 2.")
        self.discard([_CACHE])
        parts, device = self._worker.parts, self._worker.device
        tensors = held_by(each.model.module for each in (parts.target, *parts.draft_passes))
        if level == 1:
            self._unpark = device.park(tensors)
        else:
            self._lost = True
            for tensor in tensors:
                tensor.data = tensor.new_empty(0)
        self._asleep.add(_WEIGHTS)
        device.trim()

    def discard(self, tags: Iterable[str]) -> None:
        if set(tags) != {_CACHE}:
            raise ValueError(
                f"Only '{_CACHE}' can be discarded. For the weights, sleep at level 2."
            )
        if self._config.kv_transfer_config:
            raise ValueError("A KV connector keeps hold of the caches. Call wake_up() to go on.")
        self._asleep.add(_CACHE)
        self._worker.drop_caches()
        self._worker.device.trim()

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        still = self._asleep - set(tags or self._asleep)
        if self._unpark and _WEIGHTS not in still:
            self._unpark()
            self._unpark = None
        if not still:
            if self._lost:
                if self._given:
                    _log.warning("Level 2 dropped the weights given. Loading the checkpoint's.")
                self.reload_weights()
            self._worker.restore_caches()
        self._asleep = still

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
        self._unpark, self._lost, self._given = None, False, weights_iterator is not None
