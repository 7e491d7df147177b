"""vLLM's features that need a plugin, and how to tell that one is asked for."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import attrs

from vllm_cairn._compose.composition import how_to_get
from vllm_cairn.errors import StartupError

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.config import VllmConfig


@attrs.frozen
class Feature:
    """`name` is what a plugin returns from `cairn_features`, and `package` one that does."""

    name: str
    what: str
    asked: Callable[[Any], object]
    otherwise: str
    package: str | None = None


def _setting(path: str) -> Callable[[Any], Any]:
    """A reader of a dotted path. A setting that this vLLM lacks cannot be asked for."""

    def read(config: Any) -> Any:
        for name in path.split("."):
            config = getattr(config, name, None)
        return config

    return read


def _flag(name: str, flag: str, path: str, default: object = None) -> Feature:
    """A feature that a flag turns on, by making a setting true or other than `default`."""
    read = _setting(path)

    def asked(config: Any) -> bool:
        return bool(read(config)) and read(config) != default

    return Feature(name, flag, asked, f"Start without {flag}.")


def _model(name: str, what: str, path: str) -> Feature:
    return Feature(name, what, _setting(f"model_config.{path}"), "Serve another model.")


def _asks_for_graphs(config: Any) -> bool:
    compilation = config.compilation_config
    sized = any(
        getattr(compilation, name)
        for name in (
            "cudagraph_capture_sizes",
            "max_cudagraph_capture_size",
            "prefill_cudagraph_capture_token_sizes",
            "decode_cudagraph_capture_request_sizes",
        )
    )
    wanted = (
        sized if compilation.cudagraph_mode is None else compilation.cudagraph_mode.name != "NONE"
    )
    return wanted and not config.model_config.enforce_eager


_FEATURES = (
    Feature(
        "graphs",
        "Graph capture (cudagraph_mode or capture sizes)",
        _asks_for_graphs,
        "Or start with --enforce-eager.",
        "vllm-cairn-graphs",
    ),
    _flag("tp", "--tensor-parallel-size", "parallel_config.tensor_parallel_size", 1),
    _flag("pp", "--pipeline-parallel-size", "parallel_config.pipeline_parallel_size", 1),
    _flag("dp", "--data-parallel-size", "parallel_config.data_parallel_size", 1),
    _flag("ep", "--enable-expert-parallel", "parallel_config.enable_expert_parallel"),
    _flag(
        "pcp", "--prefill-context-parallel-size", "parallel_config.prefill_context_parallel_size", 1
    ),
    _flag(
        "dcp", "--decode-context-parallel-size", "parallel_config.decode_context_parallel_size", 1
    ),
    _flag("dbo", "--enable-dbo", "parallel_config.enable_dbo"),
    _flag("spec_decode", "--speculative-config", "speculative_config"),
    _flag("lora", "--enable-lora", "lora_config"),
    _flag("sleep", "--enable-sleep-mode", "model_config.enable_sleep_mode"),
    _flag("kv_transfer", "--kv-transfer-config", "kv_transfer_config"),
    _flag("kv_offload", "--kv-offloading-size", "cache_config.kv_offloading_size"),
    _flag("kv_quantization", "--kv-cache-dtype", "cache_config.cache_dtype", "auto"),
    _flag("kv_sharing", "--kv-sharing-fast-prefill", "cache_config.kv_sharing_fast_prefill"),
    _flag("ec_transfer", "--ec-transfer-config", "ec_transfer_config"),
    _flag("weight_transfer", "--weight-transfer-config", "weight_transfer_config"),
    _flag("offload", "--cpu-offload-gb", "offload_config.uva.cpu_offload_gb"),
    _flag("offload", "--offload-group-size", "offload_config.prefetch.offload_group_size"),
    _flag("prompt_embeds", "--enable-prompt-embeds", "model_config.enable_prompt_embeds"),
    _flag("logits_processors", "--logits-processors", "model_config.logits_processors"),
    _flag("watermark", "--watermark-config", "watermark_config"),
    _flag("trace_replay", "--enable-trace-replay", "model_config.enable_trace_replay"),
    _flag("sampling_mask", "--return-sampling-mask", "model_config.return_sampling_mask"),
    _flag("fp64_gumbel", "--use-fp64-gumbel", "model_config.use_fp64_gumbel"),
    _flag("aux_output", "--aux-output-config", "aux_output_config.enabled"),
    _flag("diffusion", "--diffusion-config", "diffusion_config"),
    _flag("profiler", "--profiler-config", "profiler_config.profiler"),
    _flag("graph_metrics", "--cudagraph-metrics", "observability_config.cudagraph_metrics"),
    _flag("attention_backend", "--attention-backend", "attention_config.backend"),
    Feature(
        "quantization",
        "A quantized model",
        _setting("model_config.quantization"),
        "Serve a float checkpoint, without --quantization.",
    ),
    Feature(
        "pooling",
        "A pooling model",
        lambda config: config.model_config.runner_type == "pooling",
        "Serve a generative model.",
    ),
    Feature(
        "multimodal",
        "Multimodal input",
        lambda config: (
            (media := config.model_config.multimodal_config) and not media.language_model_only
        ),
        "Start with --language-model-only.",
    ),
    _model("moe", "A mixture-of-experts model", "is_moe"),
    _model("mla", "A model with latent attention", "use_mla"),
    _model("mamba", "A model with recurrent layers", "is_hybrid"),
    _model("mamba", "A model with recurrent layers", "is_attention_free"),
    _model("encoder_decoder", "An encoder-decoder model", "is_encoder_decoder"),
)

# Sampling parameters, and the feature that each needs.
_PARAMETERS = {
    "thinking_token_budget": "thinking_budget",
    "trace_decode_token_ids": "trace_replay",
    "watermarking": "watermark",
}


def refuse_absent(config: VllmConfig, provided: Collection[str]) -> None:
    for feature in _FEATURES:
        if feature.name not in provided and feature.asked(config):
            remedy = feature.otherwise
            if feature.package:
                remedy = f"{how_to_get(feature.package)} {remedy}"
            else:
                remedy = f"{remedy} Or install a plugin that provides it."
            raise StartupError(
                f"{feature.what} needs the feature '{feature.name}', "
                "which no plugin in use provides.",
                remedy,
            )


def unsupported_parameter(params: SamplingParams, provided: Collection[str]) -> str | None:
    for parameter, feature in _PARAMETERS.items():
        value = getattr(params, parameter, None)
        if value is not None and value is not False and feature not in provided:
            return parameter
    return None
