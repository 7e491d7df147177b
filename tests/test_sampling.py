"""Every sampling parameter, on a real engine, against what transformers' logits imply."""

import json
import re
from collections import Counter

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from vllm_cairn_testkit.checkpoints import END_OF_TEXT, VOCABULARY
from vllm_cairn_testkit.engines import engine, generate, preemptions
from vllm_cairn_testkit.reference import TOLERANCE, Reference, fit_of
from vllm_cairn_testkit.scenarios import CRAMPED, random_prompt

PROMPT = random_prompt(20, 256, seed=7)


@pytest.fixture(scope="module")
def reference(tiny_qwen3):
    return Reference(tiny_qwen3)


@pytest.fixture(scope="module", params=[True, False], ids=["async", "sync"])
def llm(tiny_qwen3, request):
    with engine(tiny_qwen3, async_scheduling=request.param, max_logprobs=-1, **CRAMPED) as running:
        yield running


def params(**given):
    return SamplingParams(**({"max_tokens": 40, "temperature": 0, "ignore_eos": True} | given))


def complete(llm, prompt=PROMPT, **given):
    return generate(llm, [prompt], params(**given))[0].outputs[0]


def tokens(llm, **given):
    return list(complete(llm, **given).token_ids)


def greedy(reference, change, count=40):
    """Greedy decoding by the reference, with change(logits, output so far) at each step."""
    output = []
    for _ in range(count):
        logits = reference.logits(PROMPT + output)[-1].clone()
        change(logits, output)
        output.append(int(logits.argmax()))
    return output


def assert_changes_greedy(llm, reference, change, **given):
    result = tokens(llm, **given)
    assert result == greedy(reference, change)
    assert result != tokens(llm)


def test_repetition_penalty(llm, reference):
    def change(logits, output):
        processor = RepetitionPenaltyLogitsProcessor(1.6)
        logits[:] = processor(torch.tensor([PROMPT + output]), logits[None])[0]

    assert_changes_greedy(llm, reference, change, repetition_penalty=1.6)


@pytest.mark.parametrize(("frequency", "presence"), [(0.3, 0), (0, 0.7), (-0.2, 0.5)])
def test_frequency_and_presence_penalties(llm, reference, frequency, presence):
    def change(logits, output):
        for token, count in Counter(output).items():
            logits[token] -= frequency * count + presence

    assert_changes_greedy(
        llm, reference, change, frequency_penalty=frequency, presence_penalty=presence
    )


def test_logit_bias(llm, reference):
    bias = {tokens(llm)[0]: -5.0, 33: 2.5}

    def change(logits, output):
        logits[list(bias)] += torch.tensor(list(bias.values()))

    assert_changes_greedy(llm, reference, change, logit_bias=bias)


def test_allowed_token_ids(llm, reference):
    def change(logits, output):
        logits[:50] = logits[60:] = -torch.inf

    assert_changes_greedy(llm, reference, change, allowed_token_ids=list(range(50, 60)))


def test_bad_words(llm):
    letters = llm.get_tokenizer().encode("abc")
    plain = complete(llm, allowed_token_ids=letters).text
    start = next(i for i in range(30) if plain[i] != plain[i + 1])
    word = plain[start : start + 3]
    censored = complete(llm, allowed_token_ids=letters, bad_words=[word]).text
    assert word not in censored
    # Only the word's last token is forbidden, and only after the others.
    assert censored.startswith(plain[: plain.index(word) + 2])
    assert "b" not in complete(llm, allowed_token_ids=letters, bad_words=[word, "b"]).text


def test_min_tokens(llm):
    eager_to_end = {"logit_bias": {END_OF_TEXT: 50.0, 9: 40.0}, "ignore_eos": False}
    assert tokens(llm, **eager_to_end) == [END_OF_TEXT]
    assert tokens(llm, min_tokens=3, **eager_to_end) == [9, 9, 9, END_OF_TEXT]
    assert 9 not in tokens(llm, min_tokens=3, stop_token_ids=[9], **eager_to_end)


