"""Translating the scheduler's messages, and the answers to them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    AsyncModelRunnerOutput,
    KVConnectorOutput,
    LogprobsLists,
    LogprobsTensors,
    ModelRunnerOutput,
)

from vllm_cairn._lazy import lazy
from vllm_cairn.ledger import (
    Attachments,
    MediaOrders,
    NewRequest,
    RequestUpdate,
    Schedule,
    TransferOrders,
)
from vllm_cairn.outputs import Fault, StepOutput

_NO_SAMPLING = SamplingParams()


def read_schedule(message: SchedulerOutput) -> Schedule:
    known = message.scheduled_cached_reqs
    arrivals = []
    for new in message.scheduled_new_reqs:
        assert new.prefill_token_ids is not None
        arrivals.append(
            NewRequest(
                id=new.req_id,
                params=new.sampling_params or _NO_SAMPLING,
                tokens=new.prefill_token_ids,
                prompt_length=new.prompt_len,
                computed=new.num_computed_tokens,
                blocks=new.block_ids,
                attached=_attachments(new),
            )
        )
    transfers = None
    if (metadata := message.kv_connector_metadata) is not None:
        loading = getattr(message, "loading", frozenset[str]())  # Cairn's scheduler adds it.
        finished, loads_first = message.finished_req_ids, message.has_sync_kv_loads
        transfers = TransferOrders(metadata, finished, loads_first, loading)
    return Schedule(
        counts=message.num_scheduled_tokens,
        arrivals=arrivals,
        progress=list(
            map(RequestUpdate, known.req_ids, known.num_computed_tokens, known.new_block_ids)
        ),
        # Sorted, so that every rank frees its rows in the same order.
        departures=sorted({*message.finished_req_ids, *(message.preempted_req_ids or ())}),
        drafts={name: len(each) for name, each in message.scheduled_spec_decode_tokens.items()},
        next_drafts=message.num_spec_tokens_to_schedule,
        media=MediaOrders(
            message.scheduled_encoder_inputs,
            message.free_encoder_mm_hashes,
            message.encoder_input_updates,
        ),
        transfers=transfers,
    )


def _attachments(new: NewRequestData) -> Attachments:
    embeddings, keeps_token = new.prompt_embeds, new.prompt_is_token_ids
    # vLLM 0.36 leaves out the rows of a prefix-cache hit. No step reads those.
    if embeddings is not None and (cut := getattr(new, "prompt_embeds_offset", 0)):
        embeddings = torch.cat([embeddings.new_zeros(cut, *embeddings.shape[1:]), embeddings])
        keeps_token = None if keeps_token is None else [False] * cut + keeps_token
    return Attachments(
        pooling=new.pooling_params,
        adapter=new.lora_request,
        media=list(new.mm_features or ()),
        embeddings=embeddings,
        keeps_token=keeps_token,
        cache_salt=getattr(new, "cache_salt", new.req_id),  # Cairn's scheduler adds it.
    )


def read_grammars(message: GrammarOutput | None) -> dict[str, np.ndarray]:
    """Each constrained request's masks: one for its next token, and one for each draft's place."""
    if message is None:
        return {}
    names = message.structured_output_request_ids
    return dict(zip(names, np.split(message.grammar_bitmask, len(names)), strict=True))


def without_tokens(transfers: KVConnectorOutput | None) -> ModelRunnerOutput:
    if transfers is None:
        return EMPTY_MODEL_RUNNER_OUTPUT
    return ModelRunnerOutput(req_ids=[], kv_connector_output=transfers)


@dataclass
class Output(ModelRunnerOutput):
    failures: dict[str, str] = field(default_factory=dict)
    """For Cairn's scheduler: the reasons for which requests must end."""
    outdates_caches: bool = False
    """Whether this is the first step with other weights than those that filled the caches."""


class PendingOutput(AsyncModelRunnerOutput):
    """A step's answer, for which vLLM waits when it needs it."""

    def __init__(
        self,
        wait: Callable[[], StepOutput],
        failures: dict[str, str],
        transfers: KVConnectorOutput | None,
        outdates_caches: bool,
    ) -> None:
        self._outdates_caches = outdates_caches
        self._wait = wait
        self._failures = failures
        self._transfers = transfers

    def get_output(self) -> ModelRunnerOutput:
        step, tensor = self._wait(), torch.from_numpy
        failures = {name: fault.value for name, fault in step.faults.items()} | self._failures
        output = Output(
            failures=failures,
            outdates_caches=self._outdates_caches,
            num_nans_in_logits={n: 1 for n, why in step.faults.items() if why is Fault.NOT_FINITE},
            kv_connector_output=self._transfers,
            req_ids=list(step.tokens),
            sampled_token_ids=list(step.tokens.values()),
            logprobs=_lists(step) if step.logprobs else None,
            prompt_logprobs_dict={
                request: LogprobsTensors(tensor(tokens), tensor(values), tensor(ranks))
                for request, (tokens, values, ranks) in step.prompt_logprobs.items()
            },
            prompt_token_id_logprobs_dict={
                request: tensor(values) for request, values in step.prompt_token_logprobs.items()
            },
        )
        if step.verified is not None:
            counts = [step.verified.get(request, 0) for request in step.tokens]
            output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req = counts
        if step.pooled is not None:
            pooled = step.pooled
            output.pooler_output = [tensor(pooled[r]) if r in pooled else None for r in step.tokens]
        return output

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self._transfers


class DeferredOutput(AsyncModelRunnerOutput):
    """The answer of a step that is sampled from only once something depends on it."""

    def __init__(self, finish: Callable[[], PendingOutput]) -> None:
        self.finish = lazy(finish)

    def get_output(self) -> ModelRunnerOutput:
        return self.finish().get_output()

    def get_kv_connector_output(self) -> None:
        """No step with transfers is deferred."""


def _lists(step: StepOutput) -> LogprobsLists:
    tokens, values, ranks = step.logprobs or ()
    starts = accumulate(map(len, step.tokens.values()), initial=0)
    return LogprobsLists(tokens, values, ranks, list(starts))
