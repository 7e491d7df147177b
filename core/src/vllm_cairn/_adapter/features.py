"""vLLM's features that need a plugin, and how to tell that one is asked for."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import attrs

from vllm_cairn._compose.composition import how_to_get
from vllm_cairn.errors import StartupError

if TYPE_CHECKING:
    from vllm.config import VllmConfig


@attrs.frozen
class Feature:
    """`name` is what a plugin returns from `cairn_features`, and `package` one that does.

    It is asked for when the value at the dotted path `setting` of vLLM's configuration `is_on`.
    """

    name: str
    what: str
    setting: str
    otherwise: str
    is_on: Callable[[Any], object] = bool
    package: str | None = None

    def value_in(self, config: VllmConfig) -> Any:
        value: Any = config
        for name in self.setting.split("."):
            value = getattr(value, name, None)  # An older vLLM may lack it.
        return value

    def asked_by(self, config: VllmConfig) -> bool:
        return (value := self.value_in(config)) is not None and bool(self.is_on(value))


def _flag(name: str, flag: str, setting: str, off: object = None) -> Feature:
    """A feature that a flag turns on, by making a setting true and other than `off`."""
    return Feature(name, flag, setting, f"Start without {flag}.", lambda v: v and v != off)


def _plugged(name: str, flag: str, setting: str, package: str) -> Feature:
    return Feature(name, flag, setting, f"Or start without {flag}.", package=package)


def _ranks(name: str, setting: str, package: str) -> Feature:
    flag, path = f"--{setting.replace('_', '-')}", f"parallel_config.{setting}"
    return Feature(name, flag, path, "Or start without it.", lambda size: size > 1, package)


def _model(name: str, what: str, setting: str, package: str | None = None) -> Feature:
    otherwise = "Or serve another model." if package else "Serve another model."
    return Feature(name, what, f"model_config.{setting}", otherwise, package=package)


def _graphs(setting: str, is_on: Callable[[Any], object] = bool) -> Feature:
    what, otherwise = (
        "Graph capture (cudagraph_mode or capture sizes)",
        "Or start with --enforce-eager.",
    )
    path = f"compilation_config.{setting}"
    return Feature("graphs", what, path, otherwise, is_on, "vllm-cairn-graphs")


_SPARSE = "vllm-cairn-sparse"
_INDEXED = "deepseek_v32", "deepseek_v4", "deepseek_v41"

FEATURES = (
    # First, because their packages bring the others that they need.
    attrs.evolve(
        _model("kimi", "A Kimi model", "hf_text_config.model_type", "vllm-cairn-kimi-k3"),
        is_on=lambda model_type: model_type == "kimi_linear",
    ),
    attrs.evolve(
        _model("deepseek_v4", "DeepSeek V4", "hf_text_config.model_type", "vllm-cairn-deepseek-v4"),
        is_on=lambda model_type: model_type in ("deepseek_v4", "deepseek_v41"),
    ),
    _graphs("cudagraph_mode", lambda mode: mode.name != "NONE"),
    _graphs("cudagraph_capture_sizes"),
    _graphs("max_cudagraph_capture_size"),
    _graphs("prefill_cudagraph_capture_token_sizes"),
    _graphs("decode_cudagraph_capture_request_sizes"),
    _ranks("pp", "pipeline_parallel_size", "vllm-cairn-pp"),
    _ranks("dp", "data_parallel_size", "vllm-cairn-ep"),
    _ranks("pcp", "prefill_context_parallel_size", "vllm-cairn-pcp"),
    _ranks("dcp", "decode_context_parallel_size", "vllm-cairn-dcp"),
    attrs.evolve(_ranks("ep", "enable_expert_parallel", "vllm-cairn-ep"), is_on=bool),
    Feature(
        "sp",
        "FlashComm",
        "additional_config",
        "Or start without its keys.",
        lambda keys: any(key.startswith("enable_flashcomm") for key in keys),
        "vllm-cairn-sp",
    ),
    _flag("dcp_q_replicate", "--dcp-q-replicate", "parallel_config.dcp_q_replicate"),
    _flag("fault_tolerance", "--enable-fault-tolerance", "parallel_config.enable_fault_tolerance"),
    _flag(
        "sharded_sampling",
        "--enable-batch-sharded-sampling",
        "parallel_config.enable_batch_sharded_sampling",
    ),
    _flag("dbo", "--ubatch-size", "parallel_config.ubatch_size", 1),
    _flag("dbo", "--enable-dbo", "parallel_config.enable_dbo"),
    _plugged("spec_decode", "--speculative-config", "speculative_config", "vllm-cairn-verify"),
    _plugged("lora", "--enable-lora", "lora_config", "vllm-cairn-lora"),
    _plugged("sleep", "--enable-sleep-mode", "model_config.enable_sleep_mode", "vllm-cairn-sleep"),
    _plugged("kv_transfer", "--kv-transfer-config", "kv_transfer_config", "vllm-cairn-kv-transfer"),
    _flag(
        "sleep_options",
        "--sleep-preserve-parameter-names",
        "model_config.sleep_preserve_parameter_names",
    ),
    _flag("sleep_options", "--enable-nccl-comm-suspend", "model_config.enable_nccl_comm_suspend"),
    _flag("kv_offload", "--kv-offloading-size", "cache_config.kv_offloading_size"),
    _flag("kv_quantization", "--kv-cache-dtype", "cache_config.cache_dtype", "auto"),
    _flag("kv_sharing", "--kv-sharing-fast-prefill", "cache_config.kv_sharing_fast_prefill"),
    _flag("ec_transfer", "--ec-transfer-config", "ec_transfer_config"),
    _flag("weight_transfer", "--weight-transfer-config", "weight_transfer_config"),
    _flag("offload", "--cpu-offload-gb", "offload_config.uva.cpu_offload_gb"),
    _flag("offload", "--offload-group-size", "offload_config.prefetch.offload_group_size"),
    _plugged(
        "prompt_embeds",
        "--enable-prompt-embeds",
        "model_config.enable_prompt_embeds",
        "vllm-cairn-multimodal",
    ),
    _flag("model_share", "--model-share-config", "model_share_config"),
    _flag("kv_checksum", "enable_kv_checksum", "kv_transfer_config.enable_kv_checksum"),
    _flag("watermark", "--watermark-config", "watermark_config"),
    _flag("trace_replay", "--enable-trace-replay", "model_config.enable_trace_replay"),
    _flag("sampling_mask", "--return-sampling-mask", "model_config.return_sampling_mask"),
    _flag("fp64_gumbel", "--use-fp64-gumbel", "model_config.use_fp64_gumbel"),
    _flag("aux_output", "--aux-output-config", "aux_output_config.enabled"),
    _flag("diffusion", "--diffusion-config", "diffusion_config"),
    Feature(
        "profiler",
        'A profiler other than "torch"',
        "profiler_config.profiler",
        'Set "profiler" to "torch".',
        lambda kind: kind != "torch",
    ),
    _flag("profiler", "wait_iterations", "profiler_config.wait_iterations"),
    _flag("profiler", "warmup_iterations", "profiler_config.warmup_iterations"),
    _flag("graph_metrics", "--cudagraph-metrics", "observability_config.cudagraph_metrics"),
    _flag("attention_backend", "--attention-backend", "attention_config.backend"),
    _flag("attention_backend", "backend_per_kind", "attention_config.backend_per_kind"),
    _flag("kv_quantization", "indexer_kv_dtype", "attention_config.indexer_kv_dtype", "auto"),
    _flag("moe_backend", "--moe-backend", "kernel_config.moe_backend", "auto"),
    _flag("replayssm", "--use-replayssm", "cache_config.use_replayssm"),
    _flag("non_causal", "use_non_causal", "attention_config.use_non_causal"),
    _model("pooling", "A pooling model", "pooler_config", "vllm-cairn-pooling"),
    Feature(
        "multimodal",
        "Multimodal input",
        "model_config.multimodal_config",
        "Or start with --language-model-only.",
        lambda media: not media.language_model_only,
        "vllm-cairn-multimodal",
    ),
    _model("sparse", "A model with sparse attention", "hf_text_config.index_topk", _SPARSE),
    attrs.evolve(
        _model("other_sparse", "This kind of sparse attention", "hf_text_config"),
        is_on=lambda text: getattr(text, "index_topk", None) and text.model_type not in _INDEXED,
    ),
    _model("moe", "A mixture-of-experts model", "is_moe", "vllm-cairn-moe"),
    _model("mla", "A model with latent attention", "use_mla", "vllm-cairn-mla"),
    _model("mamba", "A model with recurrent layers", "is_hybrid", "vllm-cairn-mamba"),
    _model("mamba", "A model with recurrent layers", "is_attention_free", "vllm-cairn-mamba"),
    _model("rswa", "Attention that keeps the prompt beside a window", "rswa_window"),
    Feature(
        "prefix_lm",
        "A model whose prompt's tokens all see each other",
        "scheduler_config.scheduler_cls",
        "Serve another model.",
        lambda name: "prefix_lm_scheduler" in str(name),
    ),
    _model("encoder_decoder", "An encoder-decoder model", "is_encoder_decoder"),
)


# vLLM chooses these for some models, for its GPU kernels' sake. The model works without them.
_TUNING = {"attention_backend", "dcp_q_replicate", "graphs", "kv_quantization", "moe_backend"}
# These it chooses because the model needs them.
_NEEDS = {"diffusion": "A diffusion model", "non_causal": "A model whose attention is not causal"}


def absent(config: VllmConfig, provided: Collection[str]) -> Iterator[StartupError]:
    """The refusal of each feature that is asked for and not provided."""
    if os.environ.get("VLLM_RAISE_ON_LOGIT_NANS", "0") != "0":
        yield StartupError(
            "VLLM_RAISE_ON_LOGIT_NANS is set, but NaN logits end only their request.", "Unset it."
        )
    if "kv_quantization" not in provided and _asks_for_no_cache_dtype(config):
        config.cache_config.cache_dtype = "auto"
    for feature in FEATURES:
        if feature.name in provided or not feature.asked_by(config):
            continue
        what, remedy = feature.what, feature.otherwise
        if feature.name in (*_TUNING, *_NEEDS) and _is_vllms_choice(feature, config):
            if feature.name in _TUNING:
                _reset(feature, config)
                continue
            what, remedy = _NEEDS[feature.name], "Serve another model."
        yield StartupError(
            f"{what} needs the feature '{feature.name}', which no plugin in use provides.",
            f"{how_to_get(feature.package)} {remedy}" if feature.package else remedy,
        )


def _asks_for_no_cache_dtype(config: VllmConfig) -> bool:
    """It may be the model's own, or one that vLLM took from the checkpoint's description."""
    from vllm.utils.torch_utils import resolve_kv_cache_dtype_string

    model = config.model_config
    own = str(model.dtype).removeprefix("torch.")
    return config.cache_config.cache_dtype in (own, resolve_kv_cache_dtype_string("auto", model))


def _is_vllms_choice(feature: Feature, config: VllmConfig) -> bool:
    """Whether vLLM's defaults for this model give the same value, had the user given none."""
    unset = copy.deepcopy(config)
    _reset(feature, unset)
    vars(unset.model_config)["config_updated"] = False
    unset.try_verify_and_update_config()
    return bool(feature.value_in(unset) == feature.value_in(config))


def _reset(feature: Feature, config: VllmConfig) -> None:
    section, _, name = feature.setting.rpartition(".")
    if section:
        given = getattr(config, section)
        setattr(given, name, getattr(type(given)(), name) if name != "cudagraph_mode" else None)
    else:
        setattr(config, name, None)
