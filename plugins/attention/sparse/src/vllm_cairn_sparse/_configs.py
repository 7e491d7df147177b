"""Which models the plugin serves, and what their config.json means for vLLM's class."""

from typing import Any

from vllm_cairn import StartupError
from vllm_cairn.settings import Settings

# The modules of vLLM whose indexer has the weights that `IndexedAttention` reads.
_KNOWN_CLASSES = ".deepseek_v2", ".deepseek_v32"
_SCHEDULE_KEYS = {"index_topk_freq", "index_topk_pattern", "index_skip_topk_offset"}
# transformers builds these into the format, and so does not write them.
_IMPLIED = {"glm_moe_dsa": {"indexer_rope_interleave": True}}


def review(settings: Settings) -> None:
    config: Any = settings.vllm_config
    model, parallel = config.model_config, config.parallel_config
    if model.architecture not in settings.plugins.classes("cairn_models"):
        module = getattr(model.registry.models.get(model.architecture), "module_name", "")
        if not module.endswith(_KNOWN_CLASSES):
            raise StartupError(
                "The model has a kind of sparse attention that vllm-cairn-sparse does not "
                "implement.",
                "Serve another model.",
            )
        _complete(model, config.speculative_config)
    if min(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        raise StartupError(
            "The model has sparse attention, so ranks that split a prompt cannot share its cache "
            "out.",
            "The nearest that works is --decode-context-parallel-size 1.",
        )


def _complete(model: Any, spec: Any) -> None:
    text = model.hf_text_config
    drafts = [spec.draft_model_config.hf_text_config] if spec and spec.method == "mtp" else []
    for key, value in _IMPLIED.get(text.model_type, {}).items():
        for each in text, *drafts:
            setattr(each, key, getattr(each, key, value))
    # transformers lists the layers that reuse a selection, and vLLM reads only a rule for them.
    kinds = getattr(text, "indexer_types", None) or ()
    overridden = model.hf_overrides if isinstance(model.hf_overrides, dict) else {}
    if "shared" in kinds and not _SCHEDULE_KEYS & overridden.keys():
        text.index_topk_pattern = "".join("S" if kind == "shared" else "F" for kind in kinds)