@pytest.mark.parametrize(
    "given", [{"temperature": 0.4}, {"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.4}, {"seed": 2}]
)
def test_each_parameter_of_the_draw_changes_it(llm, given):
    plain = {"temperature": 1, "seed": 1}
    assert tokens(llm, **plain) == tokens(llm, **plain) != tokens(llm, **(plain | given))


def test_samples_follow_the_exact_distribution(llm, reference):
    logits = reference.logits(PROMPT[:3])[-1:] / 0.8
    for warper in MinPLogitsWarper(0.01), TopKLogitsWarper(40), TopPLogitsWarper(0.9):
        logits = warper(None, logits)
    given = {"temperature": 0.8, "min_p": 0.01, "top_k": 40, "top_p": 0.9, "max_tokens": 1}
    outputs = generate(llm, [PROMPT[:3]] * 3000, params(**given))
    samples = torch.tensor([output.outputs[0].token_ids[0] for output in outputs])
    assert len(samples.unique()) > 10
    assert fit_of(samples, logits[0].softmax(0)) > 1e-4
    assert fit_of(samples, (0.8 * logits[0]).softmax(0)) < 1e-6  # The test can tell.


def test_n_gives_different_completions(llm):
    (output,) = generate(llm, [PROMPT], params(n=3, temperature=1, seed=5))
    assert len({tuple(completion.token_ids) for completion in output.outputs}) == 3


def test_a_request_gives_the_same_tokens_alone_and_in_a_preempted_batch(llm):
    letters = StructuredOutputsParams(regex="[a-f]{60}")
    variety = [
        {},
        {"temperature": 1, "seed": 1, "logprobs": 2},
        {"temperature": 1.3, "seed": -2, "top_p": 0.8, "top_k": 50, "min_p": 0.01},
        {"temperature": 1, "seed": 3, "repetition_penalty": 1.5, "frequency_penalty": 0.5},
        {"temperature": 1, "seed": 4, "presence_penalty": 1, "allowed_token_ids": [3, 4, 5, 6]},
        {"temperature": 1, "seed": 5, "structured_outputs": letters, "bad_words": ["ab", "cde"]},
        {"logit_bias": {END_OF_TEXT: 30}, "min_tokens": 35, "ignore_eos": False},
        {"temperature": 0.5, "seed": 2**63 - 1, "logprob_token_ids": [1, 2]},
    ]
    prompts = [random_prompt(25 + number, 256, number) for number in range(len(variety))]
    before = preemptions(llm)
    together = generate(llm, prompts, [params(**given) for given in variety])
    assert preemptions(llm) > before
    for prompt, given, output in zip(prompts, variety, together, strict=True):
        assert tokens(llm, prompt=prompt, **given) == list(output.outputs[0].token_ids)


def test_structured_output(llm):
    def text(**constraint):
        structure = StructuredOutputsParams(**constraint)
        return complete(llm, structured_outputs=structure, ignore_eos=False, max_tokens=100).text

    assert re.fullmatch(r"\d{3}-[a-c]+!", text(regex=r"\d{3}-[a-c]{1,4}!"))
    assert text(choice=["north", "south"]) in ("north", "south")
    assert json.loads(text(json={"enum": [{"a": 1}, {"b": 2}]})) in ({"a": 1}, {"b": 2})


def test_a_finished_grammar_outranks_min_tokens(llm):
    structure = StructuredOutputsParams(choice=["no"])
    assert complete(llm, structured_outputs=structure, min_tokens=9, ignore_eos=False).text == "no"


def test_logprobs_of_different_kinds_in_one_batch(llm, reference):
    kinds = [{"logprobs": 0}, {}, {"logprobs": 3}, {"logprob_token_ids": [9, 8]}, {"logprobs": -1}]
    outputs = generate(llm, [PROMPT] * 5, [params(max_tokens=3, **kind) for kind in kinds])
    first = [output.outputs[0].logprobs and output.outputs[0].logprobs[0] for output in outputs]
    best = reference.logprobs(PROMPT)[-1].argsort(descending=True).tolist()

    assert list(first[0]) == best[:1]
    assert first[1] is None
    assert {token: entry.rank for token, entry in first[2].items()} == dict(
        zip(best[:3], (1, 2, 3), strict=True)
    )
    assert set(first[3]) == {best[0], 9, 8}
    assert len(first[4]) == VOCABULARY
    assert reference.worst_error(outputs[:1] + outputs[2:]) < TOLERANCE


@pytest.mark.parametrize("start", [None, 50])
def test_prompt_logprobs_across_chunks_and_preemptions(llm, reference, start):
    prompts = [random_prompt(length, 256, length) for length in (53, 54, 55, 56, 57, 58, 120)]
    given = params(prompt_logprobs=2, prompt_logprob_start=start, max_tokens=30)
    before = preemptions(llm)
    outputs = generate(llm, prompts, given)
    assert preemptions(llm) > before
    for prompt, output in zip(prompts, outputs, strict=True):
        expected, unscored = reference.logprobs(prompt), 1 + (start or 0)
        assert output.prompt_logprobs[:unscored] == [None] * unscored
        assert len(output.prompt_logprobs) == len(prompt)
        for position in range(unscored, len(prompt)):
            row, reported = expected[position - 1], output.prompt_logprobs[position]
            assert set(reported) == {prompt[position], *row.topk(2).indices.tolist()}
            assert all(abs(e.logprob - row[t]) < TOLERANCE for t, e in reported.items())
            assert abs(reported[prompt[position]].rank - (row >= row[prompt[position]]).sum()) <= 1


def test_prompt_logprobs_of_a_single_token(llm):
    assert generate(llm, [[5]], params(prompt_logprobs=1))[0].prompt_logprobs == [None]


def test_prompt_logprob_token_ids(llm, reference):
    prompt, start = random_prompt(110, 256, 3), 30
    ids = [[row, -1 if row % 2 else 200] for row in range(len(prompt) - 1 - start)]
    given = params(prompt_logprob_token_ids=ids, prompt_logprob_start=start, max_tokens=1)
    reported = torch.as_tensor(generate(llm, [prompt], given)[0].prompt_token_id_logprobs)
    wanted = torch.tensor(ids)
    expected = reference.logprobs(prompt)[start:-1].gather(1, wanted.abs())
    expected[wanted < 0] = -torch.inf
    torch.testing.assert_close(reported, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    "given",
    [{"thinking_token_budget": 5}, {"watermarking": True}, {"trace_decode_token_ids": [1, 2]}],
    ids=lambda given: next(iter(given)),
)
def test_parameters_that_nothing_implements_are_refused(llm, given):
    with pytest.raises(VLLMValidationError, match="(?i)" + next(iter(given))[:5]):
        complete(llm, **given)
    assert len(tokens(llm)) == 40


@pytest.mark.parametrize(
    "given",
    [
        {"prompt": [VOCABULARY + 5]},
        {"prompt": [3, -1]},
        {"logit_bias": {VOCABULARY: 1.0}},
        {"logit_bias": {-1: 1.0}},
        {"logit_bias": {1: float("nan")}, "temperature": 1, "top_p": 0.5},
        {"allowed_token_ids": [VOCABULARY]},
        {"logprob_token_ids": [VOCABULARY]},
        {"logprob_token_ids": [-1]},
        {"logprob_token_ids": [1, 2], "logprobs": 2},
        {"prompt_logprob_token_ids": [[VOCABULARY]] * 19},
        {"stop_token_ids": [-3, 10**6], "min_tokens": 2},
        {"allowed_token_ids": [64], "bad_words": ["a"], "temperature": 1, "logprobs": 2},
        {"top_k": 10**12, "temperature": 1},
        {"top_p": 1e-300, "temperature": 1e30},
        {"repetition_penalty": 1e-300},
        {"logprobs": VOCABULARY + 1},
        {"prompt_logprobs": -1},
        {"max_tokens": 10**6},
    ],
    ids=lambda given: ",".join(given),
)
def test_an_extreme_request_harms_neither_its_neighbour_nor_the_engine(llm, given):
    expected = tokens(llm, max_tokens=5)
    core = llm.llm_engine
    core.add_request("neighbour", {"prompt_token_ids": PROMPT}, params(max_tokens=5))
    prompt = given.get("prompt", PROMPT)
    try:
        extreme = params(**{name: value for name, value in given.items() if name != "prompt"})
        core.add_request("extreme", {"prompt_token_ids": prompt}, extreme)
    except (ValueError, VLLMValidationError):
        pass  # Refusing it is as good as serving it.
    last = {}
    while core.has_unfinished_requests():
        last |= {output.request_id: output for output in core.step()}
    assert list(last["neighbour"].outputs[0].token_ids) == expected


def test_an_aborted_request_frees_its_row_for_the_next(llm):
    expected = tokens(llm, temperature=1, seed=9)
    core = llm.llm_engine
    for turn in range(4):
        names = [f"{turn}-{number}" for number in range(8)]
        for name in names:
            core.add_request(
                name, {"prompt_token_ids": PROMPT[: turn + 2]}, params(prompt_logprobs=1)
            )
        for _ in range(turn + 1):
            core.step()
        core.abort_request(names)
    assert tokens(llm, temperature=1, seed=9) == expected
    assert llm.collective_rpc(lambda worker: len(worker._state.ledger))[0] <= 1
