from vllm import SamplingParams

from vllm_cairn_testkit.architectures import check_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.reference import Reference


def test_bloom_matches_transformers_however_requests_are_scheduled(tmp_path):
    path = tiny_checkpoint(tmp_path, "bloom")
    assert "paged_attention" not in check_architecture(path, Reference(path))["kernels"]


def test_another_model_keeps_its_attention(tiny_llama):
    with engine(tiny_llama, enforce_eager=True) as llm:
        generate(llm, [[5, 6]], SamplingParams(max_tokens=2))
        assert "paged_attention" in statistics(llm)["kernels"]
