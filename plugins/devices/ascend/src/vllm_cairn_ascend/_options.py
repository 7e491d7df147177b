"""vllm-ascend's `--additional-config` keys and variables: each works, or says why it does not."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING, Any, Literal, cast

import attrs

if TYPE_CHECKING:
    from vllm_cairn.settings import Settings

_log = logging.getLogger("vllm.cairn.ascend")


@attrs.frozen
class WeightPrefetch:
    enabled: bool = False
    prefetch_ratio: object = None
    enable: object = None
    """As a tutorial of vllm-ascend's misspells it."""


@attrs.frozen
class AscendOptions:
    ascend_compilation_config: dict[str, object] = attrs.Factory(dict)
    """Of its keys, only the `FUSIONS` have an effect."""
    ascend_fusion_config: dict[str, object] = attrs.Factory(dict)
    enable_cpu_binding: bool = False
    enable_mlapo: bool = attrs.field(
        default=True, metadata={"variable": "VLLM_ASCEND_ENABLE_MLAPO"}
    )
    kernel_trial: bool = True
    """Whether a start tries each kernel that the model uses, and drops those that fail."""
    multistream_overlap_shared_expert: bool = False
    wait_before_graph_update: bool = False
    """Whether the host waits for a graph's last replay before it rewrites the graph's tasks."""
    weight_nz_mode: Literal[0, 1, 2] = attrs.field(
        default=1, metadata={"variable": "VLLM_ASCEND_ENABLE_NZ"}
    )
    """Which weights get the NZ format: 0 none, 1 quantized ones, 2 16-bit ones too."""
    weight_prefetch_config: WeightPrefetch = WeightPrefetch()

    def fuses(self, name: str) -> bool:
        """Whether one of the `FUSIONS` is on, as each is by default."""
        return bool(getattr(self, FUSIONS[name]).get(name, True))


FUSIONS = {
    "fuse_norm_quant": "ascend_compilation_config",
    "fuse_qknorm_rope": "ascend_compilation_config",
    "fusion_ops_gmmswigluquant": "ascend_fusion_config",
}
"""Each switch, and the key that it stands under."""

_NO_COMPILER = "Cairn replays captured graphs, and compiles no model"
_NO_FUSED_MC2 = "it is vllm-ascend's own operator, and Cairn uses torch_npu's dispatch and combine"
_NO_DUMPS = "Cairn drives neither msprobe nor msMonitor, but --profiler-config works"
_PLAIN_CACHE = "caches have one layout"
_STOCK_SCHEDULER = "Cairn uses vLLM's own scheduler"
_HCCL_CHOOSES = "HCCL's variables choose MC2's algorithm"
_WHOLE_WEIGHTS = "prefill context parallelism shards no dense weights"
_NO_GUARD = "Cairn has no Runtime Guard, but /metrics has series of its own"

