"""Seeded traffic through vLLM's real scheduler: nothing changes an answer, and nothing leaks."""

import random

import pytest
from vllm import SamplingParams

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.engines import engine, generate, preemptions, statistics
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.scripted import script

LIMITS = {"max_model_len": 160, "max_num_seqs": 5, "block_size": 32, "tokenizer_mode": "hf"}
# Few enough that requests preempt each other.
BLOCKS = {"deepseek_v3": 9, "qwen3_5_text": 27, "deepseek_v4": 40}
SAMPLING = {"temperature": 0}, {}, {"top_p": 0.8}, {"top_k": 9, "repetition_penalty": 1.3}


def questions():
    """Prompts that share beginnings of every length."""
    luck, stems = random.Random(0), [random_prompt(100, 256, seed) for seed in range(3)]
    for number in range(14):
        prompt = luck.choice(stems)[: luck.randrange(100)] + random_prompt(1 + number, 256, number)
        given = {"max_tokens": luck.randint(1, 40), "seed": number, **luck.choice(SAMPLING)}
        yield prompt, SamplingParams(ignore_eos=True, **given)


def traffic(llm, seed, asked):
    """Yields each finished request's question and output."""
    luck, core, live = random.Random(seed), llm.llm_engine, {}
    scheduler, arrivals = core.engine_core.engine_core.scheduler, list(range(30))
    while arrivals or live:
        while arrivals and luck.random() < 0.3:
            name = f"{seed} {arrivals.pop()}"
            prompt, params = asked[live.setdefault(name, luck.randrange(len(asked)))]
            core.add_request(name, {"prompt_token_ids": prompt}, params.clone())
        if live and luck.random() < 0.04:
            core.abort_request([name := luck.choice(sorted(live))])
            del live[name]
        scheduler.max_num_scheduled_tokens = luck.randint(32, 64)
        for output in core.step() if live else ():
            if output.finished:
                yield live.pop(output.request_id), output


def assert_all_is_returned(llm):
    core = llm.llm_engine.engine_core.engine_core
    while core.scheduler.has_requests() or core.batch_queue:
        core.step_fn()
    pool = core.scheduler.kv_cache_manager.block_pool
    assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
    ledgers = llm.collective_rpc(
        lambda w: (len(w._state.ledger), sorted(w._state.ledger._free_rows))
    )
    assert ledgers == [(0, list(range(LIMITS["max_num_seqs"])))]


@pytest.mark.parametrize(
    ("name", "drafts", "overlapped"),
    [
        ("deepseek_v3", 0, True),
        ("qwen3_5_text", 3, True),
        *(
            pytest.param(name, drafts, overlapped, marks=pytest.mark.slow)
            for name in BLOCKS
            for drafts, overlapped in ((0, False), (4, False), (5, True))
        ),
    ],
)
def test_random_traffic(tmp_path, scripted, name, drafts, overlapped):
    (path, _), asked = tiny_architecture(tmp_path, name), list(questions())
    with engine(path, enforce_eager=True, enable_prefix_caching=False, **LIMITS) as llm:
        alone = [generate(llm, [prompt], params)[0] for prompt, params in asked]
    blocks = BLOCKS[name] + 3 * drafts * (name == "qwen3_5_text")  # Its drafts take states.
    arguments = {
        **LIMITS,
        **{"max_num_batched_tokens": 64, "num_gpu_blocks_override": blocks},
        **{"enable_prefix_caching": True, "async_scheduling": overlapped},
        "speculative_config": script(alone, drafts) if drafts else None,
    }
    with engine(path, **arguments) as llm:
        finished = hits = 0
        for seed in range(4):
            for question, output in traffic(llm, seed, asked):
                assert output.outputs[0].token_ids == alone[question].outputs[0].token_ids, seed
                finished, hits = finished + 1, hits + bool(output.num_cached_tokens)
            assert_all_is_returned(llm)
        counters = statistics(llm)
        print(f"{finished} of 120 finished, {hits} prefix hits, {preemptions(llm)} preemptions")
        assert 60 < finished < 120
        assert hits
        assert preemptions(llm)
    if drafts:
        assert 0 < counters["drafts_accepted"] < counters["drafts_verified"]
