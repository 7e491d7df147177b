"""Budgets against a rule that is applied from outside, between requests that have none."""

import os
from collections import Counter
from unittest import mock

import pytest
from vllm import SamplingParams

from vllm_cairn_testkit.checkpoints import byte_tokenizer
from vllm_cairn_testkit.engines import engine, generate, preemptions, statistics
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.scripted import script
from vllm_cairn_thinking._budget import ThinkingBudget

START, END = "<t", "!!/>"
REASONING = {"reasoning_config": {"reasoning_start_str": START, "reasoning_end_str": END}}
CRAMPED = {"block_size": 128, "num_gpu_blocks_override": 5, "max_num_batched_tokens": 67}
LENGTH = 40
TOKENIZER = byte_tokenizer()
PADDING = "x" * 110  # So that the answers need a second block.
# A prompt, a budget, and the letters that the model may choose from.
CASES = [
    (f"{PADDING}{START}", 7, "abc"),
    (f"{START}{PADDING}", 3, "abc"),  # It has overspent already.
    (f"{PADDING}{START}", 0, "abc"),
    (f"{START}{PADDING}{END}", 2, "abc"),
    (f"{PADDING}{START}", 2**70, "abc"),
    (f"{PADDING}{START}", None, "abc"),
    (f"{PADDING}<", 3, "<t"),  # It starts to think again and again.
    ("t", 4, "<t!"),  # It may have begun the end by itself.
    (f"{PADDING}{START}!!", 9, "/>"),
]


def params(number, budget, letters, length=LENGTH):
    return SamplingParams(
        max_tokens=length,
        seed=number,
        temperature=2,
        top_p=0.99,
        allowed_token_ids=TOKENIZER.encode(letters),
        thinking_token_budget=budget,
    )


def ask(llm):
    prompts = [TOKENIZER.encode(prompt) for prompt, _, _ in CASES]
    return generate(llm, prompts, [params(n, *case[1:]) for n, case in enumerate(CASES)])


def texts(outputs):
    return [TOKENIZER.decode(output.outputs[0].token_ids) for output in outputs]


def forced_letter(text, budget):
    _, started, thought = text.rpartition(START)
    if started and END not in thought and budget is not None and len(thought) >= budget:
        return END[max(n for n in range(len(END)) if text.endswith(END[:n]))]
    return None


@pytest.fixture(scope="module")
def plain(tiny_llama):
    """The outputs of a plain engine, and the texts that the rule gives letter by letter."""
    so_far = [prompt for prompt, _, _ in CASES]
    with engine(tiny_llama, **REASONING, enforce_eager=True, async_scheduling=False) as llm:
        for _ in range(LENGTH):
            free = [params(n, None, case[2], 1) for n, case in enumerate(CASES)]
            drawn = texts(generate(llm, list(map(TOKENIZER.encode, so_far)), free))
            steps = zip(so_far, CASES, drawn, strict=True)
            so_far = [text + (forced_letter(text, case[1]) or new) for text, case, new in steps]
        return ask(llm), [text[-LENGTH:] for text in so_far]


def test_thinking_ends_where_the_rule_says(plain):
    outputs, expected = plain
    assert texts(outputs) == expected
    assert [text.find(END) for text in expected[:6]] == [7, 0, 0, -1, -1, -1]
    assert expected[6].count("!!") > 1


@pytest.mark.slow
def test_an_end_that_comes_one_token_late_shows(tiny_llama, plain):
    read = ThinkingBudget._read_arrival

    def generous(this, request):
        request.params.thinking_token_budget += 1
        read(this, request)

    with (
        mock.patch.object(ThinkingBudget, "_read_arrival", generous),
        engine(tiny_llama, **REASONING, enforce_eager=True) as llm,
    ):
        found = texts(ask(llm))
    assert found != plain[1]
    assert found[0].find(END) == 8


@pytest.mark.parametrize(
    ("layout", "drafts"),
    [
        ("TP1", 0),
        ("TP1", 3),
        pytest.param("PP2", 0, marks=[pytest.mark.slow, pytest.mark.host]),
        pytest.param("TP2+PP2", 3, marks=pytest.mark.slow),
    ],
)
def test_drafts_preemption_and_ranks_change_no_token(tiny_llama, plain, scripted, layout, drafts):
    arguments = arguments_for(layout) | CRAMPED | {"compilation_config": {}, "enforce_eager": True}
    spec = script(plain[0], drafts) if drafts else None
    with engine(
        tiny_llama, **REASONING, **arguments, async_scheduling=True, speculative_config=spec
    ) as llm:
        assert texts(ask(llm)) == plain[1]
        assert preemptions(llm)
        counters = llm.collective_rpc("cairn_statistics")[-1]
    assert not drafts or 0 < counters["drafts_accepted"] < counters["drafts_verified"]


if os.environ.get("CAIRN_DEVICE") == "ascend-emulator":

    def test_a_step_still_waits_once(tmp_path):
        from vllm_cairn_ascend_emulator import counters
        from vllm_cairn_testkit.checkpoints import tiny_checkpoint

        path = tiny_checkpoint(tmp_path, "llama", head_dim=64)
        with engine(path, **REASONING, **arguments_for("TP1"), dtype="float16") as llm:
            core, prompt = llm.llm_engine, {"prompt_token_ids": TOKENIZER.encode(START)}
            core.add_request("0", prompt, params(0, 5, "abc"))
            for _ in range(3):
                core.step()
            before = Counter(counters()["waits"])
            outputs = [core.step() for _ in range(10)]
            assert Counter(counters()["waits"]) - before == {"Event.synchronize": 10}
            assert statistics(llm)["graph_replays"]
        assert texts(outputs[-1])[0].find(END) == 5
