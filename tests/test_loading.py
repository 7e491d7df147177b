"""A checkpoint that does not fit its model stops the start, with the tensor's name and file."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from vllm_cairn import StartupError
from vllm_cairn_testkit import engines
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.engines import engine
from vllm_cairn_testkit.reference import TOLERANCE, Reference

TENSORS = {
    "deepseek_v3": [
        "model.layers.1.self_attn.kv_b_proj.weight",
        "model.layers.1.self_attn.q_a_proj.weight",
        "model.layers.2.mlp.experts.5.up_proj.weight",
        "model.layers.2.mlp.gate.e_score_correction_bias",
        "model.norm.weight",
    ],
    "qwen3_5_text": [
        "model.layers.1.linear_attn.conv1d.weight",
        "model.layers.1.linear_attn.A_log",
        "model.layers.1.mlp.up_proj.weight",
    ],
    "kimi_k3": [
        "language_model.model.layers.1.self_attn.k_proj.weight",
        "language_model.model.layers.2.block_sparse_moe.experts.3.w2.weight",
    ],
}

CHANGES = {
    "missing": lambda name, tensor: {},
    "shorter": lambda name, tensor: {name: tensor[:-1]},
    "longer": lambda name, tensor: {name: torch.cat([tensor, tensor[:1]])},
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {name: tiny_architecture(tmp_path_factory.mktemp(name), name)[0] for name in TENSORS}


def refusal(source, folder, change):
    """The message for a copy of a checkpoint, in which `change` has altered the tensors."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(Path(source) / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError) as raised, engine(str(folder), tokenizer_mode="hf"):
        pass
    assert str(folder / "model.safetensors") in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("fault", CHANGES)
@pytest.mark.parametrize(
    ("architecture", "name"), [(each, name) for each, names in TENSORS.items() for name in names]
)
def test_a_missing_or_misshapen_tensor(checkpoints, tmp_path, architecture, name, fault):
    def change(tensors):
        tensors.update(CHANGES[fault](name, tensors.pop(name)))

    assert name in refusal(checkpoints[architecture], tmp_path, change)


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        ("deepseek_v3", "model.layers.1.self_attn.surplus.weight"),
        ("deepseek_v3", "model.layers.1.self_attn.o_proj.bias"),
        ("deepseek_v3", "model.layers.1.mlp.experts.16.up_proj.weight"),
        ("deepseek_v3", "model.layers.7.input_layernorm.weight"),
        ("deepseek_v3", "model.layers.1.self_attn.surplus.bias"),
        ("deepseek_v3", "model.layers.1.self_attn.indexer.wk.weight"),
        ("deepseek_v3", "model.layers.1.self_attn.o_proj.weight_scale"),
        ("qwen3_5_text", "model.layers.1.linear_attn.surplus"),
        ("kimi_k3", "language_model.model.layers.1.self_attn.surplus.weight"),
        ("kimi_k3", "language_model.model.layers.2.block_sparse_moe.experts.8.w2.weight"),
    ],
)
def test_an_extra_tensor(checkpoints, tmp_path, architecture, name):
    message = refusal(
        checkpoints[architecture], tmp_path, lambda t: t.update({name: torch.ones(64)})
    )
    assert name in message


GATE, UP = (f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up"))


def in_two_files(source, folder, first, second):
    """A copy whose files have what `first` and `second` make of all the tensors."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(Path(source) / "model.safetensors")
    save_file(first(tensors), folder / "model.safetensors")
    save_file(second(tensors), folder / "model_old.safetensors")
    return str(folder)


def test_a_tensor_whose_copies_differ(tiny_qwen3, tmp_path):
    path = in_two_files(tiny_qwen3, tmp_path, dict, lambda t: {GATE: t[GATE].flip(0)})
    message = engines.refusal(path)
    assert all(name in message for name in ("model.safetensors", "model_old.safetensors", GATE))


def test_a_second_copy_does_not_stand_in_for_a_missing_half(tiny_qwen3, tmp_path):
    def without_up(tensors):
        return {name: tensor for name, tensor in tensors.items() if name != UP}

    path = in_two_files(tiny_qwen3, tmp_path, without_up, lambda t: {GATE: t[GATE]})
    assert UP in engines.refusal(path)


def test_equal_copies_are_served(tiny_qwen3, tmp_path):
    path = in_two_files(tiny_qwen3, tmp_path, dict, lambda t: {GATE: t[GATE]})
    with engine(path, enforce_eager=True) as llm:
        outputs = engines.generate(llm, [range(5, 30)], SamplingParams(max_tokens=2, logprobs=3))
    assert Reference(tiny_qwen3).worst_error(outputs) < TOLERANCE
