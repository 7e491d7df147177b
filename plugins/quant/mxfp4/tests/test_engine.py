"""MXFP4 checkpoints against transformers."""

from vllm_cairn_testkit.architectures import check_architecture
from vllm_cairn_testkit.format_checks import check_weights_only, tiny_in_groups
from vllm_cairn_testkit.gpt_oss import tiny_gpt_oss
from vllm_cairn_testkit.quantized_checkpoints import mxfp4, quantized_copy


def test_dense_layers_and_experts(tmp_path):
    source = tiny_in_groups(tmp_path / "float", "qwen3_moe")
    kernels = check_weights_only(quantized_copy(source, tmp_path / "mxfp4", mxfp4()))["kernels"]
    assert kernels["mxfp4_linear"].keys() == kernels["grouped_mxfp4"].keys() == {"cpu"}


def test_gpt_oss_as_it_is_published(tmp_path):
    counters = check_architecture(*tiny_gpt_oss(tmp_path, mxfp4=True), num_gpu_blocks_override=24)
    assert counters["kernels"]["grouped_mxfp4"].keys() == {"cpu"}
