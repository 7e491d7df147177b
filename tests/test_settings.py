"""Engine arguments: each is honoured, or refused with its remedy."""

import gzip
import logging
from unittest import mock

import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.platforms import current_platform
from vllm.v1.core import kv_cache_planning

from vllm_cairn._adapter.layouts import explained
from vllm_cairn_cpu import _host
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, refusal, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference

PROMPT = [5, 6, 7, 8]
TOKEN_BYTES = 2 * 2 * 16 * 4  # tiny_llama: layers, key and value, width, fp32.


def cache_bytes(llm):
    cache = llm.llm_engine.vllm_config.cache_config
    return cache.num_gpu_blocks * cache.block_size * TOKEN_BYTES


@pytest.mark.parametrize(
    "mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
)
def test_logprobs_mode(tiny_llama, mode):
    logits = Reference(tiny_llama).logits(PROMPT)
    expected = logits[-1].clone()
    if mode.startswith("processed"):
        expected[9] += 20
        expected /= 2
        expected[expected < expected.topk(4).values[-1]] = -torch.inf
    if mode.endswith("logprobs"):
        expected, logits = expected.log_softmax(0), logits.log_softmax(1)
    params = SamplingParams(
        max_tokens=1, logprobs=4, prompt_logprobs=0, temperature=2, top_k=4, logit_bias={9: 20}
    )
    with engine(tiny_llama, logprobs_mode=mode, enforce_eager=True) as llm:
        (output,) = generate(llm, [PROMPT], params)

    reported = output.outputs[0].logprobs[0]
    assert set(expected.topk(4).indices.tolist()) <= set(reported)
    assert all(abs(entry.logprob - expected[t]) < TOLERANCE for t, entry in reported.items())
    assert abs(output.prompt_logprobs[1][6].logprob - logits[0, 6]) < TOLERANCE


def test_masked_token_ids_are_never_generated(tiny_llama):
    params = SamplingParams(max_tokens=1, temperature=0, logit_bias={9: 90, 10: 50})
    with engine(tiny_llama, masked_token_ids=[9], enforce_eager=True) as llm:
        assert generate(llm, [PROMPT], params)[0].outputs[0].token_ids == [10]


def test_kv_cache_memory_bytes(tiny_llama):
    with engine(tiny_llama, kv_cache_memory_bytes=3 << 20) as llm:
        assert cache_bytes(llm) == 3 << 20


def test_the_default_cache_suits_a_laptop(tiny_llama, monkeypatch):
    monkeypatch.setattr(_host, "available_memory", lambda: 1 << 30)
    with engine(tiny_llama, kv_cache_memory_bytes=None, enforce_eager=True) as llm:
        assert cache_bytes(llm) == 256 << 20


def test_gpu_memory_utilization_covers_the_worker_and_its_cache(tiny_llama, monkeypatch):
    monkeypatch.setattr(_host, "total_memory", lambda: 8 << 30)
    monkeypatch.setattr(_host, "available_memory", lambda: 8 << 30)
    monkeypatch.setattr(_host, "peak_memory", lambda: (2 << 30) - (64 << 20))
    arguments = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.25}
    params = SamplingParams(max_tokens=4, logprobs=1)
    with engine(tiny_llama, **arguments) as llm:
        assert cache_bytes(llm) == 64 << 20
        assert Reference(tiny_llama).worst_error(generate(llm, [PROMPT], params)) < TOLERANCE
    arguments["gpu_memory_utilization"] = 0.1
    assert "--gpu-memory-utilization" in refusal(tiny_llama, **arguments)


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_windowed"])
def test_the_cache_size_that_a_refusal_names_is_enough(model, request):
    path = request.getfixturevalue(model)
    message = refusal(path, kv_cache_memory_bytes=1000)
    enough = int(message.split("--kv-cache-memory-bytes ")[1].split()[0])
    with engine(path, kv_cache_memory_bytes=enough) as llm:
        (output,) = generate(llm, [[1] * 250], SamplingParams(max_tokens=None, ignore_eos=True))
    assert len(output.outputs[0].token_ids) == 6


def test_an_automatic_length_fits_the_cache(tiny_llama):
    with engine(tiny_llama, max_model_len=-1, kv_cache_memory_bytes=160 * TOKEN_BYTES) as llm:
        length = llm.llm_engine.vllm_config.model_config.max_model_len
        (output,) = generate(llm, [PROMPT], SamplingParams(max_tokens=None, ignore_eos=True))
    assert 128 <= length <= 160
    assert len(output.outputs[0].token_ids) == length - len(PROMPT)


def test_a_cache_larger_than_memory(tiny_llama, monkeypatch):
    monkeypatch.setattr(_host, "available_memory", lambda: 100 << 20)
    assert "0.1 GiB of memory is available" in refusal(tiny_llama)


