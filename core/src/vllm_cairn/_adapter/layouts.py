"""Refusing sizes by which the model cannot be split, with the nearest that it can."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from pydantic import ValidationError

from vllm_cairn.errors import StartupError

# Keys of config.json that count something which is shared out.
_SPLIT = (
    "num_attention_heads",
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_num_heads",
    "num_heads",
    "o_groups",
)


def refuse_misfit(model: Any, parallel: Any) -> None:
    """Takes vLLM's two configurations. Without the model's, the sizes must only fit each other."""
    tensor, prefill = parallel.tensor_parallel_size, parallel.prefill_context_parallel_size
    whole = model and parallel.enable_expert_parallel
    faults = [*_misfit("tensor", tensor, lambda n: model and _against_tensor(model, n, whole))]
    faults += _misfit(
        "decode-context",
        parallel.decode_context_parallel_size,
        lambda size: _against_cache_shards(model, tensor, prefill, size),
    )
    StartupError.raise_all(faults)


def explained(error: BaseException) -> BaseException:
    """`error`, or if vLLM refused a layout with it, a `StartupError` with one that would work."""
    if isinstance(error, ValidationError):
        given = getattr(error.errors()[0]["input"], "kwargs", None) or {}
        try:
            if error.title == "VllmConfig":
                refuse_misfit(given["model_config"], given["parallel_config"])
            elif error.title == "ParallelConfig":
                refuse_misfit(None, SimpleNamespace(**given))
        except StartupError as refusal:
            return refusal
        except (AttributeError, KeyError):  # It was about a single field.
            pass
    return error


def _misfit(kind: str, asked: int, obstacle: Callable[[int], str | None]) -> Iterator[StartupError]:
    if cause := obstacle(asked):
        sizes = [size for size in range(1, 2 * asked) if not obstacle(size)]
        nearest = min(sizes, key=lambda size: abs(size - asked))
        yield StartupError(cause, f"The nearest that works is --{kind}-parallel-size {nearest}.")


def _against_tensor(model: Any, size: int, whole_experts: bool) -> str | None:
    config = model.hf_text_config
    counts = {key: getattr(config, key, None) for key in _SPLIT}
    shared = getattr(config, "n_shared_experts", None) or getattr(config, "num_shared_experts", 0)
    if whole_experts and not shared:  # Shared experts have the same width, and are still split.
        del counts["moe_intermediate_size"]
    # Where there are fewer KV heads than ranks, some ranks keep the same one.
    if (kv_heads := model.get_total_num_kv_heads()) and size % kv_heads:
        counts["num_key_value_heads"] = kv_heads
    for key, count in counts.items():
        if isinstance(count, int) and count % size:
            return f"The model's {key} is {count}, which {size} ranks cannot share evenly."
    return None


def _against_cache_shards(model: Any, tensor: int, prefill: int, size: int) -> str | None:
    if prefill == 1 and tensor % size:
        return f"A cache cannot be shared by {size} of {tensor} tensor-parallel ranks."
    if prefill > 1 and size not in (1, prefill, prefill * tensor):
        return (
            f"A cache can be shared by the {prefill} ranks that split a prompt, alone or with "
            f"their tensor-parallel ranks, but not by {size}."
        )
    if model and not model.use_mla and (kv_heads := model.get_total_num_kv_heads()):
        alike = max(1, tensor // kv_heads)
        if alike % max(1, size // prefill):
            return (
                f"Ranks that share a cache must have the same KV head. The model has {kv_heads}, "
                f"so each is on {alike} of the {tensor} tensor-parallel ranks."
            )
    return None
