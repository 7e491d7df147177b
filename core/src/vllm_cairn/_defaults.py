"""What core provides, through the same hooks as any plugin. A plugin's answer replaces it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn.hookspecs import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.device import Device
    from vllm_cairn.ledger import Ledger
    from vllm_cairn.loading import WeightLoader
    from vllm_cairn.runner import Runner, RunnerParts
    from vllm_cairn.sampling import LogitsFilter, Sampler
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_models() -> dict[str, str]:
    # vLLM may send Llama through its Transformers backend, where rotary embedding and the
    # residual sums are plain torch calls that no kernel can replace. Its own class still ships.
    llama = "vllm.model_executor.models.llama:LlamaForCausalLM"
    # vLLM's own classes for these would fail before the absence of their plugins could be
    # reported. So any text model stands in until then: their features keep it from being built.
    absent = "KimiK3ForConditionalGeneration", "DeepseekV4ForCausalLM", "DeepseekV41ForCausalLM"
    return dict.fromkeys(("LlamaForCausalLM", *absent), llama)


@hookimpl
def cairn_layers() -> dict[str, type]:
    from vllm_cairn._engine.layers import replacements

    return replacements()


@hookimpl
def cairn_weight_loader(settings: Settings) -> WeightLoader:
    from vllm_cairn._adapter.model import VllmWeightLoader

    return VllmWeightLoader(settings)


@hookimpl
def cairn_logits_filters(device: Device, ledger: Ledger) -> list[LogitsFilter]:
    from vllm_cairn._adapter.processors import CustomProcessors
    from vllm_cairn._engine.filters import AllowedIds, BadWords, Bias, MinTokens, Penalties

    own = [kind(device) for kind in (AllowedIds, Bias, MinTokens, Penalties, BadWords)]
    custom = CustomProcessors(device, ledger)
    return [*own, custom] if custom.processors else [*own]


@hookimpl
def cairn_sampler(device: Device, filters: tuple[LogitsFilter, ...]) -> Sampler:
    from vllm_cairn._engine.sampler import KeyedSampler

    return KeyedSampler(device, filters)


@hookimpl
def cairn_runner(parts: RunnerParts) -> Runner:
    from vllm_cairn.generation import GenerationRunner

    return GenerationRunner(parts)


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn._engine import examples, exchange_examples

    return examples.EXAMPLES + exchange_examples.examples()


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn._engine import examples, exchange_examples

    return examples.TRIALS + exchange_examples.TRIALS
