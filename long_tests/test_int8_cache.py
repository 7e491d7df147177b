"""The int8 cache of real models, and of checkpoints from the real msmodelslim."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoConfig
from vllm import SamplingParams

from vllm_cairn.checks import random_model
from vllm_cairn_testkit import int8_cache as int8
from vllm_cairn_testkit.checkpoints import SIZES, byte_tokenizer
from vllm_cairn_testkit.engines import engine, generate, portable_operations, statistics
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.transcripts import CHUNKED, transcript

WINDOW, WINDOWS = 1024, 10


def measure(model, flag):
    """The perplexity of Python's language reference, and the tokens that the cache holds."""
    limits = {"max_model_len": WINDOW + 1, "max_num_batched_tokens": 256, "enforce_eager": True}
    with engine(model, dtype="bfloat16", kv_cache_dtype=flag, **limits) as llm:
        tokens = llm.get_tokenizer().encode("\n".join(topics.values()))[: WINDOW * WINDOWS]
        windows = torch.tensor(tokens).view(WINDOWS, WINDOW).tolist()
        outputs = generate(llm, windows, SamplingParams(max_tokens=1, prompt_logprobs=0))
        cache, kernels = llm.llm_engine.vllm_config.cache_config, statistics(llm)["kernels"]
    assert ("paged_attention" in kernels) == (flag == "auto")
    logprobs = [
        found[token].logprob
        for output in outputs
        for token, found in zip(output.prompt_token_ids, output.prompt_logprobs, strict=True)
        if found
    ]
    assert len(logprobs) == WINDOWS * (WINDOW - 1)
    return float(torch.tensor(logprobs).mean().neg().exp()), cache.num_gpu_blocks * cache.block_size


@pytest.mark.parametrize("size", ["135M", "360M"])
def test_it_costs_at_most_a_percent_and_holds_nearly_twice_the_tokens(size):
    model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    (exact, few), (rounded, many) = (measure(model, flag) for flag in ("auto", "int8"))
    print(f"{size}: perplexity {exact:.3f} and {rounded:.3f}, tokens {few} and {many}")
    assert rounded < 1.01 * exact
    assert many > 1.8 * few


@pytest.mark.parametrize("symmetric", [True, False])
def test_c8_from_msmodelslim_loads_unchanged(tmp_path, symmetric):
    source, path = str(tmp_path / "float"), str(tmp_path / "c8")
    model = random_model("qwen3", **(SIZES | {"head_dim": 32}))
    model.to(torch.bfloat16).save_pretrained(source)
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(source)
    numbers = {"scope": "per_channel", "dtype": "int8", "symmetric": symmetric, "method": "minmax"}
    spec = {"process": [{"type": "dynamic_cache", "qconfig": numbers, "include": ["*"]}]}
    spec |= {"runner": "model_wise", "save": [{"type": "ascendv1_saver", "part_file_size": 4}]}
    job = {"apiversion": "modelslim_v1", "spec": spec}, "default", source, path
    command = [sys.executable, Path(__file__).with_name("run_recipes.py")]
    status = subprocess.check_output(command, cwd=tmp_path, input=json.dumps(job), text=True)
    assert status.split() == ["0"], Path(f"{path}.log").read_text()
    assert json.loads(Path(path, int8.DESCRIPTION).read_text())["kv_cache_type"] == "C8"

    with engine(path, **CHUNKED, enforce_eager=True) as llm:
        outputs, counters = transcript(partial(generate, llm)), statistics(llm)
    assert "int8_paged_attention" in counters["kernels"].keys() - portable_operations(counters)
    rounded = int8.RoundedReference(source, int8.as_stored(path))
    int8.assert_follows(outputs, rounded, Reference(source))


def planned(folder, card, *flags):
    command = [Path(sys.executable).with_name("cairn"), "plan", folder, "--card", card, "--json"]
    limits = "--max-model-len", "1024", "--kv-cache-memory-bytes", str(1 << 30), "--enforce-eager"
    return json.loads(subprocess.check_output([*command, *limits, *flags]))


@pytest.mark.parametrize(
    ("card", "model_type", "flags", "token_bytes"),
    [
        ("cpu", "qwen3", ["--kv-cache-dtype", "int8"], 8 * 2 * (128 + 4)),
        ("a2", "qwen3", ["--kv-cache-dtype", "int8"], 8 * 2 * (128 + 4)),
        ("a3", "qwen3", [], 8 * 2 * 128),  # By its description.
        ("a3", "deepseek_v32", ["--kv-cache-dtype", "int8"], 512 + 2 * 64 + 4 * 4 + 128 + 2),
    ],
)
def test_a_plan_counts_its_bytes(tmp_path, card, model_type, flags, token_bytes):
    """Two layers, with the published sizes of attention."""
    dense = {"architectures": ["Qwen3ForCausalLM"], "num_key_value_heads": 8}
    sparse = {"architectures": ["DeepseekV32ForCausalLM"], "first_k_dense_replace": 2}
    config = AutoConfig.for_model(model_type, num_hidden_layers=2, dtype="bfloat16")
    config.update(dense if model_type == "qwen3" else sparse)
    config.save_pretrained(tmp_path)
    if not flags:
        (tmp_path / int8.DESCRIPTION).write_text(json.dumps({"kv_cache_type": "C8"}))
    plan = planned(tmp_path, card, *flags)
    assert plan["starts"]
    assert not [name for name in plan["portable"] if "int8" in name]
    assert plan["cache"]["tokens"] == pytest.approx((1 << 30) / 2 / token_bytes, rel=2e-3)
