"""A plan says what a real start on the emulator finds."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from vllm_cairn_testkit import quantized_checkpoints as formats
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.drafts import tiny_draft
from vllm_cairn_testkit.engines import engine, generate, refusal
from vllm_cairn_testkit.int8_checkpoints import modelslim_copy
from vllm_cairn_testkit.reference import Reference

slow = pytest.mark.slow

LIMITS = {
    **{"dtype": "bfloat16", "max_model_len": 256, "max_num_seqs": 4},
    **{"max_num_batched_tokens": 128, "gpu_memory_utilization": 0.25},
}
CARD = {"CAIRN_EMULATOR_GIB": "4"}


def words_of(arguments):
    words = []
    for key, value in arguments.items():
        flag = "--" + key.replace("_", "-")
        words += [flag] if value is True else [flag, value]
    return words


def dense(folder):
    return tiny_checkpoint(folder, "qwen3", head_dim=64), {}


def experts(folder):
    path, _ = tiny_architecture(folder, "qwen3_moe", head_dim=64)
    return path, {"tensor_parallel_size": 2, "enable_expert_parallel": True}


def hybrid(folder):
    return tiny_architecture(folder, "qwen3_5_text", head_dim=64)[0], {}


def sparse(folder):
    return tiny_architecture(folder, "deepseek_v32")[0], {}


def drafts(folder):
    target, _ = dense(folder / "target")
    draft = tiny_draft(folder / "draft", "eagle3", target, Reference(target))
    # Only the weights show whether a draft has an embedding, and a plan assumes that it has not.
    tensors = load_file(file := folder / "draft/model.safetensors")
    save_file({name: x for name, x in tensors.items() if "embed_tokens" not in name}, file)
    return target, {"speculative_config": draft.spec}


def pipeline(folder):
    return dense(folder)[0], {"pipeline_parallel_size": 2}


def floats_with_experts(folder):
    sizes = {"head_dim": 64, "moe_intermediate_size": 64}
    return tiny_architecture(folder / "floats", "qwen3_moe", **sizes)[0]


def awq(folder):
    return formats.quantized_copy(floats_with_experts(folder), folder / "own", formats.awq()), {}


def fp8(folder):
    return formats.quantized_copy(floats_with_experts(folder), folder / "own", formats.fp8()), {}


def mxfp4(folder):
    path = formats.quantized_copy(floats_with_experts(folder), folder / "own", formats.mxfp4())
    # A plan makes no trial, which leaves the 1.5 KB of tables of the kernel that is not chosen.
    return path, {"additional_config": {"kernel_trial": False}}


def w4a8(folder):
    four, eight = formats.modelslim_w4a8(), formats.modelslim_int8("W8A8_DYNAMIC")
    source, own = floats_with_experts(folder), folder / "own"
    path = formats.quantized_copy(source, own, four, lambda n: four if "experts" in n else eight)
    return path, {"weights": "w4a8"}


def w4a8_on_loading(folder):
    return floats_with_experts(folder), {"quantization": "w4a8"}


def static_w8a8(folder):
    path = modelslim_copy(floats_with_experts(folder), folder / "own")
    # Only the weights show whether bf16 holds the inputs' scales, and a plan assumes that it does.
    for file in Path(path).glob("*.safetensors"):
        tensors = load_file(file)
        scales = {k: x.bfloat16() for k, x in tensors.items() if k.endswith("input_scale")}
        save_file(tensors | scales, file)
    return path, {"weights": "w8a8-static"}


def found_by(worker):
    from vllm_cairn_ascend_emulator import dry_run

    return dry_run.memory(), worker.cache_config.num_gpu_blocks


FORMATS = w4a8, awq, fp8, mxfp4, w4a8_on_loading, static_w8a8
SLOW = experts, hybrid, sparse, drafts, pipeline, *FORMATS


@pytest.mark.parametrize("make", [dense, *(pytest.param(m, marks=slow) for m in SLOW)])
def test_a_plan_equals_a_real_start(make, plan, tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    path, own = make(tmp_path)
    shutil.copy(Path(path, "config.json"), bare := tmp_path_factory.mktemp("bare"))
    weights = own.pop("weights", None)
    planned = plan(bare, *words_of(LIMITS | own), card="a2", weights=weights, environment=CARD)
    assert planned.refusals == []

    own["distributed_executor_backend"] = "mp"  # A card on which no other engine has left anything.
    with engine(path, kv_cache_memory_bytes=None, **LIMITS, **own) as llm:
        ranks = llm.collective_rpc(found_by)
        generate(llm, [list(range(1, 129))], SamplingParams(max_tokens=4, ignore_eos=True))
        counters = llm.collective_rpc("cairn_statistics")

    assert planned.cache.blocks == ranks[0][1]
    for stage, (used, _) in zip(planned.memory, ranks[-len(planned.memory) :], strict=True):
        assert (stage.graphs, stage.communication) == (used.graphs, used.buffers)
        tensors = used.now - used.graphs - used.buffers
        assert stage.weights + stage.other + stage.cache == tensors
    chosen = {}
    for name, calls in (item for each in counters for item in each["kernels"].items()):
        chosen[name] = sorted({*chosen.get(name, ()), *calls})
    assert planned.kernels == chosen


def test_both_refuse_alike(plan, tmp_path):
    path, _ = dense(tmp_path)
    own = {"kv_cache_memory_bytes": 1000}
    planned = plan(path, *words_of(LIMITS | own), card="a2", environment=CARD)
    assert not planned.starts
    assert planned.refusals == [refusal(path, **LIMITS, **own)]
