"""Embedding, classification and reranking."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm_cairn import StartupError, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.attention import Attention, AttentionShape
    from vllm_cairn.runner import Runner, RunnerParts
    from vllm_cairn.services import Service, Worker
    from vllm_cairn.settings import Settings


def _fit_context(model: Any) -> None:
    """RoBERTa's positions follow its padding token, which vLLM's default length may forget."""
    text = model.hf_text_config
    is_learned = getattr(text, "position_embedding_type", "absolute") == "absolute"
    if text.model_type in ("camembert", "roberta", "xlm-roberta") and is_learned:
        most = text.max_position_embeddings - text.pad_token_id - 1
        if model.original_max_model_len in (None, -1):
            model.max_model_len = min(model.max_model_len, most)


def _default_the_position_type() -> None:
    """vLLM's defaults for XLM-RoBERTa read a key that transformers no longer writes."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, JinaRobertaModelConfig

    class Defaults(JinaRobertaModelConfig):
        @staticmethod
        def verify_and_update_model_config(model_config: Any) -> None:
            if hasattr(model_config.hf_config, "position_embedding_type"):
                JinaRobertaModelConfig.verify_and_update_model_config(model_config)

    for architecture, defaults in MODELS_CONFIG_MAP.items():
        if defaults is JinaRobertaModelConfig:
            MODELS_CONFIG_MAP[architecture] = Defaults


def _pools(settings: Settings) -> bool:
    return settings.vllm_config.model_config.runner_type == "pooling"


@hookimpl
def cairn_features() -> list[str]:
    return ["pooling"]


@hookimpl
def cairn_models() -> dict[str, str]:
    _default_the_position_type()  # No other hook runs before vLLM reads a model's configuration.
    return {}


@hookimpl
def cairn_configure(settings: Settings) -> None:
    config = settings.vllm_config
    if not _pools(settings) or config.model_config.attn_type != "encoder_only":
        return
    _fit_context(config.model_config)
    parallel = config.parallel_config
    cutting = {
        "--enable-chunked-prefill": config.scheduler_config.enable_chunked_prefill,
        "--enable-prefix-caching": config.cache_config.enable_prefix_caching,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
    }
    remedy = "Start without it."
    StartupError.raise_all(
        StartupError(f"An encoder reads each prompt whole, and {flag} would cut it.", remedy)
        for flag in filter(cutting.get, cutting)
    )


@hookimpl
def cairn_attention() -> dict[str, Callable[[AttentionShape], Attention]]:
    from vllm_cairn_pooling._attention import EncoderAttention

    return {"encoder_only": EncoderAttention}


@hookimpl
def cairn_caches() -> dict[type, type]:
    from vllm_cairn_pooling._scratch import ScratchCache, ScratchKind

    return {ScratchCache: ScratchKind}


@hookimpl
def cairn_services(settings: Settings, worker: Worker) -> list[Service]:
    if not _pools(settings):
        return []
    from vllm_cairn_pooling._segments import Segments

    return [Segments(worker)]


@hookimpl
def cairn_runner(parts: RunnerParts) -> Runner | None:
    if not _pools(parts.device.settings):
        return None
    from vllm_cairn_pooling._runner import PoolingRunner

    return PoolingRunner(parts)
