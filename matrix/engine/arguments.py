"""A run's engine arguments."""

import copy
from pathlib import Path
from typing import Any

from matrix.families import family_of
from matrix.features import FEATURES
from matrix.runs import Run

# Every feature is off. No prompt is cut, although vLLM's switch for chunks is on: with recurrent
# layers, prefix caching needs that.
_PLAIN: dict[str, Any] = {
    "dtype": "float32",
    "tokenizer_mode": "hf",
    "max_model_len": 400,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 1200,
    "block_size": 32,
    "kv_cache_memory_bytes": 32 << 20,
    "enforce_eager": True,
    "async_scheduling": False,
    "enable_prefix_caching": False,
    "use_tqdm_on_load": False,
    "worker_extension_cls": "matrix.engine.probe.Probe",
}


def arguments_of(run: Run, model: Path, draft: Path | None) -> dict[str, Any]:
    built_in = "mtp" in run or ("dspark" in run and family_of(run).dspark)
    arguments: dict[str, Any] = _PLAIN | {"model": str(draft if built_in else model)}
    for name in run:
        arguments |= copy.deepcopy(FEATURES[name].arguments)  # vLLM writes into them.
    if family_of(run).tower and "images" not in run:
        arguments["language_model_only"] = True
    if draft and not built_in:
        arguments["speculative_config"]["model"] = str(draft)
    return arguments
