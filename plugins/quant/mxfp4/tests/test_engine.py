"""MXFP4 checkpoints against transformers."""

from unittest import mock

import pytest
import torch
from vllm.model_executor.models import gpt_oss

from vllm_cairn_testkit.architectures import check_architecture
from vllm_cairn_testkit.format_checks import check_weights_only, tiny_in_groups
from vllm_cairn_testkit.gpt_oss import tiny_gpt_oss
from vllm_cairn_testkit.quantized_checkpoints import mxfp4, quantized_copy


def test_dense_layers_and_experts(tmp_path):
    source = tiny_in_groups(tmp_path / "float", "qwen3_moe")
    kernels = check_weights_only(quantized_copy(source, tmp_path / "mxfp4", mxfp4()))["kernels"]
    assert kernels["mxfp4_linear"].keys() == kernels["grouped_mxfp4"].keys() == {"cpu"}


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_layers_of_gpt_oss(tmp_path, is_packed):
    path, reference = tiny_gpt_oss(tmp_path, is_packed)
    for layer in reference.module.model.layers:
        layer.self_attn.sinks.data.fill_(-torch.inf)

    def without_sinks(*arguments, sinks, real=gpt_oss.Attention, **options):
        return real(*arguments, **options)

    with mock.patch.object(gpt_oss, "Attention", without_sinks):
        arguments = {"num_gpu_blocks_override": 24, "enforce_eager": True}
        kernels = check_architecture(path, reference, **arguments)["kernels"]
    assert ("grouped_mxfp4" in kernels) == is_packed
    assert "add_by_expert" in kernels
