"""vLLM's custom logits processors."""

import pytest
import torch
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from vllm_cairn_testkit.engines import engine, generate, preemptions, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import CRAMPED, random_prompt

DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}


class Counting(LogitsProcessor):
    """Forces the token `stride` above the last, within the ten from the prompt's first."""

    def __init__(self, vllm_config, req_states):
        self.history = req_states.all_token_ids.gpu
        self.strides = torch.zeros(req_states.max_num_reqs, dtype=torch.int64)

    @classmethod
    def validate_params(cls, sampling_params):
        if not isinstance((sampling_params.extra_args or {}).get("stride", 0), int):
            raise ValueError("stride must be a whole number")

    def add_request(self, req_idx, sampling_params):
        self.strides[req_idx] = stride = (sampling_params.extra_args or {}).get("stride", 0)
        return bool(stride)

    def apply(self, logits, ctx):
        slots = ctx.expanded_idx_mapping.long()
        strides, lowest = self.strides[slots], self.history[slots, 0]
        forced = lowest + (ctx.input_ids + strides - lowest) % 10
        return logits.scatter_add(1, forced[:, None], 1e3 * (strides[:, None] > 0))


@pytest.mark.parametrize("drafts", [None, pytest.param(DRAFTS, marks=pytest.mark.slow)])
def test_each_request_keeps_its_own_state_through_preemption(tiny_llama, drafts):
    strides = [1, 0, 3, 7, 0, 9, 1, 3]
    prompts = [[20 * n, *random_prompt(27, 256, n), 20 * n] for n in range(len(strides))]
    params = [
        SamplingParams(max_tokens=22, ignore_eos=True, logprobs=1, extra_args={"stride": stride})
        for stride in strides
    ]
    options = {"logits_processors": [Counting], "speculative_config": drafts, **CRAMPED}
    with engine(tiny_llama, enforce_eager=True, **options) as llm:
        outputs = generate(llm, prompts, params)
        assert preemptions(llm)
        assert not drafts or statistics(llm)["drafts_accepted"]
        with pytest.raises(VLLMValidationError, match="whole number"):
            generate(llm, prompts[:1], SamplingParams(extra_args={"stride": "one"}))
        huge = SamplingParams(extra_args={"stride": 2**63})
        failed, beside = (o.outputs[0] for o in generate(llm, prompts[:2], [huge, params[0]]))
        assert "A logits processor refused" in failed.stop_reason
        assert len(beside.token_ids) == 22
    for prompt, stride, output in zip(prompts, strides, outputs, strict=True):
        counted = [prompt[0] + stride * step % 10 for step in range(1, 23)]
        assert (list(output.outputs[0].token_ids) == counted) == bool(stride)
    assert Reference(tiny_llama).worst_error(outputs) < TOLERANCE


class Banning(LogitsProcessor):
    def __init__(self, vllm_config, req_states):
        self.banned = {}

    def add_request(self, req_idx, sampling_params):
        self.banned[req_idx] = sampling_params.extra_args["ban"]
        return True

    def apply(self, logits, ctx):
        for row, slot in zip(logits, ctx.expanded_idx_mapping.tolist(), strict=True):
            row[self.banned[slot]] = -torch.inf
        return logits


def test_a_processor_that_raises_fails_only_its_request(tiny_llama):
    def banning(*tokens):
        asked = [SamplingParams(max_tokens=4, temperature=0, extra_args={"ban": t}) for t in tokens]
        return [each.outputs[0] for each in generate(llm, [range(20)] * len(tokens), asked)]

    with engine(tiny_llama, enforce_eager=True, logits_processors=[Banning]) as llm:
        best = banning(0)[0].token_ids[0]
        (alone,), (failed, beside) = banning(best), banning(999, best)
    assert (failed.finish_reason, "IndexError" in failed.stop_reason) == ("error", True)
    assert beside.token_ids == alone.token_ids
    assert best not in beside.token_ids
