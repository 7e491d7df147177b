from vllm import SamplingParams

from vllm_cairn_testkit.architectures import check_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, refusal, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.transcripts import LONG_PROMPT


def test_it_survives_chunks_prefix_hits_and_preemption(tiny_qwen3):
    kernels = check_architecture(tiny_qwen3, Reference(tiny_qwen3))["kernels"]
    assert "int16_cache_write" in kernels
    assert "cache_write" not in kernels


def test_another_engine_takes_it_over_through_a_connector(tiny_qwen3, tmp_path):
    transfer = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    transfer["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path)}
    params = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=5, seed=0)
    for cached in 0, 96:
        with engine(tiny_qwen3, kv_transfer_config=transfer, enforce_eager=True) as llm:
            (output,) = generate(llm, [LONG_PROMPT[:100]], params)
            assert statistics(llm)["recomputed_tokens"] == 0
        assert output.num_cached_tokens == cached
        assert Reference(tiny_qwen3).worst_error([output]) < TOLERANCE
    assert len(list(tmp_path.glob("*/*.region_1.safetensors"))) == 2  # Each layer's scales.


def test_it_is_not_laid_over_a_cache_with_other_regions(tmp_path):
    plain = {"attn_logit_softcapping": None, "sliding_window": 21}
    assert "would share memory" in refusal(tiny_checkpoint(tmp_path, "gemma2", **plain))
