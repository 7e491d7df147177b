"""Recurrent models on the emulator, through the Triton kernels."""

import json
from collections import Counter

import pytest
from vllm import SamplingParams

from vllm_cairn_ascend_emulator import counters
from vllm_cairn_testkit.architectures import check_states, tiny_architecture
from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.scripted import script

pytestmark = pytest.mark.slow

HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
KDA = {"num_heads": 2, "head_dim": 16, "use_full_rank_gate": True, "gate_lower_bound": -5}
K3 = {
    "num_hidden_layers": 3,
    "linear_attn_config": {
        **{"kda_layers": [1, 3], "full_attn_layers": [2], "short_conv_kernel_size": 4, **KDA}
    },
}
OPERATIONS = {"causal_conv1d", "gated_norm", "move_states"}
KERNELS = OPERATIONS - {"causal_conv1d"} | {"convolve_heads", "convolve_tails"}
KERNELS |= {"recur_tokens", "prepare_chunks", "scan_chunks"}
# By architecture: its sizes, its other operations, and its other kernels.
MODELS = {
    "qwen3_5_text": (HYBRID | {"mamba_ssm_dtype": "float32"}, {"delta_rule"}, set()),
    "kimi_k3": (K3, {"delta_rule", "grouped_situ", "mix_and_norm"}, {"situ", "mix_residuals"}),
    "mamba2": ({"num_heads": 4, "head_dim": 32}, {"selective_scan"}, set()),
}
LIMITS = {"max_model_len": 400, "max_num_batched_tokens": 100, "max_num_seqs": 4}
SERVING = LIMITS | {"enable_prefix_caching": True, "tokenizer_mode": "hf"}
LONG = random_prompt(140, 256, seed=0)
# The last one's drafts cross the edge of a block.
PROMPTS = [[LONG, [7], LONG[3:20]], [[*LONG[:135], 9], LONG[:124]]]
GREEDY = SamplingParams(max_tokens=9, ignore_eos=True, logprobs=3, temperature=0)


def answer_of(reference, prompt):
    text = list(prompt)
    for _ in range(GREEDY.max_tokens):
        text.append(int(reference.logits(text)[-1].argmax()))
    return text


def serve(path, mode, **arguments):
    """The outputs, the statistics, and the kernels that requests launched."""
    graphs = {"cudagraph_mode": mode, "cudagraph_capture_sizes": [4, 40]}
    with engine(path, **SERVING, compilation_config=graphs, **arguments) as llm:
        compiled, before = dict(counters()["compilations"]), Counter(counters()["calls"])
        outputs = [each for batch in PROMPTS for each in generate(llm, batch, GREEDY)]
        counted = statistics(llm)
    assert counters()["compilations"] == compiled
    assert outputs[3].num_cached_tokens == 128
    assert counted["graph_replays"] > 3
    assert counted["kernels_dropped"] == 0
    calls = Counter(counters()["calls"]) - before
    return outputs, counted, {name[7:] for name in calls if name.startswith("triton.")}


@pytest.mark.parametrize("name", MODELS)
def test_the_oracles_tokens_with_chunks_hits_graphs_and_drafts(
    tmp_path, monkeypatch, scripted, name
):
    monkeypatch.setenv("CAIRN_VERDICTS", str(verdicts := tmp_path / "verdicts"))
    sizes, operations, kernels = MODELS[name]
    path, reference = tiny_architecture(tmp_path, name, **sizes)
    texts = [answer_of(reference, prompt) for batch in PROMPTS for prompt in batch]
    spec = script([], 3) | {"speculator_options": {"texts": texts}}
    outputs, counted, launched = serve(path, "FULL", speculative_config=spec)
    assert [[*each.prompt_token_ids, *each.outputs[0].token_ids] for each in outputs] == texts
    assert reference.worst_error(outputs) < TOLERANCE
    assert 0 < counted["drafts_accepted"] < counted["drafts_verified"]
    assert all(list(counted["kernels"][each]) == ["triton"] for each in OPERATIONS | operations)
    assert not {"gates", "recur_tokens", "recur_rows"} & set(counted["kernels"])
    assert KERNELS | kernels <= launched
    (file,) = verdicts.glob("*.json")
    tried = {case.split()[0] for case in json.loads(file.read_text())["cases"]}
    assert OPERATIONS | operations <= tried


def test_qwen3_5_in_bf16_at_its_published_widths(tmp_path):
    widths = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    widths |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    path, reference = tiny_architecture(
        tmp_path, "qwen3_5_text", **MODELS["qwen3_5_text"][0], **widths
    )
    outputs, counted, launched = serve(path, "FULL_DECODE_ONLY", dtype="bfloat16")
    print(error := reference.worst_error(outputs))
    assert error < 0.25
    assert launched >= KERNELS
    assert counted["graph_callbacks"] == 0


def test_a_state_never_leaks(tmp_path):
    model = tiny_architecture(tmp_path, "mamba2", **MODELS["mamba2"][0])
    graphs = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4, 48]}
    counted = check_states(*model, compilation_config=graphs)
    assert list(counted["kernels"]["move_states"]) == ["triton"]
    assert counted["graph_callbacks"] == 0


def test_ranks_that_share_heads_tokens_and_prompts_out(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    path, reference = tiny_architecture(tmp_path, "qwen3_5_text", **MODELS["qwen3_5_text"][0])
    layout = arguments_for("TP2+SP+PCP2", "FULL_DECODE_ONLY")
    with engine(path, **(SERVING | layout), kv_cache_memory_bytes=32 << 20) as llm:
        outputs = generate(llm, PROMPTS[0], GREEDY)
        counted = llm.collective_rpc("cairn_statistics")[0]
    assert reference.worst_error(outputs) < TOLERANCE
    assert counted["split_tokens"] > 0
    assert all(list(counted["kernels"][each]) == ["triton"] for each in OPERATIONS | {"delta_rule"})
