"""A device for testing below the level of an engine."""

from types import SimpleNamespace
from typing import Any

from vllm_cairn.device import PlainDevice
from vllm_cairn.settings import Settings

__all__: list[str] = []


def plain_device(
    max_requests: int, max_tokens: int, max_length: int, max_drafts: int = 0
) -> PlainDevice:
    """A device that belongs to no engine."""
    config: Any = SimpleNamespace(
        max_concurrent_batches=2,
        num_speculative_tokens=max_drafts,
        model_config=SimpleNamespace(max_model_len=max_length, seed=0, get_vocab_size=lambda: 0),
        parallel_config=SimpleNamespace(prefill_context_parallel_size=1, data_parallel_index=0),
        scheduler_config=SimpleNamespace(
            max_num_seqs=max_requests, max_num_batched_tokens=max_tokens
        ),
    )
    return PlainDevice(Settings(config, {}), local_rank=0)
