"""Real engines in the test's own process, which spares importing vLLM for each."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

from vllm import LLM, RequestOutput, SamplingParams
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

_SMALL: dict[str, Any] = {
    "dtype": "float32",
    "max_model_len": 256,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 256 << 20,
    "disable_log_stats": False,
    "use_tqdm_on_load": False,
}


@contextmanager
def engine(model: str, **arguments: Any) -> Iterator[LLM]:
    """An `LLM` with small limits in fp32, unless `arguments` differ. Open one at a time."""
    with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
        try:
            llm = LLM(model, **(_SMALL | arguments))
            try:
                yield llm
            finally:
                llm.llm_engine.engine_core.shutdown()
                vars(llm).clear()  # The caller's variable would keep the weights alive.
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()
            gc.unfreeze()
            gc.collect()


def generate(
    llm: LLM, prompts: Sequence[Sequence[int]], params: SamplingParams | Sequence[SamplingParams]
) -> list[RequestOutput]:
    """Run prompts of token ids together."""
    requests: Any = [{"prompt_token_ids": list(prompt)} for prompt in prompts]
    return llm.generate(requests, params, use_tqdm=False)


def statistics(llm: LLM) -> dict[str, Any]:
    """The first worker's kernel calls and stage counters."""
    counters: dict[str, Any] = llm.collective_rpc("cairn_statistics")[0]
    return counters


def portable_operations(counters: dict[str, Any]) -> list[str]:
    """Those that some call in `statistics` ran without a kernel."""
    return sorted(name for name, calls in counters["kernels"].items() if "portable" in calls)


def preemptions(llm: LLM) -> int:
    metric: Any = next(m for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
    return int(metric.value)
