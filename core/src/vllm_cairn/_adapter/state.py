"""A worker's model, runner, caches and services, and replacing them while it lives."""

import gc
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch

from vllm_cairn import startup
from vllm_cairn._adapter import assembly
from vllm_cairn._adapter.caches import Caches
from vllm_cairn._adapter.loading import cached_layers, load_model, read_checkpoint
from vllm_cairn._adapter.model import VllmModel
from vllm_cairn.collectives import on_every_rank
from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel, install_kernels
from vllm_cairn.ledger import Ledger
from vllm_cairn.loading import Tensors
from vllm_cairn.passes import Pass
from vllm_cairn.planes import Plane
from vllm_cairn.runner import Runner, RunnerParts
from vllm_cairn.services import Worker


class WorkerState(Worker):
    has_caches = is_outdated = False
    kernels: Sequence[Kernel]

    def __init__(self, device: Device) -> None:
        self.device, self.ledger = device, Ledger(device)
        self._sampler = assembly.sampler(device, self.ledger)
        self.services, self.calls = assembly.services(self)
        self._install(*self._assemble(None, lambda step: step()))

    @classmethod
    def approved(cls, device: Device) -> Self:
        while True:
            state = cls(device)
            if all(service.approves() for service in state.services):
                return state
            for service in state.services:
                service.close()
            # A card may have no room for two models, and these are all that hold the first.
            del state, service
            install_kernels([])
            _clear_register(device)
            _collect_garbage()
            device.trim()

    @property
    def passes(self) -> tuple[Pass, ...]:
        return self.parts.target, *self.parts.draft_passes

    def pages(self) -> Mapping[str, tuple[Any, Sequence[torch.Tensor]]]:
        return self.caches.transferable

    def planes(self) -> Mapping[str, Sequence[Plane] | None]:
        return self.caches.planes()

    def cache_memory(self) -> Sequence[torch.Tensor]:
        return self.caches.memory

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
    def dummy_run(self) -> None:
        self.allocate_padding_caches()
        self.runner.warm_up()
        held = [service.rehearse_largest() for service in self.services]
        self.runner.rehearse_largest()
        del held

    def allocate_padding_caches(self) -> None:
        self.caches.allocate_for_padding()
        self._hand_indexes_out()

    def rebuild(self, weights: Tensors | None) -> None:
        if self.runner.in_step:
            raise ValueError("A step is under way. Pause generation first.")
        self.device.synchronize()
        restore, old = _clear_register(self.device), (self.runner, self.parts, self.caches)
        do, kernels = partial(on_every_rank, failure="The weights were not replaced"), self.kernels
        try:
            runner, parts, caches = self._assemble(weights, do)
            do(lambda: caches.take_over(self.caches))
            do(lambda: self._install(runner, parts, caches))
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
        self.kernels = kernels
        self._install(*old)

    def _reset_stages(self, parts: RunnerParts) -> None:
        for each in parts.target, *parts.draft_passes:
            for stage in each.stages:
                stage.reset()

    def _load(self, weights: Tensors | None) -> Any:
        self.kernels = startup.kernels_of(self.device)  # Anew: they may hold a model's tensors.
        for service in self.services:
            self.kernels = service.screen(self.kernels)
        install_kernels(self.kernels)
        read = read_checkpoint if weights is None else lambda *_: weights
        return load_model(self.device, self.device.settings, read=read)

    def _assemble(
        self, weights: Tensors | None, do: Callable[[Callable[[], Any]], Any]
    ) -> tuple[Runner, RunnerParts, Caches]:
        """`do` runs each step that may fail on one rank alone. Nothing in use is changed."""
        device, settings, plugins = self.device, self.device.settings, self.device.settings.plugins
        draft = getattr(settings.vllm_config.speculative_config, "draft_model_config", None)
        if weights is not None and draft and draft.model == settings.vllm_config.model_config.model:
            weights = do(lambda: list(weights or ()))  # The draft reads them too.
        model = VllmModel(device, do(lambda: self._load(weights)))
        stages = plugins.ordered("cairn_stages", settings=settings, device=device, model=model)
        target = Pass(device, self.ledger, model, stages, self.services)
        parts = RunnerParts(device, self.ledger, target, self._sampler, self.services)
        parts = (
            do(partial(plugins.one, "cairn_draft_parts", "drafter", parts=parts, weights=weights))
            or parts
        )
        drafts = dict.fromkeys(each.model.module for each in parts.draft_passes)
        found = (layer for module in drafts for layer in cached_layers(module).values())
        draft_layers = {f"draft.{number}": layer for number, layer in enumerate(found)}
        caches = Caches(device, cached_layers(model.module), draft_layers)
        return do(partial(plugins.one, "cairn_runner", "runner", parts=parts)), parts, caches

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
