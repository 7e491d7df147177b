"""vllm-ascend's `--additional-config` keys and variables: each works, or says why it does not."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING, Literal

import attrs

from vllm_cairn import StartupError

if TYPE_CHECKING:
    from vllm_cairn.settings import Settings

_log = logging.getLogger("vllm.cairn.ascend")

_NZ_VARIABLE = "VLLM_ASCEND_ENABLE_NZ"
_MLAPO_VARIABLE = "VLLM_ASCEND_ENABLE_MLAPO"


@attrs.frozen
class WeightPrefetch:
    enabled: bool = False
    prefetch_ratio: object = None


@attrs.frozen
class AscendOptions:
    enable_cpu_binding: bool = False
    enable_mlapo: bool | None = None
    multistream_overlap_shared_expert: bool = False
    weight_nz_mode: Literal[0, 1, 2] | None = None
    weight_prefetch_config: WeightPrefetch = WeightPrefetch()

    def nz_mode(self) -> int:
        """Which weights get the NZ format: 0 none, 1 quantized ones, 2 16-bit ones too."""
        if self.weight_nz_mode is not None:
            return self.weight_nz_mode
        return _variable(_NZ_VARIABLE, default=1, largest=2)

    def mlapo(self) -> bool:
        if self.enable_mlapo is not None:
            return self.enable_mlapo
        return bool(_variable(_MLAPO_VARIABLE, default=0, largest=1))


def _variable(name: str, default: int, largest: int) -> int:
    *others, last = choices = [str(number) for number in range(largest + 1)]
    if (given := os.environ.get(name, str(default))) not in choices:
        raise StartupError(f"{name} is '{given}'.", f"It must be {', '.join(others)} or {last}.")
    return int(given)


_NO_COMPILER = "Cairn replays captured graphs and compiles nothing"
_NO_SPARSE = "Cairn serves no model with sparse attention"
_PLAIN_LAYOUTS = "Cairn has only plain tensor and pipeline parallelism"
_STOCK_SCHEDULER = "Cairn uses vLLM's own scheduler"

INERT_KEYS = {
    "ascend_compilation_config": _NO_COMPILER,
    "ascend_fusion_config": _NO_COMPILER,
    "enable_npu_graph_ex": _NO_COMPILER,
    "enable_shared_expert_dp": _PLAIN_LAYOUTS,
    "enable_fused_mc2": _PLAIN_LAYOUTS,
    "eplb_config": _PLAIN_LAYOUTS,
    "enable_dsa_cp": _NO_SPARSE,
    "enable_sparse_li_c8": _NO_SPARSE,
    "enable_sparse_sfa_c8": _NO_SPARSE,
    "c8_enable_reshape_optim": _NO_SPARSE,
    "enable_flashcomm1": _PLAIN_LAYOUTS,
    "finegrained_tp_config": _PLAIN_LAYOUTS,
    "enable_reduce_sample": _PLAIN_LAYOUTS,
    "recompute_scheduler_enable": _STOCK_SCHEDULER,
    "enable_balance_scheduling": _STOCK_SCHEDULER,
    "scheduler_config": _STOCK_SCHEDULER,
    "pa_shape_list": "fused infer attention serves every batch size",
    "enable_weight_nz_layout": "vllm-ascend does not read it either; weight_nz_mode picks NZ",
}

INERT_VARIABLES = {
    "VLLM_ASCEND_ENABLE_FUSED_MC2": _PLAIN_LAYOUTS,
    "VLLM_ASCEND_BALANCE_SCHEDULING": _STOCK_SCHEDULER,
    "VLLM_ASCEND_ENABLE_FLASHCOMM1": _PLAIN_LAYOUTS,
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
    reasons |= {name: "Cairn does not know it" for name in variables if name not in reasons}
    if on_ascend:
        options.nz_mode(), options.mlapo()  # A wrong value is refused before any worker starts.
        reasons.pop(_NZ_VARIABLE, None)
        reasons.pop(_MLAPO_VARIABLE, None)
    else:
        working = [*attrs.fields_dict(AscendOptions), _NZ_VARIABLE, _MLAPO_VARIABLE]
        reasons |= dict.fromkeys(working, "the device is not an Ascend card")

    given = [*settings.vllm_config.additional_config, *variables]  # type: ignore[misc]
    if on_ascend and options.weight_prefetch_config.prefetch_ratio is not None:
        given.append("prefetch_ratio")
        reasons["prefetch_ratio"] = "the same amount of each matrix is prefetched"
    for name in given:
        if name in reasons:
            _log.warning("%s has no effect: %s.", name, reasons[name])
