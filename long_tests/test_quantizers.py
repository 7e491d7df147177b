"""What msmodelslim, llmcompressor and auto-round write, unchanged, on the device in use."""

import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import pytest

if EMULATED := os.environ.get("CAIRN_DEVICE") == "ascend-emulator":
    import vllm_cairn_ascend_emulator

    vllm_cairn_ascend_emulator.install()  # Before anything imports vLLM.

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from vllm import SamplingParams

from vllm_cairn.checks import random_model
from vllm_cairn_testkit.checkpoints import SIZES, byte_tokenizer
from vllm_cairn_testkit.dequantizing import dequantized_copy
from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.format_checks import errors_by_layer
from vllm_cairn_testkit.int8_oracle import NOISE, layer_errors, typical_error
from vllm_cairn_testkit.reference import Reference

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "tie_word_embeddings": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


def floats(folder, dtype, model_type, **config):
    model = random_model(model_type, **SIZES | config)
    model.to(getattr(torch, dtype)).save_pretrained(folder / "float")
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder / "float")
    return str(folder / "float")


def quantized(kind, source, folder):
    script, path = Path(__file__).with_name("quantize.py"), str(folder / "quantized")
    subprocess.run([sys.executable, script, kind, source, path], check=True, cwd=folder)
    return path


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("modelslim-static", "bfloat16"),
        ("modelslim-static", "float16"),  # Its deq_scale is int64.
        ("modelslim-dynamic", "bfloat16"),
        ("llmcompressor-dynamic", "bfloat16"),
        ("llmcompressor-static", "float16"),
    ],
)
def test_every_int8_layer_follows_the_format(tmp_path, kind, dtype):
    source = floats(tmp_path, dtype, "llama", attention_bias=True, tie_word_embeddings=True)
    path = quantized(kind, source, tmp_path)
    tensors = load_file(next(Path(path).glob("*.safetensors")))
    encodings = {tensor.dtype for name, tensor in tensors.items() if name.endswith("deq_scale")}
    assert (encodings == {torch.int64}) == ((kind, dtype) == ("modelslim-static", "float16"))
    with engine(path, dtype=dtype if EMULATED else "float32", enforce_eager=True) as llm:
        assert typical_error(partial(generate, llm), Reference(source)) < NOISE
        errors = layer_errors(llm, path)
    print("worst layer:", max(errors.values()))
    assert len(errors) == (6 if kind == "modelslim-static" else 8)
    assert max(errors.values()) < (1e-2 if EMULATED else 1e-5), errors


@pytest.mark.parametrize(
    ("kind", "model_type"),
    [
        ("modelslim-w4a8", "qwen3"),
        ("llmcompressor-W4A8", "qwen3"),
        ("llmcompressor-W4A16_ASYM", "qwen3_moe"),
        ("llmcompressor-W8A16", "qwen3"),
        ("llmcompressor-gptq", "qwen3"),
        ("llmcompressor-FP8_BLOCK", "qwen3_moe"),
        ("llmcompressor-FP8", "qwen3"),
        ("llmcompressor-MXFP4A16", "qwen3"),
        ("autoround-auto_awq,4,asym,64", "qwen3_moe"),
        ("autoround-auto_gptq,8,sym,128", "qwen3"),
        ("autoround-auto_round,4,sym,32", "qwen3"),
        ("autoround-auto_round,4,asym,32", "qwen3"),
    ],
)
def test_every_layer_follows_the_format(tmp_path, kind, model_type):
    sizes = WIDE | (EXPERTS if "moe" in model_type else {})
    path = quantized(kind, source := floats(tmp_path, "bfloat16", model_type, **sizes), tmp_path)
    errors = errors_by_layer(path, dtype="bfloat16" if EMULATED else "float32")
    assert len(errors) >= 8
    assert max(errors.values()) < (0.025 if "FP8" in kind else 0.015 if EMULATED else 1e-5), errors

    # The formula itself is right if it gives the tool's input back, within the format's rounding.
    before, after = (Reference(each).module.state_dict() for each in (source, f"{path}-floats"))
    loss = max((after[name] - each).norm() / each.norm() for name, each in before.items())
    is_wide = any(mark in kind for mark in ("FP8", "W8", ",8,"))
    assert 0 < loss < (0.03 if is_wide else 0.2)  # GPTQ moves weights beyond their own rounding.


@pytest.mark.host
@pytest.mark.parametrize(
    "kind",
    [
        "autoround-auto_awq,4,asym,64",
        "autoround-auto_gptq,4,sym,64",
        "llmcompressor-W4A16g64",
        "llmcompressor-FP8_DYNAMIC",
    ],
)
def test_the_perplexity_of_real_weights(tmp_path, kind):
    patterns = ["*.json", "*.safetensors", "*.txt"]
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
    path = quantized(kind, source, tmp_path)
    with engine(path, dtype="bfloat16", max_model_len=1025, enforce_eager=True) as llm:
        tokens = llm.get_tokenizer().encode("\n".join(topics.values()))
        windows = torch.tensor(tokens[: 6 * 1024]).view(6, -1).tolist()
        outputs = generate(llm, windows, SamplingParams(max_tokens=1, prompt_logprobs=0))
        assert {"wna16_linear", "int8_linear"} & statistics(llm)["kernels"].keys()
    served = [next(iter(row.values())).logprob for o in outputs for row in o.prompt_logprobs[1:]]
    reference = Reference(dequantized_copy(path, tmp_path / "floats"))
    expected = torch.cat([reference.logprobs(each)[range(1023), each[1:]] for each in windows])
    ours, theirs = math.exp(-sum(served) / len(served)), float((-expected.mean()).exp())
    print(f"{kind}: perplexity {ours:.4f}, and in transformers {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.01)
