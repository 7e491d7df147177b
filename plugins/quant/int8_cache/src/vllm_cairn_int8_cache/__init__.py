"""An int8 KV cache."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl
from vllm_cairn_int8_cache._options import Int8CacheOptions

if TYPE_CHECKING:
    from vllm_cairn.checks import Example, Trial
    from vllm_cairn.device import Device
    from vllm_cairn.loading import ModelEdit, WeightTransform
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_features() -> list[str]:
    return ["kv_quantization"]


@hookimpl
def cairn_options() -> list[type]:
    return [Int8CacheOptions]


@hookimpl
def cairn_configure(settings: Settings) -> None:
    from vllm_cairn_int8_cache._choice import review

    review(settings)


@hookimpl
def cairn_attention() -> dict[str, type]:
    from vllm_cairn_int8_cache._edit import FlaggedAttention

    return {"decoder": FlaggedAttention}


@hookimpl
def cairn_caches() -> dict[type, type]:
    from vllm_cairn_int8_cache._kind import Int8Kind, Int8Shape

    return {Int8Shape: Int8Kind}


@hookimpl
def cairn_model_edits(settings: Settings) -> list[ModelEdit]:
    from vllm_cairn_int8_cache._choice import Choice
    from vllm_cairn_int8_cache._edit import CodeCaches

    choice = Choice.of(settings)
    return [CodeCaches(choice)] if choice.asks else []


@hookimpl
def cairn_weight_transforms(settings: Settings, device: Device) -> list[WeightTransform]:
    from vllm_cairn_int8_cache._declared import declared_by
    from vllm_cairn_int8_cache._scales import TakeScales

    declared = declared_by(settings.vllm_config.model_config)
    return [TakeScales(declared, settings, device)] if declared else []


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_int8_cache._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_int8_cache._examples import TRIALS

    return TRIALS
