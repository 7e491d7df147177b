"""The classes of this package against transformers."""

import json

from vllm_cairn_testkit.architectures import check_architecture
from vllm_cairn_testkit.mechanisms import tiny_mechanism


def test_zaya(tmp_path):
    assert check_architecture(*tiny_mechanism(tmp_path, "zaya"))["kernels"]["causal_conv1d"]


def test_ergo_with_the_keys_of_its_released_checkpoints(tmp_path):
    path, reference = tiny_mechanism(tmp_path, "ergo", global_attention_every_n_layers=2)
    config = json.loads((file := tmp_path / "config.json").read_text())
    del config["layer_types"], config["mlp_layer_types"]
    config["local_attention_window"] = config.pop("sliding_window")
    config["rope_theta"] = config.pop("rope_parameters")["sliding_attention"]["rope_theta"]
    file.write_text(json.dumps(config))
    assert check_architecture(path, reference)["kernels"]["add_by_expert"]
