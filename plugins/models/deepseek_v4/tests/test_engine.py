"""V4 against transformers, and V4.1 against a plain forward pass."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from vllm_cairn_deepseek_v4._config import DeepseekConfig
from vllm_cairn_testkit.architectures import check_architecture, tiny_architecture
from vllm_cairn_testkit.engines import portable_operations, refusal

OWN = {"pool_states", "select_entries", "sparse_attention", "stream_weights", "limited_gate"}


@pytest.mark.parametrize("name", ["deepseek_v4", "deepseek_v41"])
def test_it_matches_its_oracle(tmp_path, name):
    counters = check_architecture(*tiny_architecture(tmp_path, name))
    assert set(counters["kernels"]) >= OWN
    assert portable_operations(counters) == []


def test_a_table_that_names_no_expert_is_refused(tmp_path):
    path, _ = tiny_architecture(tmp_path, "deepseek_v4")
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    tensors["layers.1.ffn.gate.tid2eid"][7] = torch.tensor([0, 8, 1])
    save_file(tensors, tmp_path / "model.safetensors")
    assert "layers.1.ffn.gate.tid2eid names experts" in refusal(path, tokenizer_mode="hf")


def test_a_pipeline_is_cut_only_where_no_entries_cross(tmp_path):
    from vllm.transformers_utils.config import get_config

    config = DeepseekConfig(get_config(tiny_architecture(tmp_path, "deepseek_v41")[0], False))
    for start in 0, 1, 3:
        config.refuse_cut(start)
    for start in 2, 4, 5:
        with pytest.raises(RuntimeError, match=r"start at layers among \[0, 1, 3\]"):
            config.refuse_cut(start)
