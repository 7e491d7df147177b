"""The plugin's key in `--additional-config`, under vllm-ascend's name."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    from vllm_cairn.settings import Settings


@attrs.frozen
class SparseOptions:
    enable_dsa_cp: bool = False


def splits_tokens(settings: Settings) -> bool:
    config = settings.vllm_config
    selects = hasattr(config.model_config.hf_text_config, "index_topk")
    several = config.parallel_config.tensor_parallel_size > 1
    return settings.options(SparseOptions).enable_dsa_cp and selects and several