def test_cpu_options(tiny_llama):
    options = {"cpu_threads": 1, "cpu_isa": "portable"}
    with engine(tiny_llama, additional_config=options) as llm:
        outputs = generate(llm, [PROMPT], SamplingParams(max_tokens=9, logprobs=1))
        assert llm.collective_rpc(lambda w: w._device.describe()) == ["portable, 1 thread"]
    assert Reference(tiny_llama).worst_error(outputs) < TOLERANCE


def test_dummy_weights(tiny_llama):
    with engine(tiny_llama, load_format="dummy") as llm:
        outputs = generate(llm, [PROMPT], SamplingParams(max_tokens=2, logprobs=1))
    assert Reference(tiny_llama).worst_error(outputs) > 0.5


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"enable_lora": True}, "--enable-lora"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
        ({"enable_prompt_embeds": True}, "--enable-prompt-embeds"),
        ({"attention_backend": "FLASH_ATTN"}, "--attention-backend"),
        ({"quantization": "fp8", "dtype": "bfloat16"}, "quantized"),
        ({"runner": "pooling"}, "pooling"),
        ({"linear_backend": "cutlass"}, "--linear-backend"),
        ({"enable_ep_weight_filter": True}, "--enable-ep-weight-filter"),
        (
            {"quantization_config": {"linear": "fp8_per_tensor"}, "dtype": "bfloat16"},
            "--quantization-config",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_feature_without_a_plugin_is_refused(tiny_llama, arguments, named, monkeypatch):
    monkeypatch.setenv("CAIRN_PLUGINS", "cpu,paged")
    assert named in refusal(tiny_llama, **arguments)


@pytest.mark.parametrize(
    ("architecture", "plugins", "package"),
    [
        ("qwen3_moe", "cpu,paged", "vllm-cairn-moe"),
        ("deepseek_v3", "cpu,moe,paged", "vllm-cairn-mla"),
        ("qwen3_5_text", "cpu,paged", "vllm-cairn-mamba"),
        ("kimi_linear", "cpu,paged", "vllm-cairn-kimi-k3"),
        ("deepseek_v4", "cpu,paged", "vllm-cairn-deepseek-v4"),
    ],
)
def test_a_model_whose_plugin_is_absent(tmp_path, monkeypatch, architecture, plugins, package):
    monkeypatch.setenv("CAIRN_PLUGINS", plugins)
    assert package in refusal(tiny_architecture(tmp_path, architecture)[0])


@pytest.mark.parametrize(
    ("architecture", "arguments", "message"),
    [
        ("qwen3_5_text", {"model_impl": "transformers"}, "no layers of the type"),
        ("qwen3_5_text", {"disable_hybrid_kv_cache_manager": True}, "hybrid cache"),
    ],
)
def test_a_model_that_cannot_run_in_this_way(tmp_path, architecture, arguments, message):
    assert message in refusal(tiny_architecture(tmp_path, architecture)[0], **arguments)


@pytest.mark.parametrize(
    ("plugin", "arguments"),
    [
        ("pp", {"pipeline_parallel_size": 2}),
        ("pcp", {"prefill_context_parallel_size": 2}),
        ("dcp", {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}),
        ("lookup", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}),
        ("sp", {"additional_config": {"enable_flashcomm1": True}}),
    ],
)
def test_without_a_features_plugin(tiny_llama, monkeypatch, plugin, arguments):
    monkeypatch.setenv("CAIRN_PLUGINS", f"-{plugin}")
    assert f"vllm-cairn-{plugin}" in refusal(tiny_llama, **arguments)


@pytest.mark.parametrize(
    ("sizes", "nearest"),
    [
        ({"tensor": 3}, "--tensor-parallel-size 2"),
        ({"tensor": 2, "decode_context": 2}, "--decode-context-parallel-size 1"),
        ({"tensor": 4, "decode_context": 3}, "--decode-context-parallel-size 2"),
        ({"prefill_context": 4, "decode_context": 3}, "--decode-context-parallel-size 4"),
    ],
)
def test_a_layout_that_vllm_refuses_gets_the_nearest_one(tiny_qwen3, sizes, nearest):
    arguments = {f"{kind}_parallel_size": size for kind, size in sizes.items()}
    with pytest.raises(ValueError, match="validation error") as caught:
        EngineArgs(tiny_qwen3, **arguments).create_engine_config()
    assert f"The nearest that works is {nearest}." in str(explained(caught.value))


def test_a_tensor_parallel_size_that_cannot_work(tmp_path):
    model = tiny_checkpoint(tmp_path, "llama", intermediate_size=102)
    message = refusal(model, tensor_parallel_size=4)
    assert "intermediate_size is 102" in message
    assert "nearest that works is --tensor-parallel-size 2" in message


