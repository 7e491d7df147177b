"""Several emulated cards, each in a process of its own."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from vllm_cairn_ascend_emulator import _collectives
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, engines, generate, portable_operations, statistics
from vllm_cairn_testkit.mechanisms import tiny_mechanism
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.scenarios import random_prompt

SERVING = {
    "dtype": "float16",
    "max_model_len": 400,
    "compilation_config": {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4]},
}
PARAMS = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=3, seed=0)
PROMPTS = [random_prompt(length, 256, length) for length in (1, 9, 300)]
TP2 = {"tensor_parallel_size": 2}
SP = {"enable_flashcomm1": True}


@pytest.fixture(autouse=True)
def forked(monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")  # Quicker, and CANN is not here.


@pytest.fixture(scope="module")
def fusable(tmp_path_factory):
    """Its matrices are deep enough for the fused products, and its one KV head can be shared."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 1}
    return tiny_checkpoint(tmp_path_factory.mktemp("fusable"), "qwen3", head_dim=128, **sizes)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("layout", "operations"),
    [
        ({"pipeline_parallel_size": 2}, set()),
        slow(TP2 | {"pipeline_parallel_size": 2}, {"all_reduce"}),
        slow(TP2 | {"additional_config": {"enable_matmul_allreduce": True}}, {"linear_sum"}),
        slow(TP2 | {"additional_config": {"enable_flashcomm1": True}}, {"linear_scatter"}),
        slow(TP2 | {"additional_config": {"enable_flashcomm2_parallel_size": 1}}, {"all_to_all"}),
        slow(TP2 | {"decode_context_parallel_size": 2}, {"merge_attention", "attention_by_runs"}),
        slow({"prefill_context_parallel_size": 2}, {"all_gather"}),
    ],
    ids=["PP2", "PP2+TP2", "fused sums", "SP", "FlashComm2", "DCP2", "PCP2"],
)
def test_a_layout_in_full_graphs(fusable, monkeypatch, layout, operations):
    monkeypatch.setenv("HCCL_BUFFSIZE", "1024")  # As the tutorials have it, for MC2's sake.

    def buffer_sizes(worker):
        return {each.buffer for each in _collectives.communicators.values()}

    with engine(fusable, **SERVING, **layout, max_num_batched_tokens=280) as llm:
        outputs = generate(llm, PROMPTS, PARAMS)
        counted = statistics(llm)
        assert set().union(*llm.collective_rpc(buffer_sizes)) == {200 << 20}
    assert Reference(fusable).worst_error(outputs) < 0.03
    assert counted["graph_replays"] > 5
    # A sharded cache's long rows are attended to from the host.
    assert counted["graph_callbacks"] == 0 or "merge_attention" in operations
    served = set(counted["kernels"]) - set(portable_operations(counted))
    assert operations | {"paged_attention"} <= served


@pytest.mark.slow
def test_two_engines_reach_their_experts_by_mc2_and_then_by_all_to_all(tmp_path, monkeypatch):
    monkeypatch.setenv("CAIRN_EMULATOR_CARD", "a3")
    monkeypatch.setenv("HCCL_BUFFSIZE", "4")
    # Every expert is chosen, or rounding could tip a choice.
    sizes = {"num_experts": 4, "num_experts_per_tok": 4, "head_dim": 64, "hidden_size": 1024}
    path, reference = tiny_architecture(tmp_path, "qwen3_moe", **sizes)
    with engines(path, **SERVING, data_parallel_size=2, enable_expert_parallel=True) as both:
        outputs = both.generate(PROMPTS[:1], [PARAMS]) + both.generate(PROMPTS, [PARAMS] * 3)
        counters = both.statistics()
    assert reference.worst_error(outputs) < 0.06
    for counted in counters:
        assert counted["kernels"]["exchange_on_device"]["ascend"] > 0
        assert counted["all_to_all_exchanges"] > 0
        assert (counted["graph_replays"] > 10, counted["graph_callbacks"]) == (True, 0)