INERT_KEYS = {
    "enable_npu_graph_ex": _NO_COMPILER,
    "enable_fused_mc2": _NO_FUSED_MC2,
    "c8_enable_reshape_optim": "it is vllm-ascend's own operator for writing an int8 cache",
    "enable_reduce_sample": "every rank samples from the whole vocabulary",
    "enable_balance_scheduling": _STOCK_SCHEDULER,
    "scheduler_config": _STOCK_SCHEDULER,
    "short_request_first_config": _STOCK_SCHEDULER,
    "profiling_chunk_config": _STOCK_SCHEDULER,
    "pa_shape_list": "fused infer attention serves every batch size",
    "enable_weight_nz_layout": "vllm-ascend does not read it either; weight_nz_mode picks NZ",
    "xlite_graph_config": _NO_COMPILER,
    "refresh": "each engine reads its own settings",
    "dump_config": _NO_DUMPS,
    "dump_config_path": _NO_DUMPS,
    "msmonitor_use_daemon": _NO_DUMPS,
    "enable_kv_nz": _PLAIN_CACHE,
    "enable_transpose_kv_cache_by_block": _PLAIN_CACHE,
    "enable_mc2_hierarchy_comm": _HCCL_CHOOSES,
    "mc2_comm_alg": _HCCL_CHOOSES,
    "combine_quant_mode": "MC2's combine sends floats",
    "enable_prefill_mc2": "MC2 takes every step that fits its buffer",
    "mega_moe_max_tokens": _NO_FUSED_MC2,
    "multistream_dsv4_dsa_overlap": "attention runs on one stream",
    "rejection_sampler_config": "a draft stands only if it is the token that would have been drawn",
    "dynamic_spec_config": "enable_adaptive_verification in --speculative-config does that",
    "rl_config": "sleeping and reloading weights need no settings but --enable-sleep-mode",
    "ascend_warmup_config": "no warm-up runs beside the loading of weights",
    "mlapo_keep_prefill_weights": "MLAPO frees no weights",
    "enable_force_eplb": "the model's own router always chooses the experts",
    "mix_placement": "shared experts are not placed among the routed ones",
    "enable_context_parallel": "vLLM's flags for the sizes turn it on",
    "enable_pcp_o_proj_weight_sharding": _WHOLE_WEIGHTS,
    "enable_pcp_embedding_lmhead_weight_sharding": _WHOLE_WEIGHTS,
    "draft_window_size": "a draft model has the windows that its checkpoint declares",
    "kv_pool_range_debug": "the store's connector writes no audit log",
    "runtime_config": _NO_GUARD,
    "runtime_config_path": _NO_GUARD,
    "runtime_config_hot_reload": _NO_GUARD,
    "runtime_report_dir": _NO_GUARD,
    "runtime_dump_dir": _NO_GUARD,
}

INERT_VARIABLES = {
    "VLLM_ASCEND_ENABLE_FUSED_MC2": _NO_FUSED_MC2,
    "VLLM_ASCEND_BALANCE_SCHEDULING": _STOCK_SCHEDULER,
    "VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE": "the fused top-k and top-p operator is always used",
}

InertOptions = attrs.make_class(
    "InertOptions",
    {key: attrs.field(default=None, type=object) for key in INERT_KEYS},
    frozen=True,
)


def review(settings: Settings, on_ascend: bool) -> None:
    """Warn of each key and variable that was given and has no effect."""
    reasons = INERT_KEYS | INERT_VARIABLES
    options = settings.options(AscendOptions)
    variables = [name for name in os.environ if name.startswith("VLLM_ASCEND_")]
    unknown = set(variables) - settings.variables - set(reasons)
    reasons |= dict.fromkeys(unknown, "no plugin in use reads it")
    if not on_ascend:
        fields = attrs.fields(AscendOptions)
        working = [*(f.name for f in fields), *(f.metadata.get("variable", "") for f in fields)]
        reasons |= dict.fromkeys(working, "the device is not an Ascend card")

    given = [*settings.vllm_config.additional_config, *variables]  # type: ignore[misc]
    # Another plugin may have taken some of its keys.
    scheduling = cast("Any", settings.options(InertOptions)).scheduler_config
    if isinstance(scheduling, dict) or scheduling is None:
        del reasons["scheduler_config"]
        given += (rest := [f"scheduler_config.{name}" for name in scheduling or ()])
        reasons |= dict.fromkeys(rest, _STOCK_SCHEDULER)
    if on_ascend and options.weight_prefetch_config.prefetch_ratio is not None:
        given.append("prefetch_ratio")
        reasons["prefetch_ratio"] = "the same amount of each matrix is prefetched"
    if options.weight_prefetch_config.enable is not None:
        given.append(misspelt := "weight_prefetch_config.enable")
        reasons[misspelt] = "vllm-ascend does not read it either; the key is enabled"
    for key in dict.fromkeys(FUSIONS.values()) if on_ascend else ():
        for name in (each for each in getattr(options, key) if FUSIONS.get(each) != key):
            given.append(f"{key}.{name}")
            reasons[given[-1]] = _NO_COMPILER
    for name in given:
        if name in reasons:
            _log.warning("%s has no effect: %s.", name, reasons[name])
