"""Reading ModelSlim's description."""

import json

import pytest

from vllm_cairn import StartupError
from vllm_cairn_checkpoints.descriptions import DESCRIPTION, description
from vllm_cairn_checkpoints.methods import ModelSlim


@pytest.fixture
def read(settings, tmp_path):
    def reader(entries):
        (tmp_path / DESCRIPTION).write_text(json.dumps(entries))
        return ModelSlim().reader(settings)

    return reader


@pytest.mark.parametrize(
    ("label", "weights", "inputs"),
    [
        ("W8A8", "int8 symmetric by channel", "int8 asymmetric by tensor"),
        ("W8A8S", "int8 symmetric by channel", "int8 asymmetric by tensor"),
        ("W8A8_MIX", "int8 symmetric by channel", "int8 symmetric by token"),
        ("W8A8_DYNAMIC", "int8 symmetric by channel", "int8 symmetric by token"),
        ("W8A16", "int8 symmetric by channel", "None"),
        ("W4A8_DYNAMIC", "int4 symmetric by group", "int8 symmetric by token"),
    ],
)
def test_labels(read, stored, label, weights, inputs):
    entries = {"a.weight": label, "b.weight": " float", "c.weight": "W16A16S", "group_size": 64}
    found = read(entries).by_layer(stored({"a.weight": ("I8", 8, 64)}))
    assert found.keys() == {"a"}
    format = found["a"].format
    assert (str(format.weights), str(format.inputs), format.storage) == (weights, inputs, label)


def test_the_name_of_a_part_before_every_key(read, settings):
    entries = {"a.weight": "W4A8_DYNAMIC", "group_size": 32, "model_quant_type": "W8A8"}
    entries["optional"] = {"quarot": {}}
    choices = read({f"thinker.{key}": value for key, value in entries.items()}).believed()
    assert choices.by_layer["thinker.a"].format.weights.group_size == 32
    assert description(settings.vllm_config.model_config)["optional"] == {"quarot": {}}


def test_an_indexers_rotations_are_left_to_its_cache(read):
    entries = {"a.weight": "W8A8", "a.indexer.q_rot": "FLOAT", "a.indexer.k_rot": "FLOAT"}
    assert read(entries).believed().by_layer.keys() == {"a"}


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({}, "has no entries"),
        ({"a.weight": "WFP8AFP8_DYNAMIC"}, "a.weight the format WFP8AFP8_DYNAMIC"),
        ({"a.weight": None}, "a.weight the format NONE"),
        ({"group_size": "64"}, "group_size of '64'"),
        ({"kv_cache_type": "C8"}, "kv_quantization"),
        ({"fa_quant_type": "FAKQuant"}, "kv_quantization"),
        ({"a.attn.q_rot": "FLOAT"}, "a.attn.q_rot, which is for online rotation"),
        ({"a.left_trans": "W4A4_FLATQUANT_DYNAMIC"}, "a.left_trans, which is for FlatQuant"),
    ],
)
def test_what_is_refused(read, tmp_path, entries, cause):
    with pytest.raises(StartupError) as caught:
        read(entries)
    assert all(part in str(caught.value) for part in (str(tmp_path / DESCRIPTION), cause))
