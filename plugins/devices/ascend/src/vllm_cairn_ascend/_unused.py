"""Telling the user of a fusion that was asked for, and that nothing in the model takes."""

import logging
import os
from collections.abc import Callable

from vllm_cairn.kernels import kernel_calls
from vllm_cairn.settings import Settings
from vllm_cairn.step import Batch, Stage
from vllm_cairn_ascend._options import FUSIONS, AscendOptions

_log = logging.getLogger("vllm.cairn.ascend")

_FUSED = {
    "fuse_norm_quant": ("round_norm", "no kernel rounds a norm's result for this model's weights"),
    "fuse_qknorm_rope": ("rope_pair", "no kernel rotates this model's queries and keys together"),
    "fusion_ops_gmmswigluquant": ("round_gate", "no kernel rounds a gate for this model's weights"),
}


class FusionReport(Stage):
    def __init__(self, settings: Settings) -> None:
        options = settings.options(AscendOptions)
        given = {*settings.vllm_config.additional_config, *os.environ}  # type: ignore[misc]
        self.warnings: dict[str, str] = {}
        """By the operation whose kernel the option adds."""
        if options.multistream_overlap_shared_expert:
            self.warnings["start_shared"] = (
                "multistream_overlap_shared_expert has no effect: the model has no shared experts."
            )
        if options.enable_mlapo and given & {"enable_mlapo", "VLLM_ASCEND_ENABLE_MLAPO"}:
            self.warnings["fuse_projections"] = (
                "enable_mlapo has no effect: the operator takes only DeepSeek V3's latent "
                "attention, in bfloat16, with a float cache and a --block-size that is a multiple "
                "of 128."
            )
        for name, key in FUSIONS.items():
            if getattr(options, key).get(name):
                operation, cause = _FUSED[name]
                self.warnings[operation] = f"{key}.{name} has no effect: {cause}."

    def warm_up(self, dummy_run: Callable[[Batch], object]) -> None:
        dummy_run(Batch().padded([1]))
        for operation in self.warnings.keys() - kernel_calls().keys():
            _log.warning(self.warnings.pop(operation))
