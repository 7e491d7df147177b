"""DeepSeek V4, and wide heads with sinks, against transformers on the emulator."""

from collections import Counter

import pytest
from vllm import SamplingParams

from vllm_cairn_ascend_emulator import counters
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.drafts import tiny_draft
from vllm_cairn_testkit.engines import engine, generate, portable_operations, statistics
from vllm_cairn_testkit.gpt_oss import tiny_gpt_oss
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.transcripts import SHORT_PROMPTS

pytestmark = pytest.mark.slow

GREEDY = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=3, temperature=0)
LONG = random_prompt(141, 256, seed=0)
V4 = {"head_dim": 64, "qk_rope_head_dim": 16, "num_hidden_layers": 3, "num_hash_layers": 1}
V4 |= {"compress_ratios": [0, 4, 128]}
WATCHED = "calls", "compilations"
SINGLE_CALLS = {"embed", "gumbel_sample"}
OF_V4 = {
    *("project_streams", "weigh_streams", "read_streams", "write_streams", "route"),
    *("turn_heads", "keep_entries", "pool_states", "sparse_attention", "join_parts"),
}


def served(path, graph_size, **arguments):
    """Outputs in chunks and after a prefix hit, the statistics, and the kernels that they ran."""
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [graph_size]}
    limits = {"max_model_len": 256, "max_num_batched_tokens": 70, "max_num_seqs": 3}
    with engine(path, tokenizer_mode="hf", compilation_config=graphs, **limits, **arguments) as llm:
        before = {name: Counter(counts) for name, counts in counters().items() if name in WATCHED}
        outputs = generate(llm, [LONG], GREEDY)
        outputs += generate(llm, [LONG[:135], *SHORT_PROMPTS[1:3]], GREEDY)
        new = {name: Counter(counters()[name]) - counts for name, counts in before.items()}
        counted = statistics(llm)
    assert outputs[1].num_cached_tokens >= 96
    assert not new["compilations"]
    assert not counted["kernels_dropped"]
    assert counted["graph_replays"] > 8
    return outputs, counted, {name.removeprefix("triton.") for name in new["calls"]}


def test_v4_with_mtp_gives_its_oracles_tokens(tmp_path):
    path, reference = tiny_architecture(tmp_path / "target", "deepseek_v4", **V4)
    draft = tiny_draft(tmp_path / "draft", "mtp", path, reference, drafts=2)
    outputs, counted, ran = served(draft.target, 9, speculative_config=dict(draft.spec))
    assert reference.worst_error(outputs) < TOLERANCE
    for output in outputs:
        prompt, tokens = output.prompt_token_ids, list(output.outputs[0].token_ids)
        assert reference.logits(prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist() == tokens
    assert 0 < counted["drafts_accepted"] < counted["drafts_verified"]
    assert ran >= OF_V4
    # The indexer's operator takes only 16 bits.
    assert set(portable_operations(counted)) - SINGLE_CALLS == {"select_entries"}


def test_v4_in_16_bits_has_nothing_portable_and_no_break_in_its_graph(tmp_path):
    wide = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 16}
    wide |= {"n_routed_experts": 4, "num_experts_per_tok": 4}
    path, reference = tiny_architecture(tmp_path, "deepseek_v4", **V4 | wide)
    outputs, counted, ran = served(path, 3, dtype="float16")
    assert reference.errors(outputs).median() < 0.03  # A close selection can tip.
    assert ran >= OF_V4 | {"npu_lightning_indexer", "npu_clipped_swiglu"}
    assert set(portable_operations(counted)) <= SINGLE_CALLS
    assert counted["graph_callbacks"] == 0


@pytest.mark.parametrize(
    ("width", "dtype", "tolerance", "attention"),
    [
        (160, "float32", TOLERANCE, "wide_attention"),
        (256, "float16", 0.05, "npu_fused_infer_attention_score"),
    ],
)
def test_wide_heads_with_sinks(tmp_path, width, dtype, tolerance, attention):
    path, reference = tiny_gpt_oss(tmp_path, head_dim=width, num_experts_per_tok=4)
    outputs, counted, ran = served(path, 3, dtype=dtype)
    assert reference.worst_error(outputs) < tolerance
    assert ran >= {attention, "add_sinks"}
    assert not {"paged_attention", "add_sinks"} & set(portable_operations(counted))
    assert counted["graph_callbacks"] == 0