def test_without_the_graphs_plugin(tiny_llama, monkeypatch):
    monkeypatch.setenv("CAIRN_PLUGINS", "-graphs")
    with engine(tiny_llama) as llm:
        assert "graphs" not in statistics(llm)
    message = refusal(tiny_llama, compilation_config={"cudagraph_mode": "FULL"})
    assert "vllm-cairn-graphs is installed but switched off" in message


def test_the_variables_of_vllms_cpu_backend(tiny_llama, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    with engine(tiny_llama, kv_cache_memory_bytes=None, enforce_eager=True) as llm:
        assert cache_bytes(llm) == 1 << 30
        assert llm.collective_rpc(lambda w: w._device.describe())[0].endswith("3 threads")


@pytest.mark.parametrize("name", ["VLLM_BATCH_INVARIANT", "VLLM_RAISE_ON_LOGIT_NANS"])
def test_a_variable_that_asks_for_a_feature_is_refused(tiny_llama, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    assert f"{name} needs the feature" in refusal(tiny_llama)


def warned_of(model, **arguments):
    with mock.patch.object(logging.getLogger("vllm.cairn"), "warning") as warning:
        EngineArgs(model, max_model_len=128, **arguments).create_engine_config()
    return [call.args[1:] for call in warning.call_args_list]


@pytest.mark.parametrize("architecture", ["deepseek_v32", "qwen3_5_text", "kimi_linear"])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"enforce_eager": True, "tensor_parallel_size": 2},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
    ],
    ids=str,
)
def test_vllms_own_choices_get_no_warning(tmp_path, architecture, arguments):
    assert warned_of(tiny_architecture(tmp_path, architecture)[0], **arguments) == []


def test_what_has_no_effect_gets_a_warning(tiny_llama, install_plugin, monkeypatch):
    install_plugin("a", "@hookimpl\ndef cairn_features(): return ['lorra']")
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "0")
    gpu = {"attention_config": {"flash_attn_version": 2}, "max_parallel_loading_workers": 2}
    assert warned_of(tiny_llama, compilation_config={"compile_sizes": [4]}, **gpu) == [
        ("vllm-cairn-a", "lorra", "Did you mean 'lora'?"),
        ("VLLM_ROCM_USE_AITER",),
        ("attention_config.flash_attn_version",),
        ("compilation_config.compile_sizes",),
        ("parallel_config.max_parallel_loading_workers",),
    ]


def test_tokens_that_only_the_tokenizer_has(tmp_path, monkeypatch):
    model = tiny_checkpoint(tmp_path, "llama", vocab_size=200, eos_token_id=0)
    monkeypatch.setattr(type(current_platform), "_vocabulary", 0)
    with engine(model, enforce_eager=True) as llm:
        params = SamplingParams(max_tokens=3, ignore_eos=True, bad_words=["<|end|>"])
        assert len(generate(llm, [PROMPT], params)[0].outputs[0].token_ids) == 3
        with pytest.raises(VLLMValidationError, match="token 200"):
            current_platform.validate_request({"prompt_token_ids": [1, 200]}, params)


def test_a_call_that_nothing_implements_says_how_to_go_on(tiny_llama, monkeypatch):
    monkeypatch.setenv("CAIRN_PLUGINS", "-sleep")
    with engine(tiny_llama, enforce_eager=True) as llm:
        with pytest.raises(RuntimeError, match="vllm-cairn-sleep"):
            llm.sleep()
        with pytest.raises(ValueError, match="--profiler-config"):
            llm.start_profile()
        assert generate(llm, [PROMPT], SamplingParams(max_tokens=1))[0].finished


def test_the_profiler_writes_a_trace(tiny_llama, tmp_path):
    config = {"profiler": "torch", "torch_profiler_dir": str(tmp_path)}
    with engine(tiny_llama, profiler_config=config) as llm:
        llm.start_profile("mine")
        generate(llm, [PROMPT], SamplingParams(max_tokens=2))
        llm.stop_profile()
    (trace,) = tmp_path.glob("mine_rank0.*")
    assert b"aten::index" in gzip.decompress(trace.read_bytes())


def test_the_cache_planner_still_needs_its_override():
    """When vLLM takes a stage without layers by itself, delete `CacheBuilder`."""
    empty = [mock.Mock(layer_names=[])]
    config = mock.Mock(**{"attention_config.hisparse_config": None})
    builder = kv_cache_planning.DefaultKVCacheConfigBuilder()
    nothing = mock.Mock(kv_cache_tensors=[])
    with (
        mock.patch.object(builder, "get_kv_cache_config_from_groups", return_value=nothing),
        pytest.raises(ValueError, match="one device backing"),
    ):
        kv_cache_planning._pool_bytes_per_block_from_builder(builder, config, empty)
