"""The int8 cache's kernels, against their definitions and in engines."""

import pytest
import torch
import torch_npu
from vllm import SamplingParams

from vllm_cairn_ascend_emulator import counters
from vllm_cairn_testkit import int8_cache as int8
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.transcripts import difference

GRAPHS = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4, 8, 32]}
PROMPTS = [random_prompt(length, 256, length) for length in (140, 200)]
PARAMS = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=3, seed=0)
LATENT = {
    **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"num_hidden_layers": 2, "first_k_dense_replace": 2, "head_dim": 64},
}
INDEXER = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 40}


def served(path, reference, **arguments):
    """The median error, and the kernels' calls. Each step waits once, and no trial fails."""
    limits = {"max_model_len": 512, "max_num_batched_tokens": 90, "max_num_seqs": 4}
    long = random_prompt(150, 256, seed=0)
    with engine(path, dtype="float16", compilation_config=GRAPHS, **limits, **arguments) as llm:
        outputs = generate(llm, [long], PARAMS)
        before = dict(counters()["waits"])
        outputs += generate(llm, [long[:131], [7], long[3:99], long[5:11]], PARAMS)
        waited = {why for why, count in counters()["waits"].items() if count != before.get(why)}
        counted = statistics(llm)
    assert outputs[1].num_cached_tokens == 128
    assert waited == {"Event.synchronize"}
    assert counted["graph_replays"]
    assert counted["kernels_dropped"] == 0
    kernels = {name: calls for name, calls in counted["kernels"].items() if "int8" in name}
    assert all(list(calls) == ["ascend"] for calls in kernels.values()), kernels
    print("median error:", error := float(reference.errors(outputs).median()))
    return error, set(kernels)


def test_the_flag_with_windows(tmp_path):
    windows = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
    path = tiny_checkpoint(tmp_path, "ministral", head_dim=64, **windows)
    error, kernels = served(path, int8.RoundedReference(path, int8.by_token), kv_cache_dtype="int8")
    assert error < 0.03
    assert kernels == {"int8_cache_write", "int8_paged_attention"}


@pytest.mark.slow
def test_c8_with_drafts(wide_heads, tmp_path):
    path = int8.c8_checkpoint(wide_heads, tmp_path / "c8")
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    reference = int8.RoundedReference(wide_heads, int8.as_stored(path))
    error, kernels = served(path, reference, speculative_config=drafts | {"prompt_lookup_max": 2})
    assert error < 0.03
    assert kernels == {"int8_cache_write", "int8_paged_attention"}


@pytest.mark.slow
def test_fakquant(tmp_path):
    floats, _ = tiny_architecture(tmp_path / "floats", "deepseek_v3", **LATENT)
    path = int8.fak_checkpoint(floats, tmp_path / "fak", layers=[0])
    error, kernels = served(path, int8.RoundedReference(floats, int8.as_stored(path)))
    assert error < 0.03
    assert kernels == {"int8_store_entries", "int8_latent_attention"}


@pytest.mark.slow
def test_sparse_attention_and_its_indexer(tmp_path):
    path, _ = tiny_architecture(tmp_path, "deepseek_v32", **LATENT, **INDEXER)
    options = {"enable_sparse_li_c8": True, "enable_sparse_sfa_c8": True}
    reference = int8.RoundedReference(path, int8.by_tile, index_keys=True)
    error, kernels = served(path, reference, additional_config=options, tokenizer_mode="hf")
    assert error < 0.06  # The indexer also rounds its queries, and so chooses a few other tokens.
    assert kernels == {"int8_store_entries", "int8_select_entries", "int8_sparse_attention"}


@pytest.mark.slow
def test_ranks_that_share_a_head_and_its_tokens(tmp_path):
    floats = tiny_checkpoint(tmp_path / "floats", "qwen3", head_dim=64, num_key_value_heads=1)
    path = int8.c8_checkpoint(floats, tmp_path / "c8")
    with engine(path, dtype="float16", **arguments_for("TP2+DCP2")) as llm:
        outputs, counted = generate(llm, PROMPTS, PARAMS), statistics(llm)
    assert list(counted["kernels"]["int8_paged_attention"]) == ["ascend"]
    assert int8.RoundedReference(floats, int8.as_stored(path)).errors(outputs).median() < 0.03


@pytest.mark.slow
def test_stored_scales_wake_up_with_the_weights(wide_heads, tmp_path):
    path = int8.c8_checkpoint(wide_heads, tmp_path / "c8")
    with engine(path, dtype="float16", compilation_config=GRAPHS, enable_sleep_mode=True) as llm:
        expected = generate(llm, PROMPTS, PARAMS)
        for level in 1, 2:
            llm.sleep(level)
            llm.wake_up()
            assert difference(generate(llm, PROMPTS, PARAMS), expected) == 0


@pytest.mark.slow
def test_a_transfer_takes_the_scales_along(wide_heads, tmp_path):
    extra = {"kv_connector_extra_config": {"shared_storage_path": str(tmp_path)}}
    arguments = {"dtype": "float16", "kv_cache_dtype": "int8", "enforce_eager": True}
    for role in "kv_producer", "kv_consumer":
        transfer = extra | {"kv_connector": "ExampleConnector", "kv_role": role}
        with engine(wide_heads, **arguments, kv_transfer_config=transfer) as llm:
            outputs, counted = generate(llm, PROMPTS, PARAMS), statistics(llm)
    assert [each.num_cached_tokens for each in outputs] == [128, 128]
    assert counted["recomputed_tokens"] == 0
    assert int8.RoundedReference(wide_heads, int8.by_token).errors(outputs).median() < 0.03


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"input_layout": "TND"}, "TND takes no int8"),
        ({"queries": 2}, "one query for each sequence"),
        ({"key_antiquant_mode": 5}, "one mode"),
        ({"scale_dtype": torch.float32}, "scales must be"),
    ],
)
def test_fused_attention_has_huaweis_limits(change, rule):
    given = dict(change)
    query = torch.zeros(1, given.pop("queries", 1), 2, 64, dtype=torch.float16, device="npu")
    scale = torch.ones(1, 2, 64, dtype=given.pop("scale_dtype", torch.float16), device="npu")
    cache = torch.zeros(1, 128, 128, dtype=torch.int8, device="npu")
    usual = {"input_layout": "BSND", "num_heads": 2, "block_size": 128}
    with pytest.raises((RuntimeError, ValueError), match=rule):
        torch_npu.npu_fused_infer_attention_score(
            *(query, cache, cache),
            block_table=torch.zeros(1, 1, dtype=torch.int32, device="npu"),
            actual_seq_lengths_kv=[5],
            key_antiquant_scale=scale,
            value_antiquant_scale=scale,
            **(usual | given),
        )
