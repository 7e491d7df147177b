"""A quantization that `--quantization`, config.json and the description declare, even at odds."""

import json
import logging
import operator

import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig
from vllm import EngineArgs
from vllm.model_executor.models import registry

from vllm_cairn import StartupError, startup
from vllm_cairn.settings import Settings
from vllm_cairn_checkpoints.descriptions import DESCRIPTION
from vllm_cairn_checkpoints.methods import quantized_layers

OLDER = "quant_model_description_w8a8.json"
ENTRIES = {"a.weight": "W8A8_DYNAMIC", "model_quant_type": "W8A8_DYNAMIC"}
STALE = ENTRIES | {"a.weight": "W8A8"}
ASCEND, FP8 = {"quant_method": "ascend"}, {"quant_method": "fp8", "activation_scheme": "dynamic"}
GROUPS = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 8}}},
}


@pytest.fixture
def settle(tmp_path, install_scheme, monkeypatch):
    """The method and the storage of the one layer, by vLLM's own way to a configuration."""
    install_scheme("eight", 8, priority=9)
    monkeypatch.setattr(registry, "_run_in_subprocess", operator.call)

    def settled(declared, files, flag=None, dtype=torch.int8):
        config = LlamaConfig(num_hidden_layers=1, architectures=["LlamaForCausalLM"]).to_dict()
        config |= {"quantization_config": declared} if declared else {}
        for name, entries in (files | {"config.json": config}).items():
            (tmp_path / name).write_text(json.dumps(entries))
        save_file({"a.weight": torch.ones(8, 8, dtype=dtype)}, tmp_path / "weights.safetensors")
        arguments = EngineArgs(str(tmp_path), quantization=flag, skip_tokenizer_init=True)
        made = arguments.create_engine_config()
        made.quant_config.prepare(Settings(made, {}, plugins=startup.compose()))
        return made.model_config.quantization, quantized_layers(made)["a"].format.storage

    return settled


@pytest.fixture
def warned(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return lambda: "".join(each for each in caplog.messages if "outranks" in each)


@pytest.mark.parametrize("flag", [None, "ascend"])
@pytest.mark.parametrize(
    ("declared", "file", "dissent"),
    [
        (None, DESCRIPTION, None),
        (None, OLDER, None),
        (ASCEND, DESCRIPTION, None),
        (ENTRIES, None, None),
        (ENTRIES | ASCEND, None, None),
        (ENTRIES | FP8, None, None),
        (ENTRIES, DESCRIPTION, None),
        (STALE, DESCRIPTION, "has W8A8 for a.weight"),
        (FP8, DESCRIPTION, "declares 'fp8'"),
        (GROUPS, OLDER, "declares 'compressed-tensors'"),
    ],
)
def test_the_description_holds(settle, warned, declared, file, dissent, flag):
    assert settle(declared, {file: ENTRIES} if file else {}, flag) == ("ascend", "W8A8_DYNAMIC")
    assert f"config.json {dissent}, but {file} outranks it" in warned() if dissent else not warned()


@pytest.mark.parametrize("flag", [None, "ascend", "compressed-tensors"])
def test_without_a_description_config_json_holds(settle, flag):
    assert settle(GROUPS, {}, flag) == ("compressed-tensors", "int-quantized")


@pytest.mark.parametrize(
    ("declared", "files", "flag", "parts"),
    [
        (None, {}, "ascend", [DESCRIPTION, "lacks"]),
        (ASCEND, {}, None, ["config.json declares 'ascend'", DESCRIPTION]),
        (None, {OLDER: ENTRIES}, "compressed-tensors", ["quantized already", OLDER]),
        (None, {OLDER: ENTRIES, OLDER.replace("a8", "a16"): ENTRIES}, None, ["several", OLDER]),
        (FP8, {DESCRIPTION: {"a.weight": "FLOAT"}}, None, [DESCRIPTION, "config.json", "'fp8'"]),
        (ENTRIES, {OLDER: {"a.weight": "FLOAT"}}, None, [OLDER, "config.json, which has W8A8_"]),
    ],
)
def test_what_cannot_be_settled(settle, declared, files, flag, parts):
    with pytest.raises(StartupError) as caught:
        settle(declared, files, flag)
    assert all(part in str(caught.value) for part in parts)
