"""Checkpoints from the real msmodelslim and llmcompressor, unchanged, on the device in use."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

if EMULATED := os.environ.get("CAIRN_DEVICE") == "ascend-emulator":
    import vllm_cairn_ascend_emulator

    vllm_cairn_ascend_emulator.install()  # Before anything imports vLLM.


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
def test_every_layer_follows_the_format(tmp_path, kind, dtype):
    import torch
    from safetensors.torch import load_file

    from vllm_cairn.checks import random_model
    from vllm_cairn_testkit.checkpoints import SIZES, byte_tokenizer
    from vllm_cairn_testkit.engines import engine, generate
    from vllm_cairn_testkit.int8_oracle import NOISE, layer_errors, typical_error
    from vllm_cairn_testkit.reference import Reference

    source, path = tmp_path / "float", str(tmp_path / "int8")
    model = random_model("llama", **SIZES, attention_bias=True, tie_word_embeddings=True)
    model.to(getattr(torch, dtype)).save_pretrained(source)
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(source)
    script = Path(__file__).with_name("quantize.py")
    subprocess.run([sys.executable, script, kind, source, path], check=True, cwd=tmp_path)

    tensors = load_file(next(Path(path).glob("*.safetensors")))
    encodings = {tensor.dtype for name, tensor in tensors.items() if name.endswith("deq_scale")}
    assert (encodings == {torch.int64}) == ((kind, dtype) == ("modelslim-static", "float16"))
    with engine(path, dtype=dtype if EMULATED else "float32", enforce_eager=True) as llm:
        assert typical_error(partial(generate, llm), Reference(str(source))) < NOISE
        errors = layer_errors(llm, path)
    print("worst layer:", max(errors.values()))
    assert len(errors) == (6 if kind == "modelslim-static" else 8)
    assert max(errors.values()) < (1e-2 if EMULATED else 1e-5), errors
