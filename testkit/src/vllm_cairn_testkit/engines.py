"""Real engines in the test's own process or forks of it, which spares importing vLLM for each."""

import asyncio
import gc
import operator
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock
from uuid import uuid4

import pytest
from vllm import LLM, AsyncEngineArgs, RequestOutput, SamplingParams
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.model_executor.models import registry
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_cairn import StartupError

__all__ = ["engine", "generate", "refusal", "statistics"]

_PATIENCE = 600
_BACKEND = "vllm.model_executor.models.transformers.base"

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
    with (
        mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"),
        # To keep CUDA out of this process, vLLM would start another for each new model class.
        mock.patch.object(registry, "_run_in_subprocess", operator.call),
        # vLLM's Transformers backend would change the oracle's classes for good, to compile them.
        mock.patch(f"{_BACKEND}.support_torch_compile", return_value=lambda cls: cls),
        # It saves a server time, but would add half a second to the end of each engine.
        mock.patch("vllm_cairn._adapter.communicator._dozing_threads", nullcontext),
    ):
        gc.freeze()  # Each collection would take half a second over what is imported.
        try:
            llm = LLM(model, **(_SMALL | arguments))
            try:
                yield llm
            finally:
                with mock.patch.object(gc, "collect"):  # It unfreezes, and we collect below.
                    llm.llm_engine.engine_core.shutdown()
                vars(llm).clear()  # The caller's variable would keep the weights alive.
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()
            gc.collect()
            gc.unfreeze()


def refusal(model: str, **arguments: Any) -> str:
    """The message with which such an engine refuses to start."""
    with pytest.raises(StartupError) as caught, engine(model, **arguments):
        pass
    return str(caught.value)


class Engines:
    """Data-parallel engines, which `LLM` cannot start."""

    def __init__(self, client: AsyncLLM, loop: asyncio.Runner) -> None:
        self.client = client
        self.run = loop.run

    async def ask(self, rank: int, prompt: Sequence[int], params: SamplingParams) -> RequestOutput:
        request: Any = {"prompt_token_ids": list(prompt)}
        stream = self.client.generate(request, params, uuid4().hex, data_parallel_rank=rank)
        async with asyncio.timeout(_PATIENCE):
            return [output async for output in stream][-1]

    def generate(
        self, prompts: Sequence[Sequence[int]], params: Sequence[SamplingParams]
    ) -> list[RequestOutput]:
        """Deal the requests out in turn, from the first engine on."""
        size = self.client.vllm_config.parallel_config.data_parallel_size
        requests = enumerate(zip(prompts, params, strict=True))

        async def together() -> list[RequestOutput]:
            return await asyncio.gather(*(self.ask(n % size, *each) for n, each in requests))

        return self.run(together())

    def statistics(self) -> list[dict[str, Any]]:
        """Those of every worker of every engine."""
        core: Any = self.client.engine_core
        by_engine = self.run(core.call_utility_all_async("collective_rpc", "cairn_statistics"))
        return [worker for workers in by_engine for worker in workers]


@contextmanager
def engines(model: str, **arguments: Any) -> Iterator[Engines]:
    """As `engine`, with a `data_parallel_size` among the `arguments`."""

    async def start() -> AsyncLLM:
        return AsyncLLM.from_engine_args(AsyncEngineArgs(model, **(_SMALL | arguments)))

    with asyncio.Runner() as loop:
        client = loop.run(start())
        try:
            yield Engines(client, loop)
        finally:
            client.shutdown()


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


def tokens_by_rank(llm: LLM, module: str, prompt_length: int) -> list[int]:
    """How many tokens of one prompt each rank's `module` is called with, in an eager engine."""

    def watch(worker: Any) -> None:
        model = worker.get_model()
        model.seen = []
        model.get_submodule(module).register_forward_pre_hook(
            lambda _, args: model.seen.append(args[0].shape[-2])
        )

    llm.collective_rpc(watch)
    generate(llm, [[255] * prompt_length], SamplingParams(max_tokens=1))
    return llm.collective_rpc(lambda worker: sum(worker.get_model().seen))
