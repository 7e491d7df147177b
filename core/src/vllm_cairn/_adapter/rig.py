"""A worker's model, runner, caches and services, and replacing them while it lives."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import attrs
import torch

from vllm_cairn._adapter import assembly, speculation
from vllm_cairn._adapter.caches import Caches
from vllm_cairn._adapter.model import CachedLayers, VllmModel, load_module
from vllm_cairn._adapter.workshop import DraftWorkshop
from vllm_cairn.caches import CacheShape
from vllm_cairn.collectives import on_every_rank
from vllm_cairn.device import Device
from vllm_cairn.drafting import Taps
from vllm_cairn.kernels import Kernel, install_kernels, other_kernels
from vllm_cairn.ledger import Ledger
from vllm_cairn.loading import Tensors
from vllm_cairn.passes import Pass
from vllm_cairn.runner import Runner, RunnerParts
from vllm_cairn.services import Worker
from vllm_cairn.step import Batch, Extent

if TYPE_CHECKING:
    from vllm_cairn.checks import Trial

# Beyond the steps that count as decoding, for which some exchanges and kernels differ.
_LONG_ROW = 264


class Rig(Worker):
    has_caches = is_outdated = False

    def __init__(self, device: Device) -> None:
        self.device, self.ledger = device, Ledger(device)
        self._sampler = assembly.sampler(device, self.ledger)
        self.services, self.calls = assembly.services(self)
        parts, caches = self._assemble(None, lambda step: step())
        self._install(assembly.runner(parts), parts, caches)

    @classmethod
    def approved(cls, device: Device) -> Self:
        while True:
            rig = cls(device)
            if all(service.approves() for service in rig.services):
                return rig
            for service in rig.services:
                service.close()
            # A card may have no room for two models, and these are all that hold the first.
            del rig, service
            install_kernels([])
            _clear_register(device)
            _collect_garbage()
            device.trim()

    @property
    def passes(self) -> tuple[Pass, ...]:
        return self.parts.target, *self.parts.draft_passes

    def pages(self) -> Mapping[str, tuple[CacheShape, Sequence[torch.Tensor]]]:
        return self.caches.pages

    def trials(self) -> Mapping[str, Trial]:
        return assembly.trials()

    def allocate_caches(self) -> None:
        self.caches.allocate(self.cache_plan)
        self.has_caches = True
        self._hand_indexes_out()

    def drop_caches(self) -> None:
        self.device.synchronize()
        self._reset_stages(self.parts)
        self.caches.release()
        self.has_caches = False
        self._hand_indexes_out()

    def restore_caches(self) -> None:
        try:
            for step in () if self.has_caches else (self.allocate_caches, self.warm_up):
                on_every_rank(step, "The caches were not restored")
        except ValueError:
            self.drop_caches()
            raise

    def outdate_caches(self) -> None:
        self.is_outdated = True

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

    @torch.inference_mode()
    def rehearse_briefly(self) -> None:
        self.caches.allocate_for_padding()
        self._hand_indexes_out()
        settings = self.device.settings
        longest = min(_LONG_ROW, settings.max_tokens, settings.max_length)
        with other_kernels(self._kernels):  # The statistics are those of the kernels that stay.
            for service in self.services:
                service.rehearse_largest()
            for each in self.passes:
                each.idle()
                is_target = each is self.parts.target
                like_a_prompt = Batch(peers=Extent(prompts=is_target))
                hidden = each.run(like_a_prompt.padded([each.model.row_length or longest]))
                if is_target and each.model.has_head:
                    self.runner.rehearse_sample(hidden[:1])
        self.drop_caches()

    def rebuild(self, weights: Tensors | None) -> None:
        if self.runner.in_step:
            raise ValueError("A step is under way. Pause generation first.")
        self.device.synchronize()
        restore, old = _clear_register(self.device), (self.runner, self.parts, self.caches)
        do, kernels = partial(on_every_rank, failure="The weights were not replaced"), self._kernels
        try:
            parts, caches = self._assemble(weights, do)
            do(lambda: caches.take_over(self.caches))
            do(lambda: self._install(assembly.runner(parts), parts, caches))
        except ValueError:
            self._go_back(restore, kernels, *old)
            raise
        self._hand_indexes_out()
        if self.has_caches:
            self._reset_stages(old[1])  # A card may have no room for the graphs of both.
            try:
                do(self.warm_up)
            except ValueError:
                self._go_back(restore, kernels, *old)
                self.warm_up()
                raise
            self.outdate_caches()
        del old, kernels, restore
        _collect_garbage()
        self.device.trim()

    def _go_back(self, restore: Callable[[], None], kernels: Sequence[Kernel], *old: Any) -> None:
        restore()
        install_kernels(kernels)
        self._kernels = kernels
        self._install(*old)

    def _reset_stages(self, parts: RunnerParts) -> None:
        for each in parts.target, *parts.draft_passes:
            for stage in each.stages:
                stage.reset()

    def _load(self, weights: Tensors | None) -> tuple[Any, CachedLayers]:
        device, settings = self.device, self.device.settings
        self._kernels = assembly.kernels(device)  # Anew: they may share tensors with a model.
        for service in self.services:
            self._kernels = service.screen(self._kernels)
        install_kernels(self._kernels)
        assembly.set_up_slots(device, settings)
        loader = assembly.weight_loader(device, settings)
        edits = assembly.model_edits(device, settings)
        return load_module(device, settings, loader, edits, weights=weights)

    def _assemble(
        self, weights: Tensors | None, do: Callable[[Callable[[], Any]], Any]
    ) -> tuple[RunnerParts, Caches]:
        """`do` runs each step that may fail on one rank alone. Nothing in use is changed."""
        device, settings, ledger = self.device, self.device.settings, self.ledger
        given = {}
        if weights is not None and speculation.shares_checkpoint(settings.vllm_config):
            given = dict(weights := do(lambda: list(weights or ())))
        module, layers = do(lambda: self._load(weights))
        drafter_class = assembly.drafter_class(settings)
        model = VllmModel(device, module, drafter_class.taps(settings) if drafter_class else Taps())
        stages = assembly.stages(device, settings, model)
        target = Pass(device, ledger, model, stages, self.services)
        parts = RunnerParts(device, ledger, target, self._sampler, self.services)

        def with_drafter() -> tuple[RunnerParts, CachedLayers]:
            if not (drafter_class and model.has_head):
                return parts, {}
            workshop = DraftWorkshop(device, ledger, self._sampler, module, given)
            drafter = drafter_class(workshop)
            drafting = attrs.evolve(parts, drafter=drafter, draft_passes=workshop.passes)
            return drafting, workshop.cached_layers

        whole, draft_layers = do(with_drafter)
        return whole, Caches(device, layers, draft_layers)

    def _install(self, runner: Runner, parts: RunnerParts, caches: Caches) -> None:
        self.runner, self.parts, self.caches = runner, parts, caches
        for service in self.services:
            service.attach(parts.target.model)

    def _hand_indexes_out(self) -> None:
        self.parts.target.model.indexes = self.caches.indexes
        for each in self.parts.draft_passes:
            each.model.indexes = self.caches.draft_indexes


def _clear_register(device: Device) -> Callable[[], None]:
    """vLLM keeps one of the model's layers, and takes each name once. The result undoes this."""
    register = vars(device.settings.vllm_config.compilation_config)
    blank: dict[str, Any] = {"static_forward_context": {}, "static_all_moe_layers": []}
    before = {name: register[name] for name in blank}
    register.update(blank)
    return lambda: register.update(before)


def _collect_garbage() -> None:
    """Models are full of cycles, and vLLM has hidden all that start-up made from the collector."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()
