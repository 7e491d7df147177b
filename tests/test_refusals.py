"""A refusal tells the truth, and all of it."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from vllm import EngineArgs, SamplingParams
from vllm.config import SpeculativeConfig

from vllm_cairn import StartupError
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, refusal
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.servers import server

PARAMS = SamplingParams(max_tokens=5, ignore_eos=True, logprobs=5, seed=0)
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}


def configured(model, **arguments):
    return EngineArgs(model, max_model_len=128, **arguments).create_engine_config()


def change_config(folder, change):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


def test_gemma_4_is_not_blamed_for_the_backend_that_vllm_chose(tmp_path):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
    heads = {"head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
    path = tiny_checkpoint(tmp_path, "gemma4_text", num_hidden_layers=2, **layers, **heads)
    with engine(path, enforce_eager=True) as llm:
        outputs = generate(llm, [random_prompt(50, 256, 0)], PARAMS)
    assert Reference(path).worst_error(outputs) < TOLERANCE
    assert "without --attention-backend" in refusal(path, attention_backend="FLASH_ATTN")


@pytest.mark.parametrize(
    ("model_type", "config", "cause"),
    [
        ("qwen3", {"index_topk": 8}, "sparse attention"),
        (
            "qwen3",
            {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}},
            "quantized by",
        ),
    ],
)
def test_a_refused_model_blames_no_flag_and_names_no_plugin(tmp_path, model_type, config, cause):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as classes

    config["architectures"] = [classes[model_type]]
    transformers.AutoConfig.for_model(model_type, **config).save_pretrained(tmp_path)
    message = refusal(str(tmp_path), skip_tokenizer_init=True, dtype="float16")
    assert cause in message
    assert "--" not in message
    assert "install" not in message.lower()


@pytest.mark.parametrize(
    "arguments",
    [
        {"speculative_config": NGRAM | {"max_model_len": 64}},
        {"speculative_config": NGRAM | {"draft_tensor_parallel_size": 1, "revision": "main"}},
        {"additional_config": {"adaptive_verification": False}},
        {"kv_cache_dtype": "bfloat16", "dtype": "bfloat16"},
    ],
    ids=str,
)
def test_a_setting_that_asks_for_nothing_is_accepted(tiny_qwen3, arguments):
    assert configured(tiny_qwen3, **arguments).cache_config.cache_dtype == "auto"


@pytest.mark.slow
def test_a_missing_count_of_mtp_layers_is_the_classs_own(tmp_path):
    """As in the config.json that Qwen3-Next is published with."""
    path, _ = tiny_architecture(tmp_path, "qwen3_next")
    assert "num_nextn_predict_layers" not in Path(path, "config.json").read_text()
    mtp = {"method": "mtp", "num_speculative_tokens": 1}
    assert configured(path, speculative_config=mtp).speculative_config.method == "mtp"


@pytest.mark.parametrize(
    ("flag", "enough"), [("max-num-scheduled-tokens", 127), ("max-num-batched-tokens", 130)]
)
def test_without_chunks_a_step_must_hold_any_prompt(tiny_llama, flag, enough):
    def with_room(tokens):
        arguments = {"enable_chunked_prefill": False, flag.replace("-", "_"): tokens}
        with mock.patch.object(SpeculativeConfig, "max_num_new_slots_for_drafting", 3):
            return configured(tiny_llama, speculative_config=NGRAM, max_num_seqs=8, **arguments)

    with pytest.raises(StartupError, match=f"Raise --{flag} to {enough}"):
        with_room(enough - 1)
    assert not with_room(enough).scheduler_config.enable_chunked_prefill


def test_without_chunks_a_prompt_beyond_the_threshold_is_scheduled(tmp_path):
    path = tiny_checkpoint(tmp_path, "llama", max_position_embeddings=1024)
    unchunked = {"enable_chunked_prefill": False, "long_prefill_token_threshold": 512}
    with engine(path, **unchunked, max_model_len=1024, enforce_eager=True) as llm:
        core, prompt = llm.llm_engine, {"prompt_token_ids": random_prompt(600, 256, 1)}
        core.add_request("long", prompt, SamplingParams(max_tokens=1))
        assert [each.finished for _ in range(5) for each in core.step()] == [True]


def test_a_model_without_an_mtp_class_is_not_its_own_draft(tiny_llama):
    with pytest.raises(StartupError, match="no class for an MTP layer of LlamaForCausalLM"):
        configured(tiny_llama, speculative_config={"method": "mtp", "num_speculative_tokens": 1})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen3_moe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "qwen3_next", "mamba2"]
)
def test_keys_at_their_defaults_may_be_absent(tmp_path, name):
    path, reference = tiny_architecture(tmp_path, name)
    defaults = json.loads(
        getattr(transformers, type(reference.module.config).__name__)().to_json_string()
    )
    del defaults["model_type"]
    change_config(path, lambda keys: {k: v for k, v in keys.items() if defaults.get(k, ...) != v})
    with engine(path, enforce_eager=True) as llm:
        outputs = generate(llm, [random_prompt(20, 256, 0)], PARAMS)
    assert reference.worst_error(outputs) < TOLERANCE


def test_all_faults_come_in_one_message(tiny_qwen3):
    with pytest.raises(StartupError) as caught:
        configured(
            tiny_qwen3,
            max_num_seqs=4,
            cpu_offload_gb=1,
            kv_cache_dtype="fp8",
            enable_lora=True,
            fully_sharded_loras=True,
            enable_moe_shared_loras=True,
            additional_config={"cpu_treads": 1, "enable_mlapo": "yes", "weight_nz": 1},
            speculative_config=NGRAM | {"num_speculative_tokens": 40, "kv_cache_dtype": "fp8"},
        )
    faults = ["--cpu-offload-gb", "--kv-cache-dtype", "fully_sharded", "moe_shared", "cpu_treads"]
    faults += ["enable_mlapo", "'weight_nz'", "too many", "sets kv_cache_dtype"]
    assert [fault for fault in faults if fault not in str(caught.value)] == []
    assert str(caught.value).startswith("There are 9 faults. (1) ")


def test_a_key_in_scheduler_config_works_and_its_neighbours_warn(tiny_llama):
    nested = {"recompute_scheduler_enable": True, "dyntra_lb_config": {}}
    with mock.patch("logging.Logger.warning") as warning:
        configured(tiny_llama, additional_config={"scheduler_config": nested})
    said = [call.args[0] % call.args[1:] for call in warning.call_args_list]
    assert {line for line in said if "has no effect" in line} == {
        "recompute_scheduler_enable has no effect: this is not a split's decoder.",
        "scheduler_config.dyntra_lb_config has no effect: Cairn uses vLLM's own scheduler.",
    }


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def as_pointer(file):
    file.write_text("version https://git-lfs.github.com/spec/v1\nsize 1\n")


@pytest.fixture
def sharded(tiny_qwen3, tmp_path):
    shutil.copytree(tiny_qwen3, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").unlink()
    Reference(tiny_qwen3).module.save_pretrained(tmp_path, max_shard_size="150kB")
    return tmp_path


@pytest.mark.parametrize("harm", [cut, as_pointer, lambda file: file.write_text("")])
@pytest.mark.parametrize(
    "patterns",
    [
        "generation_config.json",
        "tokenizer.json tokenizer_config.json model-00002*",
        "model.safetensors.index.json",
        "model-00001* model-00003*",
    ],
)
def test_every_damaged_file_is_named(sharded, patterns, harm):
    files = [next(sharded.glob(pattern)) for pattern in patterns.split()]
    for file in files:
        harm(file)
    message = refusal(str(sharded))
    assert [file.name for file in files if str(file) not in message] == []


def test_a_damaged_shard_comes_with_the_faults_of_the_command_line(sharded):
    cut(shard := next(sharded.glob("model-00002*")))
    message = refusal(str(sharded), cpu_offload_gb=1)
    assert "--cpu-offload-gb" in message
    assert f"{shard} is truncated" in message


def test_a_missing_shard_is_named(sharded):
    (shard := next(sharded.glob("model-00002*"))).unlink()
    assert f"{shard} is missing" in refusal(str(sharded))


def test_a_damaged_pickle_is_named_only_if_it_is_read(tiny_qwen3, tmp_path):
    shutil.copytree(tiny_qwen3, tmp_path, dirs_exist_ok=True)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    cut(tmp_path / "pytorch_model.bin")
    with engine(str(tmp_path), enforce_eager=True) as llm:
        assert Reference(tiny_qwen3).worst_error(generate(llm, [[5, 6]], PARAMS)) < TOLERANCE
    (tmp_path / "model.safetensors").unlink()
    assert f"{tmp_path}/pytorch_model.bin is damaged" in refusal(str(tmp_path))


@pytest.mark.slow
def test_a_damaged_config_is_named_with_the_others(sharded):
    for name in "config.json", "tokenizer.json":
        cut(sharded / name)
    with server(str(sharded)) as failing:
        message = failing.last_words()
    assert f"{sharded}/config.json is damaged" in message
    assert f"{sharded}/tokenizer.json is damaged" in message
