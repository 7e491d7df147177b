"""Adapters against PEFT."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from vllm_cairn_testkit.adapters import tiny_adapter
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, refusal, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import random_prompt

PARAMS = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=5, seed=0)
ADAPTING = {
    **{"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "max_num_batched_tokens": 48},
    "compilation_config": {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4, 16]},
}
SLOW, RANKS = pytest.mark.slow, [pytest.mark.slow, pytest.mark.host]
SHARDED = {"tensor_parallel_size": 2, "additional_config": {"enable_flashcomm1": True}}


def ask(llm, *adapters):
    """All get one prompt, so a block that was shared between adapters would show."""
    prompts = [{"prompt_token_ids": random_prompt(37, 256, 0)}] * len(adapters)
    return llm.generate(prompts, PARAMS, lora_request=list(adapters), use_tqdm=False)


def check(llm, *pairs):
    for (_, oracle), output in zip(pairs, ask(llm, *(a for a, _ in pairs)), strict=True):
        assert oracle.worst_error([output]) < TOLERANCE


@pytest.fixture(scope="module")
def trio(tmp_path_factory, tiny_llama):
    """The base model, and three adapters that differ in rank, scaling and targets."""
    configs = (
        {},
        {"r": 8, "use_rslora": True, "target_modules": ["v_proj", "up_proj"]},
        {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"o_proj": 1}},
    )
    made = (
        tiny_adapter(tmp_path_factory.mktemp("adapter"), tiny_llama, number, **config)
        for number, config in enumerate(configs, 1)
    )
    return [(None, Reference(tiny_llama)), *made]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="alone"),
        pytest.param({"model_impl": "transformers"}, marks=RANKS, id="transformers"),
        pytest.param(SHARDED, marks=RANKS, id="sp2"),
        pytest.param({"pipeline_parallel_size": 2}, marks=RANKS, id="pp2"),
    ],
)
def test_adapters_and_the_base_model_in_one_batch(tiny_llama, trio, options):
    with engine(tiny_llama, **ADAPTING, **options) as llm:
        check(llm, *trio[:3])
        check(llm, *reversed(trio))  # More than there are slots.
        assert trio[0][1].worst_error(ask(llm, trio[2][0])) > 0.1
        (failed,) = ask(llm, LoRARequest("absent", 9, "/no/such/adapter"))
        assert "'absent'" in failed.outputs[0].stop_reason
        counters = statistics(llm)
    assert counters["adapted_tokens"]
    assert counters["graph_replays"]


@SLOW
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
        ("qwen3_5_text", "all-linear"),
    ],
)
def test_latent_and_recurrent_layers(tmp_path, name, targets):
    path, base = tiny_architecture(tmp_path / "model", name)
    with engine(path, **ADAPTING) as llm:
        check(llm, (None, base), tiny_adapter(tmp_path / "lora", path, 1, target_modules=targets))


@SLOW
def test_adapters_beside_int8_weights_and_across_a_sleep(tiny_llama, trio):
    with engine(tiny_llama, **ADAPTING, quantization="w8a8") as llm:
        (before,) = ask(llm, trio[1][0])
        assert trio[1][1].errors([before]).median() < trio[0][1].errors([before]).median() / 3
        for level in 1, 2:
            llm.sleep(level)
            llm.wake_up()
            assert ask(llm, trio[1][0])[0].outputs[0].logprobs == before.outputs[0].logprobs


def spoiled(adapter, folder, change=dict, **config):
    shutil.copytree(adapter.lora_path, folder)
    tensors = change(load_file(Path(adapter.lora_path, "adapter_model.safetensors")))
    save_file(tensors, folder / "adapter_model.safetensors")
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return str(folder)


def test_loading_unloading_and_refusing_while_serving(tiny_llama, trio, tmp_path):
    def adapter_for(name, **sizes):
        other = tiny_checkpoint(tmp_path / name, "llama", num_key_value_heads=1, **sizes)
        return tiny_adapter(tmp_path / f"{name}_lora", other, 1)[0].lora_path

    good = trio[1][0]
    refused = {
        "but must be": adapter_for("wider", hidden_size=96),
        "layers.2": adapter_for("deeper", num_hidden_layers=3),
        "not finite": spoiled(good, tmp_path / "nan", lambda t: {k: t[k] * torch.inf for k in t}),
        "only one of": spoiled(good, tmp_path / "half", lambda t: dict(list(t.items())[1:])),
        "max_lora_rank": spoiled(good, tmp_path / "rank", r=64),
        "DoRA": spoiled(good, tmp_path / "dora", use_dora=True),
    }
    with engine(tiny_llama, **ADAPTING) as llm:
        client = llm.llm_engine
        for number, (cause, path) in enumerate(refused.items(), 10):
            with pytest.raises(ValueError, match=cause):
                client.add_lora(LoRARequest(f"bad{number}", number, path))
        failed, served = ask(llm, LoRARequest("bad", 7, refused["but must be"]), good)
        assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
        assert trio[1][1].worst_error([served]) < TOLERANCE

        # The failed request ran without its adapter, and must have left no block to be found.
        shutil.copytree(good.lora_path, refused["but must be"], dirs_exist_ok=True)
        check(llm, (LoRARequest("bad", 7, refused["but must be"]), trio[1][1]))

        assert client.pin_lora(1)
        assert client.add_lora(trio[2][0])
        assert client.list_loras() == {1, 2}
        assert client.remove_lora(1)
        assert client.list_loras() == {2}
        check(llm, *trio[:3])


def test_an_option_that_is_not_implemented_is_refused(tiny_llama):
    assert "fully_sharded_loras" in refusal(tiny_llama, **ADAPTING, fully_sharded_loras=True)


@pytest.mark.parametrize("how", ["in place", "unloaded first"])
def test_an_adapter_that_is_retrained_uses_none_of_its_old_blocks(tiny_llama, tmp_path, how):
    with engine(tiny_llama, **ADAPTING, block_size=32) as llm:
        adapter, _ = tiny_adapter(tmp_path, tiny_llama, 1)
        assert [ask(llm, adapter)[0].num_cached_tokens for _ in range(2)] == [0, 32]
        _, oracle = tiny_adapter(tmp_path, tiny_llama, 2)
        if how == "in place":
            adapter.load_inplace = True
        else:
            llm.llm_engine.remove_lora(1)
        check(llm, (adapter, oracle))
