"""One request within the limits neither takes gigabytes nor stalls the others."""

import json
from pathlib import Path

import httpx
import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

from vllm_cairn._adapter.request_size import objection_to_body
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.servers import server

VOCABULARY, LENGTH = 49152, 8000
LONG = {"max_model_len": 8192, "enforce_eager": True}
FULL_BIAS = dict.fromkeys(range(VOCABULARY), 0.5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 8192}
    return tiny_checkpoint(tmp_path_factory.mktemp("wide"), "llama", **sizes)


@pytest.fixture(scope="module")
def llm(model):
    with engine(model, **LONG) as running:
        yield running


def peak_megabytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


def test_the_scores_of_a_long_prompt_take_little_memory(llm, model):
    prompt, params = random_prompt(LENGTH, VOCABULARY, 0), SamplingParams(prompt_logprobs=20)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_megabytes()
    [output] = generate(llm, [prompt], params)
    assert peak_megabytes() - before < 400
    assert all(map(dict.__contains__, output.prompt_logprobs[1:], prompt[1:]))
    params = SamplingParams(max_tokens=2, prompt_logprobs=3, logprobs=3)
    assert Reference(model).worst_error(generate(llm, [prompt[:700]], params)) < TOLERANCE


@pytest.mark.parametrize(
    ("length", "asked"),
    [
        (5, {"n": 200, "logit_bias": FULL_BIAS}),
        (5, {"n": 400, "allowed_token_ids": list(range(257)) * 100}),
        (5, {"n": 400, "extra_args": {"note": "x" * 10**6}}),
        (LENGTH, {"n": 2000}),
        (LENGTH, {"n": 20, "prompt_logprobs": 20}),
    ],
    ids=["bias", "allowed", "extra", "prompt", "scores"],
)
def test_too_many_copies_are_refused_with_a_count_that_works(llm, length, asked):
    with pytest.raises(VLLMValidationError, match=r"Send several requests of at most \d+ choices"):
        generate(llm, [[5] * length], SamplingParams(max_tokens=1, **asked))


def test_a_full_bias_for_a_few_choices_is_applied(llm):
    params = SamplingParams(n=4, max_tokens=2, logit_bias=FULL_BIAS | {77: 100.0})
    assert [each.token_ids for each in generate(llm, [[5]], params)[0].outputs] == [[77, 77]] * 4


def steps_until_first_token(llm, first, first_params):
    """Of a short request that arrives after the first step of another, and then of that one."""
    core, steps = llm.llm_engine, {}
    core.add_request("first", {"prompt_token_ids": first}, first_params)
    core.step()
    core.add_request("short", {"prompt_token_ids": [5, 6, 7]}, SamplingParams(max_tokens=1))
    for step in range(1, 10_000):
        steps |= {each.request_id: step for each in core.step() if each.finished}
        if not core.has_unfinished_requests():
            return steps["short"], steps["first"]
    raise TimeoutError


def test_a_short_request_does_not_wait_for_a_long_prompt(llm):
    prompt = random_prompt(LENGTH, VOCABULARY, 1)
    short, long = steps_until_first_token(llm, prompt, SamplingParams(max_tokens=1))
    assert short <= long / 5


def test_choices_share_their_long_prompt_and_leave_room(llm, monkeypatch):
    target, sizes = llm.collective_rpc(lambda worker: worker._state.parts.target)[0], []
    run = type(target).run
    monkeypatch.setattr(type(target), "run", lambda p, b: (sizes.append(b.size), run(p, b))[1])
    prompt, params = random_prompt(LENGTH, VOCABULARY, 2), SamplingParams(n=4, max_tokens=1)
    short, long = steps_until_first_token(llm, prompt, params)
    assert short <= long / 5
    assert sum(sizes) < LENGTH + 200


@pytest.mark.parametrize("choices", [8, 60])
def test_a_short_request_does_not_wait_for_the_choices_of_another(llm, choices):
    """The engine has 8 slots."""
    many = SamplingParams(n=choices, max_tokens=40, ignore_eos=True)
    short, long = steps_until_first_token(llm, [9, 9], many)
    assert short <= 4
    assert long < 45 * -(-choices // 8)


def test_choices_that_yield_their_slots_give_the_same_text(llm):
    many = SamplingParams(n=12, max_tokens=20, ignore_eos=True, seed=3)
    [alone] = generate(llm, [[9, 9]], many)
    llm.enqueue({"prompt_token_ids": [9, 9]}, many)
    for _ in range(5):
        llm.llm_engine.step()
    llm.enqueue([{"prompt_token_ids": [7]}] * 3, SamplingParams(max_tokens=3))
    beside = llm.wait_for_completion(use_tqdm=False)[0]
    assert [each.token_ids for each in beside.outputs] == [each.token_ids for each in alone.outputs]


@pytest.mark.parametrize(
    ("body", "is_refused"),
    [
        ({"prompt": ["a"] * 1024, "n": 16384}, True),
        ({"prompt": [[1]] * 100, "logit_bias": FULL_BIAS}, True),
        ({"messages": [[{"role": "user"}]] * 1024, "n": 100}, True),
        ({"prompt": ["word " * 8000] * 1024}, False),
        ({"prompt": [1] * 100_000, "n": 2}, False),
        ({"prompt": ["a"], "n": "many"}, False),
        ([], False),
    ],
)
def test_the_prompts_of_one_call_count_together(body, is_refused):
    assert bool(objection_to_body(json.dumps(body).encode())) == is_refused


@pytest.mark.slow
def test_a_server_refuses_too_many_prompts_with_choices(tiny_llama):
    with server(tiny_llama, "--enforce-eager", "--kv-cache-memory-bytes=20000000") as running:
        running.wait_until_ready()
        large, small = (
            httpx.post(f"{running.url}/v1/completions", json={"prompt": ["a"] * 9, "n": n})
            for n in (16384, 2)
        )
    assert (large.status_code, len(small.json()["choices"])) == (400, 18)
    assert "Send several requests" in large.json()["error"]["message"]
