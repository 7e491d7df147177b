"""Default flags reach the kernels, and a flag that keeps a call from one is named in a warning."""

import logging
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch
from vllm import SamplingParams

from vllm_cairn_ascend.device import AscendDevice
from vllm_cairn_ascend_emulator import counters
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.drafts import tiny_draft
from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.transcripts import LONG_PROMPT, SHORT_PROMPTS

GREEDY = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=3, temperature=0)
QWEN3_5 = {
    **{"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256},
    "mamba_ssm_dtype": "float32",
}
LATENT = {
    **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"num_hidden_layers": 1, "head_dim": 64},
}
SPARSE = LATENT | {"index_n_heads": 64, "index_head_dim": 128}
FUSABLE = LATENT | {"hidden_size": 6144, "q_lora_rank": 1536}


@pytest.fixture
def objections(monkeypatch):
    """The warnings of this process, by operation."""
    said = {}

    def warn(message, *arguments):
        operation, found, reason = (message % arguments).partition(" runs as slower portable")
        if found:
            assert operation not in said
            said[operation] = reason

    monkeypatch.setattr(logging.getLogger("vllm.cairn"), "warning", warn)
    return said


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    path, reference = tiny_architecture(tmp_path_factory.mktemp("q"), "qwen3_5_text", **QWEN3_5)
    return tiny_draft(tmp_path_factory.mktemp("mtp"), "mtp", path, reference), reference


@pytest.mark.parametrize("card", [pytest.param("a2", marks=pytest.mark.slow), "a3"])
def test_qwen3_5_with_prefix_caching_and_mtp(
    qwen3_5, objections, monkeypatch, without_triton, card
):
    monkeypatch.setenv("CAIRN_EMULATOR_CARD", card)
    draft, reference = qwen3_5
    sizes = {"dtype": "bfloat16", "max_model_len": 512, "max_num_seqs": 4}
    with engine(draft.target, **sizes, speculative_config=dict(draft.spec)) as llm:
        before = Counter(counters()["calls"])
        outputs = generate(llm, [LONG_PROMPT, *SHORT_PROMPTS[2:]], GREEDY)
        # The second one's drafts cross the edge of a block.
        outputs += generate(llm, [LONG_PROMPT[:299], LONG_PROMPT[:253]], GREEDY)
        counted = statistics(llm)

    agreements = []
    for output in outputs:
        prompt, tokens = output.prompt_token_ids, list(output.outputs[0].token_ids)
        best = reference.logprobs(prompt + tokens)[len(prompt) - 1 : -1].topk(2)
        clear = best.values[:, 0] - best.values[:, 1] > 0.1  # bf16 can tip a closer choice.
        agreements += (best.indices[:, 0] == torch.tensor(tokens))[clear].tolist()
    assert all(agreements)
    assert len(agreements) > 35
    assert reference.worst_error(outputs) < 0.25
    assert outputs[4].num_cached_tokens == 256
    assert 0 < counted["drafts_accepted"] < counted["drafts_verified"]
    assert list(counted["kernels"]["paged_attention"]) == ["ascend"]
    assert "npu_chunk_gated_delta_rule" in Counter(counters()["calls"]) - before
    assert list(counted["kernels"]["recur_rows"]) == ["ascend"]
    assert list(objections) == ["recur_tokens"]
    assert "--mamba-ssm-cache-dtype bfloat16" in objections["recur_tokens"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "sizes", "flags", "operations", "remedy"),
    [
        ("qwen3_moe", {"head_dim": 64}, {}, "", ""),
        ("qwen3_moe", {"head_dim": 64}, {"block_size": 16}, "paged_attention", "--block-size 128"),
        (
            *("qwen3_moe", {"head_dim": 64}, {"dtype": "float32", "quantization": "w8a8"}),
            "paged_attention int8_embed int8_linear int8_grouped_linear",
            "--dtype bfloat16 or float16",
        ),
        slow(
            *("qwen3_moe", {"head_dim": 64, "num_experts": 1, "num_experts_per_tok": 1}, {}),
            *("grouped_linear", "--data-parallel-size"),
        ),
        slow("qwen3_5_text", QWEN3_5, {"mamba_ssm_cache_dtype": "bfloat16"}, "", ""),
        slow(
            *("qwen3_5_text", QWEN3_5, {"dtype": "float16"}),
            *("recur_tokens recur_rows", "--dtype bfloat16"),
        ),
        slow("deepseek_v32", SPARSE, {}, "", ""),
        slow(
            *("deepseek_v32", SPARSE, {"dtype": "float32"}),
            *("select_entries sparse_attention", "--dtype bfloat16 or float16"),
        ),
        slow(
            *("deepseek_v32", SPARSE, {"block_size": 8}),
            *("select_entries sparse_attention", "--block-size 128"),
        ),
        slow("deepseek_v3", FUSABLE, {"dtype": "float16"}, "fuse_projections", "--dtype bfloat16"),
        slow(
            *("deepseek_v3", FUSABLE, {"block_size": 16}),
            *("fuse_projections latent_attention", "--block-size 128"),
        ),
    ],
)
def test_a_flag_that_costs_a_kernel(
    tmp_path, objections, without_triton, family, sizes, flags, operations, remedy
):
    path, _ = tiny_architecture(tmp_path, family, **sizes)
    fixed = {"dtype": "bfloat16", "enforce_eager": True, "tokenizer_mode": "hf"}
    fixed["additional_config"] = {"enable_mlapo": sizes is FUSABLE}
    with engine(path, **(fixed | flags), max_num_batched_tokens=256) as llm:
        generate(llm, SHORT_PROMPTS[-1:], SamplingParams(max_tokens=2, ignore_eos=True))
    assert set(objections) == set(operations.split())
    assert all(remedy in reason for reason in objections.values()), objections


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("PYTORCH_NPU_ALLOC_CONF", None, "expandable_segments:True"),
        ("PYTORCH_NPU_ALLOC_CONF", "page_size:1g", "page_size:1g,expandable_segments:True"),
        ("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:False", "expandable_segments:False"),
        ("PYTORCH_NPU_ALLOC_CONF", "max_split_size_mb:250", "max_split_size_mb:250"),
        ("PYTORCH_ALLOC_CONF", "page_size:1g", "page_size:1g,expandable_segments:True"),
    ],
)
def test_segments_expand_unless_the_user_chose_otherwise(monkeypatch, name, given, expected):
    monkeypatch.setattr(os, "environ", {name: given} if given else {})
    AscendDevice.prepare_process()
    assert {k: v for k, v in os.environ.items() if "ALLOC" in k} == {name: expected}


@pytest.mark.slow
def test_the_device_loads_while_vllms_groups_are_being_imported():
    program = (
        "import vllm_cairn.collectives; from vllm.platforms import current_platform;"
        "print(current_platform.device_type)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("npu\n")


def test_the_host_can_wait_before_it_updates_a_graph(wide_heads):
    options = {"wait_before_graph_update": True}
    with engine(wide_heads, dtype="float16", max_num_seqs=1, additional_config=options) as llm:
        before = Counter(counters()["waits"]), statistics(llm).get("graph_replays", 0)
        outputs = generate(llm, [[1, 2, 3]], GREEDY)
        waits = Counter(counters()["waits"]) - before[0]
        assert waits["Stream.synchronize"] == statistics(llm)["graph_replays"] - before[1] > 5
    assert Reference(wide_heads).worst_error(outputs) < 0.03
