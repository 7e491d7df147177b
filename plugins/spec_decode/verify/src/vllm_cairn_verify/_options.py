"""The plugin's keys in `--additional-config`, and the fields of `--speculative-config`."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import attrs

from vllm_cairn import StartupError

if TYPE_CHECKING:
    from vllm_cairn.device import Device
    from vllm_cairn.settings import Settings

_log = logging.getLogger("vllm.cairn.verify")

# A row with drafts must stay among the short ones, which layers run together.
MOST_DRAFTS = 15

_GPU_KERNELS = "it chooses among vLLM's GPU kernels"
_WHOLE_VOCABULARY = "drafts are drawn from the whole vocabulary"
_EXACT = "a draft stands only if it is the token that would have been drawn"
# Each field's harmless values, and why it can have no other.
_UNSUPPORTED: dict[str, tuple[tuple[object, ...], str]] = {
    "attention_backend": ((), _GPU_KERNELS),
    "moe_backend": (("auto",), _GPU_KERNELS),
    "kv_cache_dtype": (("auto",), "a draft's cache follows --kv-cache-dtype"),
    "draft_lm_head_quantization": ((), "a draft shares the target's head as it is"),
    "index_share_for_mtp_iteration": ((False,), "each draft selects its own tokens"),
    "prefill_context_kv_only": ((False,), "a draft's cache is not transferred"),
    "prefill_skip_draft_verification": ((False,), "drafts are verified on every instance"),
    "draft_temperature_scale": ((1.0,), "drafts are drawn at the request's own temperature"),
    "use_local_argmax_reduction": ((False,), _WHOLE_VOCABULARY),
    "dspark_draft_topk": ((), _WHOLE_VOCABULARY),
    "xpress_topc": ((), _WHOLE_VOCABULARY),
    "rejection_sample_method": (("standard",), _EXACT),
    "fly_window_size": ((), _EXACT),
    "fly_entropy_threshold": ((0.3,), _EXACT),
    "fly_entropy_top_k": ((3,), _EXACT),
}
_OF_A_DRAFT_MODEL = (
    "draft_decode_context_parallel_size",
    "draft_load_config",
    "draft_sample_method",
    "draft_tensor_parallel_size",
    "max_model_len",
    "quantization",
    "revision",
)


@attrs.frozen
class DraftOptions:
    draft_taps: Literal["auto", "raw", "materialized"] = "auto"
    adaptive_verification: bool = False
    fixed_drafts: bool = attrs.field(default=False, metadata={"variable": "CAIRN_FIXED_DRAFTS"})
    quantize_draft: bool = True


def is_paced(device: Device) -> bool:
    """Whether the number of drafts follows what they gain and cost."""
    settings = device.settings
    # A card's graphs pad each row to the most drafts, and engines that share experts keep in step.
    can = not device.queues_work and settings.vllm_config.parallel_config.data_parallel_size == 1
    return can and not settings.options(DraftOptions).fixed_drafts


def review(settings: Settings) -> Iterator[StartupError]:
    config: Any = settings.vllm_config
    if not (spec := config.speculative_config):
        for key in sorted(attrs.fields_dict(DraftOptions).keys() & config.additional_config):
            _log.warning("%s has no effect: it needs --speculative-config.", key)
        return
    _warn_of_idle_fields(spec)
    for field, (harmless, reason) in _UNSUPPORTED.items():
        if getattr(spec, field, None) not in (None, *harmless):
            yield StartupError(f"--speculative-config sets {field}, but {reason}.", "Remove it.")
    if settings.max_drafts > MOST_DRAFTS:
        yield StartupError(
            f"num_speculative_tokens is {settings.max_drafts}, which is too many.",
            f"Give {MOST_DRAFTS} or fewer.",
        )
    cache = config.cache_config
    is_small = cache.user_specified_block_size and cache.block_size <= settings.max_drafts
    if settings.is_recurrent and is_small:
        yield StartupError(
            f"A step's drafts could span two blocks of {cache.block_size} tokens.",
            f"Give a --block-size above {settings.max_drafts}.",
        )
    if spec.enable_adaptive_verification:
        # Under its own name, vLLM would refuse it beside a pipeline or LoRA.
        spec.enable_adaptive_verification = False
        config.additional_config = {**config.additional_config, "adaptive_verification": True}
    if config.additional_config.get("adaptive_verification"):
        draft = spec.draft_model_config.hf_config
        has_head = getattr(draft, "enable_confidence_head", hasattr(draft, "dspark_markov_rank"))
        if not has_head or spec.draft_model_config is spec.target_model_config:
            yield StartupError(
                "Adaptive verification needs a draft with a confidence head.",
                "Remove enable_adaptive_verification, or use such a DSpark draft.",
            )
    if spec.draft_model_config is not spec.target_model_config:
        yield from _review_draft_model(config)


def _warn_of_idle_fields(spec: Any) -> None:
    has_model = spec.draft_model_config is not spec.target_model_config
    for field in dataclasses.fields(spec):
        idle = field.name.startswith("suffix_decoding_") and spec.method != "suffix"
        idle |= field.name in _OF_A_DRAFT_MODEL and not has_model
        # pydantic's own fields hold the default inside.
        if idle and getattr(spec, field.name) != getattr(field.default, "default", field.default):
            _log.warning("%s has no effect: the speculative method does not use it.", field.name)


def _review_draft_model(config: Any) -> Iterator[StartupError]:
    spec, parallel = config.speculative_config, config.parallel_config
    draft, target = spec.draft_model_config, config.model_config
    if draft.get_vocab_size() != target.get_vocab_size():
        yield StartupError(
            f"The draft is for a vocabulary of {draft.get_vocab_size()}, but the model has "
            f"{target.get_vocab_size()} tokens.",
            "Use a draft that was made for this model.",
        )
    if spec.enforce_eager is False and target.enforce_eager:
        yield StartupError(
            "The draft cannot have graphs while the model has none.",
            "Remove --enforce-eager, or enforce_eager from --speculative-config.",
        )
    for kind in "tensor", "decode_context":
        own = getattr(spec, f"draft_{kind}_parallel_size", None)
        if own not in (None, size := getattr(parallel, f"{kind}_parallel_size")):
            _log.warning("The draft runs on the model's ranks, with a %s size of %d.", kind, size)
    if parallel.decode_context_parallel_size > 1 and draft.get_sliding_window():
        yield StartupError(
            "The draft has sliding windows, so its cache cannot be shared out.",
            "The nearest that works is --decode-context-parallel-size 1.",
        )
    # vLLM can then put an idle step between a step and its drafting, on one engine alone.
    overlapping = config.scheduler_config.async_scheduling and config.max_concurrent_batches > 2
    if draft.is_moe and parallel.data_parallel_size > 1 and overlapping:
        yield StartupError(
            "Engines that share a draft's experts cannot keep in step with more than two "
            "asynchronous batches in flight, as in a pipeline.",
            "Start with --no-async-scheduling.",
        )
