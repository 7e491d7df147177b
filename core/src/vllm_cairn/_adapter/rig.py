"""A worker's model, runner, caches and services, and replacing them while it lives."""

import gc
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch

from vllm_cairn._adapter import assembly
from vllm_cairn._adapter.caches import Caches
from vllm_cairn._adapter.model import CachedLayers, VllmModel, load_module
from vllm_cairn._adapter.workshop import DraftWorkshop
from vllm_cairn.caches import CacheShape
from vllm_cairn.collectives import from_every_rank
from vllm_cairn.device import Device
from vllm_cairn.drafting import Taps
from vllm_cairn.ledger import Ledger
from vllm_cairn.loading import Tensors
from vllm_cairn.passes import Pass
from vllm_cairn.runner import RunnerParts
from vllm_cairn.services import Worker

_log = logging.getLogger("vllm.cairn")


class Rig(Worker):
    has_caches = False

    def __init__(self, device: Device) -> None:
        self.device, self.ledger = device, Ledger(device)
        self._sampler = assembly.sampler(device, self.ledger)
        self.services, self.calls = assembly.services(self)
        self._assemble(*self._load(None))

    @property
    def passes(self) -> tuple[Pass, ...]:
        return self.parts.target, *self.parts.draft_passes

    def pages(self) -> Mapping[str, tuple[CacheShape, Sequence[torch.Tensor]]]:
        return self.caches.pages

    def allocate_caches(self) -> None:
        self.caches.allocate(self.cache_plan)
        self.has_caches = True
        self._hand_indexes_out()

    def drop_caches(self) -> None:
        self.device.synchronize()
        for each in self.passes:
            for stage in each.stages:
                stage.reset()
        self.caches.release()
        self.has_caches = False
        self._hand_indexes_out()

    def restore_caches(self) -> None:
        if not self.has_caches:
            self.allocate_caches()
            self.warm_up()

    @torch.inference_mode()
    def warm_up(self) -> None:
        self.runner.warm_up()

    @torch.inference_mode()
    def rehearse(self) -> None:
        self.caches.allocate_for_padding()
        self._hand_indexes_out()
        self.runner.warm_up()
        held = [service.rehearse_largest() for service in self.services]
        self.runner.rehearse_largest()
        del held

    def rebuild(self, weights: Tensors | None) -> None:
        if self.runner.in_step:
            raise ValueError("A step is under way. Pause generation first.")
        self.device.synchronize()
        loaded = self._load_on_every_rank(weights)
        old = self.caches
        self._assemble(*loaded)
        self.caches.take_over(old)
        self._hand_indexes_out()
        del old
        _collect_garbage()
        self.device.trim()
        if self.has_caches:
            self.warm_up()

    def _load_on_every_rank(self, weights: Tensors | None) -> tuple[Any, CachedLayers]:
        # vLLM keeps a register of the model's layers here, and takes each name once.
        register = vars(self.device.settings.vllm_config.compilation_config)
        blank: dict[str, Any] = {"static_forward_context": {}, "static_all_moe_layers": []}
        before, fault = {name: register[name] for name in blank}, None
        register.update(blank)
        try:
            loaded = self._load(weights)
        except Exception as error:
            _log.debug("Loading failed.", exc_info=True)
            fault = str(error) or repr(error)
        if fault := next(filter(None, from_every_rank(fault)), None):
            register.update(before)
            raise ValueError(f"The weights were not replaced: {fault}")
        return loaded

    def _load(self, weights: Tensors | None) -> tuple[Any, CachedLayers]:
        device, settings = self.device, self.device.settings
        assembly.set_up_kernels(device)  # Anew, because they may share tensors with a model.
        assembly.set_up_slots(device, settings)
        loader = assembly.weight_loader(device, settings)
        edits = assembly.model_edits(device, settings)
        return load_module(device, settings, loader, edits, weights=weights)

    def _assemble(self, module: Any, layers: CachedLayers) -> None:
        device, settings, ledger = self.device, self.device.settings, self.ledger
        drafter_class = assembly.drafter_class(settings)
        model = VllmModel(device, module, drafter_class.taps(settings) if drafter_class else Taps())
        stages = assembly.stages(device, settings, model)
        target = Pass(device, ledger, model, stages, self.services)
        parts, draft_layers = RunnerParts(device, ledger, target, self._sampler, self.services), {}
        if drafter_class and model.has_head:
            workshop = DraftWorkshop(device, ledger, self._sampler, module)
            parts = attrs.evolve(
                parts, drafter=drafter_class(workshop), draft_passes=workshop.passes
            )
            draft_layers = workshop.cached_layers
        self.caches = Caches(device, layers, draft_layers)
        self.runner, self.parts = assembly.runner(parts), parts
        for service in self.services:
            service.attach(model)

    def _hand_indexes_out(self) -> None:
        self.parts.target.model.indexes = self.caches.indexes
        for each in self.parts.draft_passes:
            each.model.indexes = self.caches.draft_indexes


def _collect_garbage() -> None:
    """Models are full of cycles, and vLLM has hidden all that start-up made from the collector."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()
