"""Which caches become int8, going by the flags, the options and the checkpoint."""

from __future__ import annotations

import logging
from typing import Any, Literal

import attrs

from vllm_cairn import StartupError
from vllm_cairn.settings import Settings
from vllm_cairn_int8_cache._declared import Declared, Place, declared_by
from vllm_cairn_int8_cache._options import Int8CacheOptions

_log = logging.getLogger("vllm.cairn")

BY_TOKEN = "int8_per_token_head"
FLAGS = "int8", BY_TOKEN

Scales = Literal["stored", "by token"]


@attrs.frozen
class Choice:
    flag: str
    indexers: bool | None
    sparse: bool
    declared: Declared | None
    """What the checkpoint declares, if that counts."""

    @classmethod
    def of(cls, settings: Settings) -> Choice:
        config, options = settings.vllm_config, settings.options(Int8CacheOptions)
        flag = config.cache_config.cache_dtype
        by_flag = {"int8": True, "bf16": False}.get(config.attention_config.indexer_kv_dtype)
        # A draft's layers have other names in a checkpoint than in its class.
        counts = options.use_checkpoint_cache and flag != BY_TOKEN and not settings.is_draft
        return cls(
            flag,
            options.enable_sparse_li_c8 if by_flag is None else by_flag,
            options.enable_sparse_sfa_c8,
            declared_by(config.model_config) if counts else None,
        )

    @property
    def asks(self) -> bool:
        return bool(self.flag in FLAGS or self.indexers or self.sparse or self.declared)

    def scales(self, place: Place, is_index: bool, is_sparse: bool) -> Scales | None:
        """Where a layer's scales come from, or None if its cache stays in floats."""
        declared = self.declared
        if is_index:
            listed = declared.indexers if declared else frozenset()
            # A recipe leaves out the indexers that int8 would harm.
            wanted = place in listed if listed else listed is None or self.indexers
            is_coded = self.flag in FLAGS or (wanted and self.indexers is not False)
            return "by token" if is_coded else None
        if declared and (declared.layers is None or place in declared.layers):
            return "stored" if declared.format else "by token"
        return "by token" if self.flag in FLAGS or (self.sparse and is_sparse) else None


def review(settings: Settings) -> None:
    from vllm.utils.torch_utils import resolve_kv_cache_dtype_string

    config: Any = settings.vllm_config
    model, cache = config.model_config, config.cache_config
    own = str(model.dtype).removeprefix("torch.")
    if cache.cache_dtype == resolve_kv_cache_dtype_string("auto", model):
        cache.cache_dtype = "auto"  # vLLM took it from a checkpoint, which floats serve as well.
    if cache.cache_dtype not in ("auto", own, *FLAGS):
        raise StartupError(
            f"--kv-cache-dtype is {cache.cache_dtype}, but the kernels read a cache only in int8 "
            f"or in the model's own dtype, {own}.",
            "Use --kv-cache-dtype int8, which needs no calibration, or start without the flag.",
        )
    if cache.cache_dtype in FLAGS and model.attn_type in ("attention_free", "encoder_only"):
        _log.warning("--kv-cache-dtype has no effect: the model keeps no keys and values.")
        cache.cache_dtype = "auto"
    if (indexer := config.attention_config.indexer_kv_dtype) not in ("auto", "bf16", "int8"):
        raise StartupError(
            f"indexer_kv_dtype is {indexer}, but an indexer's cache is in int8 or in floats.",
            'Set it to "int8", or start without it.',
        )
    choice = Choice.of(settings)
    if cache.cache_dtype == own and choice.declared:
        config.additional_config["use_checkpoint_cache"] = False  # The workers see only "auto".
    elif choice.declared and choice.declared.unknown:
        raise StartupError(
            f"{choice.declared.file} declares {choice.declared.unknown}, which is not an int8 "
            "cache that Cairn knows.",
            f"Start with --kv-cache-dtype {BY_TOKEN}, or {own}. Neither needs stored scales.",
        )
    if settings.is_sparse and choice.flag in FLAGS and choice.indexers is False:
        raise StartupError(
            f"--kv-cache-dtype {choice.flag} covers the indexer, which is to stay in floats.",
            'In place of the flag, set "enable_sparse_sfa_c8" in --additional-config.',
        )
    if not settings.is_sparse and (choice.indexers or choice.sparse):
        _log.warning("An int8 cache for sparse attention has no effect: the model has none.")
    if choice.declared and choice.declared.is_for_gpus and choice.flag not in FLAGS:
        _log.info(
            "%s declares a cache in narrow floats, which no kernel reads, so it is kept in %s. "
            "--kv-cache-dtype int8 would make it smaller.",
            *(choice.declared.file, own),
        )
