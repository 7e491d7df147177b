"""Each feature: its switch, what it needs, and the proof that it was active."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import attrs

from matrix.families import FAMILIES

Facts = Counter[str]
"""What a run counted in its workers, its schedulers and its answers. See `engine.serving`."""


@attrs.frozen
class Feature:
    name: str
    title: str
    active: Callable[[Facts], object]
    arguments: dict[str, Any] = attrs.field(factory=dict)
    """For the engine. Those that depend on checkpoints are in `engine.arguments`."""

    kind: str | None = None
    """Features of one kind are alternatives."""

    needs: tuple[tuple[str, ...], ...] = ()
    """A run must have one feature of each of these."""

    ranks: int = 1
    slowdown: float = 1.0
    """A rough factor on the time of each rank."""

    changes_answers: bool = False
    """If so, the plain engine has it too."""

    coarse: bool = False
    """Whether it changes the greedy answers so much that it needs drafts of its own."""

    noisy: bool = False
    """Whether it rounds to int8 while running. Then the run says nothing of pairs without it."""


def _counted(*names: str) -> Callable[[Facts], bool]:
    return lambda facts: all(facts[name] > 0 for name in names)


def _families_with(part: str) -> tuple[str, ...]:
    return tuple(family.name for family in FAMILIES if getattr(family, part))


def _drafter(method: str, title: str, *needs: tuple[str, ...], **fields: Any) -> Feature:
    return Feature(
        method,
        title,
        lambda facts: 0 < facts["drafts_accepted"] < facts["drafts_verified"],
        {"speculative_config": {"method": method, "num_speculative_tokens": 3, **fields}},
        kind="drafter",
        needs=needs,
        slowdown=1.3,
    )


def _split(name: str, size: str, *proof: str) -> Feature:
    return Feature(name, name.upper(), _counted(*proof), {f"{size}_parallel_size": 2}, ranks=2)


def _weights(name: str, operation: str, **fields: Any) -> Feature:
    proof = _counted(f"operation:{operation}")
    return Feature(name, name.upper(), proof, kind="weights", changes_answers=True, **fields)


def _graphs(mode: str, proof: str) -> Feature:
    # Few sizes, because a capture on several ranks is slow.
    config: dict[str, Any] = {"decode_cudagraph_capture_request_sizes": [2, 8]}
    config |= {"prefill_cudagraph_capture_token_sizes": [40], "cudagraph_mode": mode}
    return Feature(
        mode.lower(),
        f"{mode} graphs",
        _counted(f"graph_mode:{mode}", "graph_replays", proof),
        {"compilation_config": config, "enforce_eager": False},
        kind="graphs",
        slowdown=1.2,
    )


_ALL = (
    *(Feature(each.name, each.title, _counted("tokens"), kind="family") for each in FAMILIES),
    _drafter("ngram", "n-gram", prompt_lookup_min=1, prompt_lookup_max=3),
    _drafter("suffix", "Suffix"),
    _drafter("mtp", "MTP", _families_with("mtp")),
    _drafter("eagle", "EAGLE"),
    _drafter("eagle3", "EAGLE-3"),
    _drafter("draft_model", "Draft model"),
    _drafter("dflash", "DFlash"),
    _drafter("dspark", "DSpark"),
    _split("tp", "tensor", "split_layers"),
    _split("pp", "pipeline", "pipeline_bytes_sent"),
    _split("dp", "data", "steps_of_first_engine", "steps_of_other_engines"),
    _split("pcp", "prefill_context", "split_tokens"),
    Feature(
        "dcp",
        "DCP",
        _counted("operation:merge_attention"),
        {"decode_context_parallel_size": 2},
        needs=(("pcp", "tp"),),
        slowdown=1.1,
    ),
    Feature(
        "ep",
        "EP",
        _counted("experts_elsewhere"),
        {"enable_expert_parallel": True},
        needs=(_families_with("experts"), ("tp", "dp", "pcp")),
    ),
    Feature(
        "sp",
        "SP",
        lambda facts: 0 < facts["tokens_here"] < facts["sharded_tokens"],
        {"additional_config": {"enable_flashcomm1": True}},
        needs=(("tp",),),
    ),
    _weights("w8a8", "int8_linear", noisy=True, arguments={"quantization": "w8a8"}),
    _weights("w4a8", "int4_linear", coarse=True, noisy=True),
    _weights("w4a16", "wna16_linear", coarse=True),
    _weights("fp8", "int8_linear", noisy=True),
    _weights("mxfp4", "mxfp4_linear", coarse=True),
    Feature(
        "int8_cache",
        "Int8 cache",
        lambda facts: facts["operation:int8_cache_write"] + facts["operation:int8_store_entries"],
        {"kv_cache_dtype": "int8"},
        needs=(_families_with("attention"),),
        changes_answers=True,
        noisy=True,
    ),
    _graphs("PIECEWISE", "prompt_replays"),
    _graphs("FULL", "prompt_replays"),
    _graphs("FULL_DECODE_ONLY", "graph_misses"),
    _graphs("FULL_AND_PIECEWISE", "prompt_replays"),
    Feature("async", "Async scheduling", _counted("scheduled_ahead"), {"async_scheduling": True}),
    Feature(
        "prefix_caching",
        "Prefix caching",
        _counted("cached_tokens"),
        {"enable_prefix_caching": True},
    ),
    Feature(
        "chunked_prefill", "Chunked prefill", _counted("chunks"), {"max_num_batched_tokens": 67}
    ),
    Feature("preemption", "Preemption", _counted("preemptions"), slowdown=1.1),
    Feature(
        "structured_output", "Structured output", _counted("grammars_kept"), changes_answers=True
    ),
    Feature(
        "lora",
        "LoRA",
        _counted("adapted_tokens", "adapter_matters"),
        {"enable_lora": True, "max_lora_rank": 8},
        changes_answers=True,
    ),
    Feature(
        "images",
        "Images",
        _counted("media_encoded", "image_matters"),
        {"limit_mm_per_prompt": {"image": 1, "video": 0}},
        needs=(_families_with("tower"),),
        changes_answers=True,
    ),
    Feature("sleep", "Sleep", _counted("weights_freed"), {"enable_sleep_mode": True}, slowdown=1.3),
    Feature("emulator", "Ascend emulator", _counted("kernel:ascend"), slowdown=3.0),
)

FEATURES = {feature.name: feature for feature in _ALL}
LOOKUPS = "ngram", "suffix"
"""The drafters that need no model."""
