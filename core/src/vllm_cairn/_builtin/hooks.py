"""What core provides, through the same hooks as any plugin. A plugin's answer replaces it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn.hookspecs import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.device import Device
    from vllm_cairn.ledger import Ledger
    from vllm_cairn.loading import WeightLoader
    from vllm_cairn.runner import Runner, RunnerParts
    from vllm_cairn.sampling import LogitsFilter, Sampler
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_models() -> dict[str, str]:
    from vllm_cairn._adapter.registry import default_models

    return default_models()


@hookimpl
def cairn_caches() -> dict[type, type]:
    from vllm_cairn.cache_kinds import PagedKind
    from vllm_cairn.caches import CacheShape

    return {CacheShape: PagedKind}


@hookimpl
def cairn_layers() -> dict[str, type]:
    from vllm_cairn._builtin.layers import replacements

    return replacements()


@hookimpl
def cairn_weight_loader(settings: Settings) -> WeightLoader:
    from vllm_cairn._adapter.loading import VllmWeightLoader

    return VllmWeightLoader(settings)


@hookimpl
def cairn_logits_filters(device: Device, ledger: Ledger) -> list[LogitsFilter]:
    from vllm_cairn._adapter.processors import CustomProcessors
    from vllm_cairn._builtin.filters import AllowedIds, BadWords, Bias, MinTokens, Penalties

    own = [kind(device) for kind in (AllowedIds, Bias, MinTokens, Penalties, BadWords)]
    custom = CustomProcessors(device, ledger)
    return [*own, custom] if custom.processors else [*own]


@hookimpl
def cairn_sampler(device: Device, filters: tuple[LogitsFilter, ...]) -> Sampler:
    from vllm_cairn._builtin.sampler import KeyedSampler

    return KeyedSampler(device, filters)


@hookimpl
def cairn_runner(parts: RunnerParts) -> Runner:
    from vllm_cairn.generation import GenerationRunner

    return GenerationRunner(parts)
