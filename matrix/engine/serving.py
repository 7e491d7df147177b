"""Starting a run's engine as a server would, and asking it the questions."""

import asyncio
import operator
import traceback
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock
from uuid import uuid4

import numpy as np
from vllm import AsyncEngineArgs, RequestOutput
from vllm.config import VllmConfig
from vllm.model_executor.models import registry
from vllm.v1.engine.async_llm import AsyncLLM

from matrix.answers import Transcript
from matrix.engine import endings
from matrix.engine.arguments import arguments_of
from matrix.engine.checkpoints import in_format
from matrix.engine.questions import Question, answer_of, facts_of, rounds
from matrix.engine.scheduling import watched_schedulers
from matrix.outcomes import Outcome, Status
from matrix.runs import Run
from vllm_cairn_testkit.reference import TOLERANCE


def serve(
    run: Run, model: Path, draft: Path | None, log: Path, early: bool
) -> Transcript | Outcome:
    """With `early`, only build the configuration. `log` is where this process's output goes."""
    arguments = arguments_of(run, model, draft)
    arguments["model"] = in_format(run, arguments["model"], log.with_suffix(""))
    print("Engine arguments:", arguments, flush=True)
    # To keep CUDA out of this process, vLLM would start another for each new model class.
    with mock.patch.object(registry, "_run_in_subprocess", operator.call):
        try:
            config = AsyncEngineArgs(**arguments).create_engine_config()
        except Exception as error:
            traceback.print_exc()
            return endings.of_configuration(error)
        if early:
            return Outcome(Status.CONFIGURED)
        return asyncio.run(_session(config, run, model, log))


async def _session(config: VllmConfig, run: Run, model: Path, log: Path) -> Transcript | Outcome:
    client = None
    try:
        with watched_schedulers(cramped="preemption" in run) as scheduled:
            client = AsyncLLM.from_vllm_config(config, disable_log_stats=True)
        outputs, facts = await _interview(client, run, rounds(run, model))
        facts.update(scheduled())
        facts.update(facts_of(outputs))
        print("Facts:", dict(facts), flush=True)
        answers = {name: answer_of(output) for name, output in outputs.items()}
        shares = await _of_each_worker(client, "matrix_shares")
        matrices = [(name, np.array(rows)) for own in shares for name, rows in own.items()]
        return Transcript(answers, dict(facts), TOLERANCE, matrices)
    except Exception as error:
        traceback.print_exc()
        return endings.of_engine(error, log.read_text(errors="replace"), client is not None)
    finally:
        if client:
            client.shutdown()


async def _interview(
    client: AsyncLLM, run: Run, questions: list[list[Question]]
) -> tuple[dict[str, RequestOutput], Counter[str]]:
    outputs: dict[str, RequestOutput] = {}
    facts: Counter[str] = Counter()

    async def ask(question: Question) -> None:
        async for output in client.generate(
            question.prompt,
            question.params,
            uuid4().hex,
            lora_request=question.adapter,
            data_parallel_rank=question.engine if "dp" in run else None,
        ):
            outputs[question.name] = output

    for number, together in enumerate(questions):
        if "sleep" in run and number == 1:
            facts["weights_freed"] = await _nap(client)
        # Differences, because warming up counts too.
        before = await _from_workers(client, "matrix_counters")
        await asyncio.gather(*map(ask, together))
        counted = await _from_workers(client, "matrix_counters") - before
        if number == 0:
            facts["prompt_replays"] = counted["graph_replays"]
        else:
            facts.update(counted)
    facts.update(await _from_workers(client, "matrix_state"))
    return outputs, facts


async def _nap(client: AsyncLLM) -> int:
    """Sleep at both levels. Returns the weights that the workers let go of."""
    awake = await _from_workers(client, "matrix_weights")
    await client.sleep(2)
    asleep = await _from_workers(client, "matrix_weights")
    await client.wake_up()
    await client.sleep(1)
    await client.wake_up()
    return (awake - asleep)["weights"]


async def _from_workers(client: AsyncLLM, method: str) -> Counter[str]:
    return sum(map(Counter, await _of_each_worker(client, method)), Counter[str]())


async def _of_each_worker(client: AsyncLLM, method: str) -> list[Any]:
    core: Any = client.engine_core
    engines = await core.call_utility_all_async("collective_rpc", method)
    return [worker for workers in engines for worker in workers]