@pytest.mark.slow
def test_mc2_takes_tokens_that_choose_several_experts_without_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("CAIRN_EMULATOR_CARD", "a3")
    sizes = {"hidden_size": 1024, "num_layers": 1, "num_hidden_layers": 2, "moe_topk": 6}
    path, reference = tiny_mechanism(tmp_path, "longcat_flash", **sizes)
    with engine(path, **SERVING, **TP2, enable_expert_parallel=True, additional_config=SP) as llm:
        outputs = generate(llm, PROMPTS[:2], PARAMS)
        assert statistics(llm)["kernels"]["exchange_on_device"]["ascend"] > 0
    print("typical error:", error := reference.errors(outputs).median())
    assert error < 0.03


BUDGET = 320
DEEPSEEK = {
    **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"hidden_size": 1024, "head_dim": 64, "num_hidden_layers": 1, "first_k_dense_replace": 0},
    # DeepSeek V3's own routing, under which HCCL's default buffer holds 155 tokens on an A3.
    **{"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4},
    "moe_intermediate_size": 16,
}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """Its path and oracle, and for each length a prompt with the oracle's log-probabilities."""
    path, _ = tiny_architecture(tmp_path_factory.mktemp("deepseek"), "deepseek_v3", **DEEPSEEK)
    tensors = load_file(file := f"{path}/model.safetensors")
    # The bias settles the choice, which rounding could tip. The ranks get 3, 1, 0 and 4 experts.
    bias = tensors["model.layers.0.mlp.gate.e_score_correction_bias"]
    bias[[0, 9, 63, 64, 224, 225, 240, 255]] += 5
    save_file(tensors, file, {"format": "pt"})
    reference = Reference(path)
    texts = [random_prompt(BUDGET, 256, seed) for seed in range(8)]
    rows = torch.stack([reference.logprobs(text) for text in texts])
    clearest = rows.topk(2).values.diff()[..., 0].argmin(0).tolist()  # No rounding tips these.
    return path, reference, [(texts[t][: n + 1], rows[t, n]) for n, t in enumerate(clearest)]


@pytest.mark.slow
@pytest.mark.parametrize("buffer", [None, "32"], ids=["unset", "small"])
@pytest.mark.parametrize("card", ["a2", "a3"])
def test_deepseek_v3_in_steps_of_every_size(deepseek, monkeypatch, request, card, buffer):
    if card == "a3" or buffer:  # Triton's interpreter takes ten minutes over these steps.
        request.getfixturevalue("without_triton")
    monkeypatch.setenv("CAIRN_EMULATOR_CARD", card)
    monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)
    if buffer:
        monkeypatch.setenv("HCCL_BUFFSIZE", buffer)
    path, reference, cases = deepseek
    layout = TP2 | {"data_parallel_size": 2, "enable_expert_parallel": True}
    sizes = {"dtype": "float16", "max_model_len": 400, "max_num_batched_tokens": BUDGET}
    whole = SamplingParams(max_tokens=1, logprobs=3, temperature=0, skip_reading_prefix_cache=True)
    with engines(path, **layout, **sizes, tokenizer_mode="hf") as both:
        at_start = both.statistics()
        # One at a time, so that each prompt is a step of its own size.
        firsts = [both.run(both.ask(len(text) % 2, text, whole)) for text, _ in cases]
        together = both.generate(PROMPTS * 2, [PARAMS] * 6)
        counters = both.statistics()

    for output, (_, expected) in zip(firsts, cases, strict=True):
        (answer,) = output.outputs
        assert list(answer.token_ids) == [expected.argmax()]
        assert all(abs(e.logprob - expected[t]) < 0.06 for t, e in answer.logprobs[0].items())
    assert reference.worst_error(together) < 0.06
    for counted, before in zip(counters, at_start, strict=True):
        served = set(counted["kernels"]) - set(portable_operations(counted))
        assert {"route", "grouped_linear", "latent_attention", "attention_by_runs"} <= served
        assert ("exchange_on_device" in served) == (card == "a3")
        grown = {n for n in counted if n.endswith("_exchanges") and counted[n] > before.get(n, 0)}
        assert "all_to_all_exchanges" in grown
        assert ("all_gather_exchanges" in grown) == (card == "a2" or buffer is not None)
        assert counted["graph_replays"] > 5
