"""Engines against transformers with a rounded cache."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from vllm_cairn_testkit import int8_cache as int8
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, portable_operations, refusal, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.transcripts import CHUNKED, transcript

KEYS = "model.layers.1.self_attn.k_proj.kv_cache_"
INDEXER = "model.layers.1.self_attn.indexer"
INDEXED = {"indexer_quant_type": "INT8_DYNAMIC", f"{INDEXER}.quant_type": "QK_INT8_DYNAMIC"}


def answers(path, **arguments):
    """With chunks and prefix hits. Also the kernels that ran."""
    with engine(path, **(CHUNKED | arguments)) as llm:
        outputs, counters = transcript(partial(generate, llm)), statistics(llm)
    assert not [name for name in portable_operations(counters) if name.startswith("int8_")]
    return outputs, set(counters["kernels"])


def check(path, floats, rounding, index_keys=False, **arguments):
    outputs, kernels = answers(path, **arguments)
    rounded = int8.RoundedReference(floats, rounding, index_keys)
    int8.assert_follows(outputs, rounded, Reference(floats))
    return kernels


def rewrite(path, change):
    file = Path(path, "model.safetensors")
    change(tensors := {name: each.clone() for name, each in load_file(file).items()})
    save_file(tensors, file, {"format": "pt"})


def describe(path, entries):
    file = Path(path, int8.DESCRIPTION)
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


@pytest.fixture
def c8(tiny_qwen3, tmp_path):
    return int8.c8_checkpoint(tiny_qwen3, tmp_path / "c8")


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return tiny_architecture(tmp_path_factory.mktemp("sparse"), "deepseek_v32")[0]


def test_the_flag_needs_no_calibration(tiny_windowed):
    kernels = check(tiny_windowed, tiny_windowed, int8.by_token, kv_cache_dtype="int8")
    assert "paged_attention" not in kernels


def test_a_c8_checkpoint_brings_its_scales_and_a_wrong_one_shows(c8, tiny_qwen3):
    outputs, kernels = answers(c8)
    assert "paged_attention" not in kernels
    floats = Reference(tiny_qwen3)
    int8.assert_follows(outputs, int8.RoundedReference(tiny_qwen3, int8.as_stored(c8)), floats)
    rewrite(c8, lambda tensors: tensors[f"{KEYS}scale"][5].mul_(1.1))
    with pytest.raises(AssertionError):
        int8.assert_follows(outputs, int8.RoundedReference(tiny_qwen3, int8.as_stored(c8)), floats)


def test_fakquant_leaves_a_layer_without_scales_in_floats(tmp_path):
    floats, _ = tiny_architecture(tmp_path / "floats", "deepseek_v3")
    path = int8.fak_checkpoint(floats, tmp_path / "fak", layers=[0, 2])
    kernels = check(path, floats, int8.as_stored(path))
    assert {"latent_attention", "int8_latent_attention"} <= kernels


def test_the_flag_covers_sparse_attention_and_its_indexer(sparse):
    kernels = check(sparse, sparse, int8.by_tile, True, kv_cache_dtype="int8_per_token_head")
    assert not {"select_entries", "sparse_attention"} & kernels


@pytest.mark.slow
def test_each_of_vllm_ascends_options_covers_its_own_cache(sparse):
    latents = check(sparse, sparse, int8.by_tile, additional_config={"enable_sparse_sfa_c8": True})
    assert {"select_entries", "int8_sparse_attention"} <= latents
    keys = answers(sparse, additional_config={"enable_sparse_li_c8": True})
    assert {"int8_select_entries", "sparse_attention"} <= keys[1]
    reference = int8.RoundedReference(sparse, lambda x, *_: x, index_keys=True)
    assert reference.errors(keys[0]).quantile(0.9) < 1e-3


@pytest.mark.slow
def test_a_checkpoint_names_its_int8_indexers(sparse, tmp_path):
    path = int8.with_tensors(sparse, tmp_path / "indexed", {}, INDEXED)
    with engine(path, enforce_eager=True) as llm:
        kernels = statistics(llm)["kernels"]
    assert kernels["select_entries"]["cpu"] == 2 * kernels["int8_select_entries"]["cpu"]


@pytest.mark.slow
def test_an_indexers_two_rotations_must_undo_each_other(sparse, tmp_path):
    turn = torch.linalg.qr(torch.randn(32, 32))[0]
    tensors = {f"{INDEXER}.{side}_rot": turn.contiguous().clone() for side in "qk"}
    path = int8.with_tensors(sparse, tmp_path / "turned", tensors, INDEXED)
    outputs, _ = answers(path, additional_config={"enable_sparse_li_c8": False})
    assert Reference(sparse).worst_error(outputs) < TOLERANCE
    rewrite(path, lambda tensors: tensors[f"{INDEXER}.k_rot"].neg_())
    assert "rotates an indexer's queries unlike its keys" in refusal(path)


@pytest.mark.slow
def test_flags_outrank_a_checkpoint(c8, tiny_qwen3):
    check(c8, tiny_qwen3, int8.by_token, kv_cache_dtype="int8_per_token_head")
    with engine(c8, dtype="bfloat16", kv_cache_dtype="bfloat16", enforce_eager=True) as llm:
        assert "int8_cache_write" not in statistics(llm)["kernels"]


@pytest.mark.slow
def test_compressed_tensors_gives_int8_its_scales_and_fp8_floats(tiny_qwen3, tmp_path):
    path = int8.compressed_checkpoint(tiny_qwen3, tmp_path / "int8")
    check(path, tiny_qwen3, int8.as_stored(path))
    path = int8.compressed_checkpoint(tiny_qwen3, tmp_path / "fp8", type="float")
    assert Reference(tiny_qwen3).worst_error(answers(path)[0]) < TOLERANCE
    check(path, tiny_qwen3, int8.by_token, kv_cache_dtype="int8")
    path = int8.compressed_checkpoint(tiny_qwen3, tmp_path / "int4", num_bits=4)
    assert f"{path}/config.json declares a kv_cache_scheme of 4 bits" in refusal(path)


@pytest.mark.slow
def test_the_same_memory_holds_more_tokens(tmp_path):
    path, blocks = tiny_checkpoint(tmp_path, "llama", head_dim=64), {}
    for flag in "auto", "int8":
        with engine(path, dtype="bfloat16", kv_cache_dtype=flag, enforce_eager=True) as llm:
            blocks[flag] = llm.llm_engine.vllm_config.cache_config.num_gpu_blocks
    assert blocks["int8"] / blocks["auto"] == pytest.approx(256 / 136, rel=1e-3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop(f"{KEYS}scale"), "lack that layer's k_proj.kv_cache_scale"),
        (lambda t: t[f"{KEYS}scale"][3].zero_(), "is not a positive number"),
        pytest.param(
            lambda t: t.update({f"{KEYS}scale": torch.ones(24)}),
            "model.safetensors does not fit 2 KV heads of size 32",
            marks=pytest.mark.slow,
        ),
        pytest.param(lambda t: t[f"{KEYS}offset"].add_(0.5), "whole", marks=pytest.mark.slow),
    ],
)
def test_bad_scales_are_refused(c8, change, cause):
    rewrite(c8, change)
    message = refusal(c8)
    assert cause in message
    assert c8 in message
    assert "layers.1" in message


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"kv_cache_type": "C4"}, "the kv_cache_type 'C4'"),
        ({"model.layers.1.self_attn.quant_type": "Q_FP8_DYNAMIC_KV_FP8"}, "of model.layers.1"),
    ],
)
def test_an_unknown_type_is_refused(c8, entries, cause):
    describe(c8, entries)
    message = refusal(c8)
    assert cause in message
    assert int8.DESCRIPTION in message


def test_another_dtype_gets_the_one_that_works(tiny_qwen3):
    assert "Use --kv-cache-dtype int8" in refusal(tiny_qwen3, kv_cache_dtype="fp8")
