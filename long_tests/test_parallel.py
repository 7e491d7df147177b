"""Layouts of several ranks. Each must give the single rank's tokens and log-probabilities."""

import asyncio
import functools
from uuid import uuid4

import pytest
from vllm import SamplingParams

from vllm_cairn_testkit.architectures import check_architecture, tiny_architecture
from vllm_cairn_testkit.engines import engines
from vllm_cairn_testkit.images import picture, tiny_seeing
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.transcripts import check_transcript, plain_transcript

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VARIANTS = {"mxfp4": {"mxfp4": True, "moe_intermediate_size": 64}, "one_group": {"n_groups": 1}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def make(name):
        if name == "SmolLM2":
            return SMOLLM2, None
        name, _, variant = name.partition(" ")
        return tiny_architecture(tmp_path_factory.mktemp(name), name, **VARIANTS.get(variant, {}))

    return make


LAYOUTS = {
    "SmolLM2": "TP3 PP2 PCP2 PP2+PCP2 TP3+SP PCP2+DCP2",
    "deepseek_v3": "TP2+EP DP2+EP DP2+TP2+EP DP2+TP2+EP+SP TP2+DCP2 PCP2+DCP2 "
    "TP2+PCP2+DCP4+EP DP2+TP2+EP+A2A DP2+PP2+EP DP2+PCP2+EP+A2A DP2+TP2 TP2+PP2+SP+FC",
    "qwen3_5_text": "TP2 PP2 PCP2 TP2+SP+PCP2",
    "kimi_k3": "PP2+TP2+SP+EP TP2+SP+FC+EP+A2A PP2+PCP2+DCP2",
    "kimi_k3 mxfp4": "TP2+PP2 DP3+EP",
    "kimi_linear": "TP2+SP",
    "qwen3_moe": "TP4 TP4+DCP2+SP+EP",
    "deepseek_v2": "TP2",
    "mamba2": "TP2+SP PCP2",
    "mamba2 one_group": "TP2",
    "qwen3_next": "TP2+SP+EP",
    "qwen3_5_moe_text": "DP2+TP2+EP+SP",
}


@pytest.mark.parametrize(
    ("name", "layout"),
    [(name, each) for name, layouts in LAYOUTS.items() for each in layouts.split()],
)
def test_a_layout(model, name, layout):
    first, *_ = check_transcript(model(name)[0], **arguments_for(layout))
    assert first["graph_replays"] > 20
    assert bool(first.get("pipeline_bytes_sent")) == ("PP2" in layout)
    assert bool(first.get("split_tokens")) == ("PCP" in layout)
    assert ("merge_attention" in first["kernels"]) == ("DCP" in layout)
    assert bool(first.get("all_to_all_exchanges")) == ("A2A" in layout)
    assert ("tokens_here" in first) == ("SP" in layout)


@pytest.mark.parametrize("cuts", ["1,1,3", "2,2,1", "1,3,1", "0,3,2", "3,0,2", "4,1,0"])
def test_k3_cut_at_every_layer(model, monkeypatch, cuts):
    path, _ = model("kimi_k3")
    plain_transcript(path)  # The plain engine must not see the variable.
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", cuts)
    check_transcript(path, **arguments_for("PP3"))


@pytest.mark.parametrize(
    ("name", "layout"), [("qwen3_5_text", "PP2+PCP2"), ("deepseek_v3", "TP2+DCP2+SP+EP")]
)
def test_preemption_under_synchronous_scheduling(model, name, layout):
    blocks = {"block_size": 16} if "DCP" in layout else {}  # Two ranks' blocks make one.
    check_architecture(*model(name), **arguments_for(layout), **blocks, async_scheduling=False)


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_moe_text"])
def test_an_engine_that_is_busy_idle_and_busy_again_under_replay(model, name):
    path, reference = model(name)

    def ask(rank, seed, tokens):
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=3, seed=seed)
        return both.ask(rank, random_prompt(5 + seed, 256, seed), params)

    async def beside_a_long_request():
        long = asyncio.ensure_future(ask(0, 0, 200))
        first = await ask(1, 1, 5)
        for seed in 2, 3:  # The second engine has nothing to do meanwhile.
            await ask(0, seed, 5)
        again = await ask(1, 4, 5)
        assert not long.done()
        return [first, again, await long]

    with engines(path, **arguments_for("DP2+EP")) as both:
        outputs = [both.run(ask(1, 9, 12))]  # The only request.
        before = both.statistics()
        outputs += both.run(beside_a_long_request())
        after = both.statistics()
    assert reference.worst_error(outputs) < TOLERANCE
    assert before[0]["idle_steps"] >= 12
    assert after[1]["idle_steps"] - before[1]["idle_steps"] > 150
    assert [each["graph_misses"] for each in after] == [each["graph_misses"] for each in before]


def test_engines_of_a_dense_model_work_apart(tiny_qwen3):
    counters = check_transcript(tiny_qwen3, **arguments_for("DP2"))
    assert [each["graph_replays"] > 20 for each in counters] == [True, True]


def shards_tokens_by_itself(worker):
    return worker.parallel_config.use_sequence_parallel_moe


def test_images_and_experts_with_tp_dp_and_ep(tmp_path, monkeypatch):
    """vLLM copies its settings while it builds such a model, and again for a reload."""
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    model = tiny_seeing(tmp_path, "qwen3_5_moe")
    requests = [model.request("ab", picture(24, 16), "cde"), model.request("x" * 7)]
    params = SamplingParams(max_tokens=5, logprobs=3, ignore_eos=True, seed=0)
    layout = {"tensor_parallel_size": 2, "data_parallel_size": 2, "enable_expert_parallel": True}
    with engines(model.path, **layout, limit_mm_per_prompt={"image": 1, "video": 0}) as running:

        async def ask(rank):
            stream = running.client.generate(
                requests[rank], params, uuid4().hex, data_parallel_rank=rank
            )
            return model.error(requests[rank], [output async for output in stream][-1])

        async def errors():
            return await asyncio.gather(ask(0), ask(1))

        assert max(running.run(errors())) < TOLERANCE
        assert not any(running.run(running.client.collective_rpc(shards_tokens_by_itself)))
        running.run(running.client.collective_rpc("reload_weights"))
        assert max(running.run(errors())) < TOLERANCE
