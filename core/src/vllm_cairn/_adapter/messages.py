"""Translating the scheduler's messages, and the answers to them."""

from collections.abc import Callable

import numpy as np
import torch
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    LogprobsLists,
    LogprobsTensors,
    ModelRunnerOutput,
)

from vllm_cairn.ledger import Arrival, Progress, Schedule
from vllm_cairn.runner import StepOutput


def read_schedule(message: SchedulerOutput) -> Schedule:
    known = message.scheduled_cached_reqs
    arrivals = []
    for new in message.scheduled_new_reqs:
        assert new.sampling_params is not None
        assert new.prompt_token_ids is not None
        assert new.prefill_token_ids is not None
        arrivals.append(
            Arrival(
                id=new.req_id,
                params=new.sampling_params,
                tokens=new.prefill_token_ids,
                prompt_length=len(new.prompt_token_ids),
                computed=new.num_computed_tokens,
                blocks=new.block_ids,
            )
        )
    return Schedule(
        counts=message.num_scheduled_tokens,
        arrivals=arrivals,
        progress=list(map(Progress, known.req_ids, known.num_computed_tokens, known.new_block_ids)),
        # Sorted, so that every rank frees its rows in the same order.
        departures=sorted({*message.finished_req_ids, *(message.preempted_req_ids or ())}),
    )


def read_grammars(message: GrammarOutput | None) -> dict[str, np.ndarray]:
    if message is None:
        return {}
    return dict(zip(message.structured_output_request_ids, message.grammar_bitmask, strict=True))


class PendingOutput(AsyncModelRunnerOutput):
    """A step's answer, for which vLLM waits when it needs it."""

    def __init__(self, wait: Callable[[], StepOutput]) -> None:
        self._wait = wait

    def get_output(self) -> ModelRunnerOutput:
        step, tensor = self._wait(), torch.from_numpy
        return ModelRunnerOutput(
            req_ids=list(step.tokens),
            sampled_token_ids=list(step.tokens.values()),
            logprobs=_lists(*step.logprobs) if step.logprobs else None,
            prompt_logprobs_dict={
                request: LogprobsTensors(tensor(tokens), tensor(values), tensor(ranks))
                for request, (tokens, values, ranks) in step.prompt_logprobs.items()
            },
            prompt_token_id_logprobs_dict={
                request: tensor(values) for request, values in step.prompt_token_logprobs.items()
            },
        )

    def get_kv_connector_output(self) -> None:
        return None


def _lists(tokens: np.ndarray, values: np.ndarray, ranks: np.ndarray) -> LogprobsLists:
    return LogprobsLists(tokens, values, ranks)
