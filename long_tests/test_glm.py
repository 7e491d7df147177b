"""GLM-5 and 5.2 beside the other features, on the device in use."""

import os
from functools import partial

import pytest

if EMULATED := os.environ.get("CAIRN_DEVICE") == "ascend-emulator":
    import vllm_cairn_ascend_emulator

    vllm_cairn_ascend_emulator.install()  # Before anything imports vLLM.

from vllm import SamplingParams

from vllm_cairn_testkit import int8_cache as int8
from vllm_cairn_testkit import quantized_checkpoints as formats
from vllm_cairn_testkit.adapters import tiny_adapter
from vllm_cairn_testkit.architectures import check_architecture
from vllm_cairn_testkit.drafts import check_draft_model, error_with_late_features, tiny_draft
from vllm_cairn_testkit.engines import engine, generate, refusal, statistics
from vllm_cairn_testkit.format_checks import errors_by_layer
from vllm_cairn_testkit.glm import tiny_glm
from vllm_cairn_testkit.int8_checkpoints import modelslim_copy
from vllm_cairn_testkit.int8_oracle import NOISE, layer_errors, typical_error
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.transcripts import CHUNKED, check_drafts, transcript

host = pytest.mark.host

PARAMS = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=3, seed=0)
PROMPTS = [random_prompt(length, 256, length) for length in (3, 40, 150)]
AS_PUBLISHED = {
    **{"kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256},
    **{"index_head_dim": 128, "index_topk": 40, "n_routed_experts": 4, "num_experts_per_tok": 4},
}


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return tiny_glm(tmp_path_factory.mktemp("glm"))


@pytest.fixture(scope="module")
def mtp(tmp_path_factory, glm):
    return tiny_draft(tmp_path_factory.mktemp("mtp"), "mtp", *glm)


def test_every_scenario(glm):
    assert check_architecture(*glm, **arguments_for("TP1"))["graph_replays"] > 50


@host
def test_a_selection_from_the_wrong_layer_fails(tmp_path):
    """The checkpoint has an indexer in every layer, and loads although two stay unused."""
    with pytest.raises(AssertionError, match="alone"):
        check_architecture(
            *tiny_glm(tmp_path, "FFF"), hf_overrides={"index_topk_freq": 4}, enforce_eager=True
        )


@host
def test_a_first_layer_without_an_indexer_is_refused(tmp_path):
    path, _ = tiny_glm(tmp_path, "FF")
    assert "first layer has no" in refusal(path, hf_overrides={"index_topk_pattern": "SF"})


def test_its_mtp_layer(mtp):
    check_draft_model(mtp, **arguments_for("TP1"))


@host
def test_a_fault_in_its_mtp_layer_shows(mtp):
    assert error_with_late_features(mtp, enforce_eager=True) > 10 * TOLERANCE


@pytest.mark.parametrize("layout", ["PP2+TP2+SP+EP", "TP2+DCP2", pytest.param("PCP2", marks=host)])
def test_drafts_on_several_ranks(mtp, layout):
    """The second stage starts with a layer that has no indexer."""
    runs = {"cp_kv_cache_interleave_size": 4} if "DCP" in layout else {}
    check_drafts(mtp.target, mtp.spec, **arguments_for(layout), **runs)


@host
def test_shards_under_preemption(glm):
    check_architecture(*glm, **arguments_for("TP2+DCP2"), block_size=16)


@host
def test_shards_of_a_split_prompt_are_refused(glm):
    assert "cannot share its cache out" in refusal(glm[0], **arguments_for("PCP2+DCP2"))


@pytest.mark.parametrize("keys", [(), ("enable_sparse_li_c8", "enable_sparse_sfa_c8")])
def test_the_published_widths_have_kernels(tmp_path, keys):
    path, reference = tiny_glm(tmp_path, "FS", **AS_PUBLISHED)
    if keys:
        reference = int8.RoundedReference(path, int8.by_tile, index_keys=True)
    options = {"dtype": "float16", "additional_config": dict.fromkeys(keys, True)}
    with engine(path, **(CHUNKED | arguments_for("TP1") | options)) as llm:
        errors, kernels = (
            reference.errors(generate(llm, PROMPTS, PARAMS)),
            statistics(llm)["kernels"],
        )
    print("typical error:", errors.median())
    assert errors.median() < (0.06 if keys else 0.03)  # An int8 indexer may round its queries too.
    for name in "select_entries", "sparse_attention":
        assert list(kernels["int8_" * bool(keys) + name]) == ["ascend" if EMULATED else "cpu"]


@host
def test_an_int8_cache_in_shards(glm):
    with engine(glm[0], **CHUNKED, **arguments_for("TP2+DCP2"), kv_cache_dtype="int8") as llm:
        outputs = transcript(partial(generate, llm))
    rounded = int8.RoundedReference(glm[1].module, int8.by_tile, index_keys=True)
    int8.assert_follows(outputs, rounded, glm[1])


@host
def test_modelslim_w8a8(glm, tmp_path):
    copy = modelslim_copy(glm[0], tmp_path)
    with engine(copy, enforce_eager=True, **CHUNKED) as llm:
        assert typical_error(partial(generate, llm), glm[1]) < NOISE
        errors = layer_errors(llm, copy)
    assert len(errors) > 30
    assert max(errors.values()) < 1e-5, errors


def test_modelslim_w4a8(glm, tmp_path):
    copy = formats.quantized_copy(glm[0], tmp_path / "w4a8", formats.modelslim_w4a8())
    errors = errors_by_layer(copy, dtype="bfloat16" if EMULATED else "float32")
    assert len(errors) == 28
    assert max(errors.values()) < (0.015 if EMULATED else 1e-5), errors


@pytest.mark.host
def test_an_adapter_for_the_indexer(tmp_path):
    path, base = tiny_glm(tmp_path / "model")
    adapter, oracle = tiny_adapter(
        tmp_path / "lora", path, 1, target_modules=["wk", "weights_proj"]
    )
    prompt = {"prompt_token_ids": random_prompt(40, 256, 0)}
    params = SamplingParams(max_tokens=5, ignore_eos=True, logprobs=3, seed=0)
    with engine(path, enforce_eager=True, enable_lora=True) as llm:
        outputs = llm.generate(prompt, params, lora_request=adapter, use_tqdm=False)
    assert oracle.worst_error(outputs) < TOLERANCE < base.worst_error(outputs) / 10
