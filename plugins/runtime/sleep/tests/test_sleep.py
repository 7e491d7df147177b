"""Sleeping, waking and reloading, with graphs on."""

import os

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from vllm_cairn_sleep._holdings import held_by
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.transcripts import difference

PROMPTS = [random_prompt(length, 256, length) for length in (3, 40)]
PARAMS = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=3, seed=1)
SLEEPY = {
    "enable_sleep_mode": True,
    "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [2]},
    "tokenizer_mode": "hf",
}
ORDERS = [
    "1 all",
    "1 weights kv_cache",
    "1 kv_cache weights",
    "2 weights reload kv_cache",
    "2 kv_cache weights reload",
    "2 all",
    "2 reload all",
    "2 weights 1 all",
    "1 weights 2 all",
    "1 weights reload 1 all",
    "1 2 all all",
    "reload",
]
SLOW, RANKS = pytest.mark.slow, [pytest.mark.slow, pytest.mark.host]
NZ = 29
ON_A_CARD = os.environ.get("CAIRN_DEVICE") == "ascend-emulator"
# There, 16 bits reach the NZ format and the quantized operators.
HALF = {"dtype": "float16", "additional_config": {"weight_nz_mode": 2}} if ON_A_CARD else {}


def follow(llm, order):
    for move in order.split():
        if move.isdigit():
            llm.sleep(int(move))
        elif move == "reload":
            llm.collective_rpc("reload_weights")
        else:
            llm.wake_up(None if move == "all" else [move])


def count_nz_matrices(worker):
    import torch_npu

    held = (x for x in held_by([worker.get_model()]) if x.device.type == "npu" and x.numel())
    formats = {x.untyped_storage().data_ptr(): torch_npu.get_npu_format(x) for x in held}
    return sum(each == NZ for each in formats.values())


def ask(llm):
    llm.reset_prefix_cache()
    return generate(llm, PROMPTS, PARAMS)


@pytest.mark.parametrize(
    ("name", "options", "orders"),
    [
        pytest.param("qwen3", HALF, ORDERS[2:4], id="dense"),
        pytest.param("qwen3", HALF, ORDERS[:2] + ORDERS[4:], marks=SLOW, id="dense, the others"),
        pytest.param("deepseek_v3", HALF, ORDERS, marks=SLOW, id="experts"),
        pytest.param("qwen3_moe", HALF | {"quantization": "w8a8"}, ORDERS, marks=SLOW, id="w8a8"),
        pytest.param("qwen3_5_text", {}, ORDERS[2:4], marks=SLOW, id="states"),
        pytest.param("qwen3", {"tensor_parallel_size": 2}, ORDERS[2:4], marks=RANKS, id="tp2"),
    ],
)
def test_every_order_gives_the_same_tokens(tmp_path, name, options, orders):
    if name == "qwen3":
        path = tiny_checkpoint(tmp_path, name, head_dim=64)
    else:
        path, _ = tiny_architecture(tmp_path, name)
    with engine(path, **SLEEPY, **options) as llm:
        expected = ask(llm)
        tiled = llm.collective_rpc(count_nz_matrices)[0] if ON_A_CARD else 0
        assert tiled or "dtype" not in options
        for order in orders:
            follow(llm, order)
            replays = statistics(llm)["graph_replays"]
            assert difference(ask(llm), expected) == 0, order
            assert statistics(llm)["graph_replays"] > replays
            # A matrix that woke up untiled would give the same tokens, only slowly.
            assert not ON_A_CARD or llm.collective_rpc(count_nz_matrices) == [tiled], order


def trained(path, folder):
    """Another checkpoint, whose matrices are not what bf16 would keep."""
    tiny_checkpoint(folder, "qwen3", head_dim=32)
    tensors = load_file(f"{path}/model.safetensors")
    tensors = {name: x + 0.05 * torch.randn_like(x) for name, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return tensors


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=SLOW, id="alone"),
        pytest.param({"load_format": "dummy"}, marks=pytest.mark.host, id="dummy"),
        pytest.param({"pipeline_parallel_size": 2}, marks=RANKS, id="pp2"),
        pytest.param({"tensor_parallel_size": 2}, marks=RANKS, id="tp2"),
    ],
)
def test_a_trainers_new_weights(tiny_qwen3, tmp_path, options):
    tensors = trained(tiny_qwen3, tmp_path)
    lacking = {name: x for name, x in tensors.items() if ".1.mlp.down_proj" not in name}
    (tmp_path / "lacking").mkdir()
    save_file(lacking, tmp_path / "lacking" / "model.safetensors")

    def reload(**arguments):
        llm.collective_rpc("reload_weights", kwargs=arguments)

    with engine(tiny_qwen3, **SLEEPY, **options) as llm:
        follow(llm, "2 weights")
        reload(weights_iterator=list(tensors.items()))
        follow(llm, "kv_cache 1 all")
        assert Reference(str(tmp_path)).worst_error(expected := ask(llm)) < TOLERANCE
        assert Reference(tiny_qwen3).worst_error(expected) > 0.1

        with pytest.raises(Exception, match=r"not replaced: .* lacks model.layers.1.mlp.down_proj"):
            reload(weights_path=str(tmp_path / "lacking"))
        narrow = "model.layers.0.mlp.down_proj.weight"  # Enough for a first rank, but no second.
        with pytest.raises(Exception, match=f"not replaced: {narrow}"):
            reload(weights_iterator=list((tensors | {narrow: tensors[narrow][:, :60]}).items()))
        assert difference(ask(llm), expected) == 0

        reload(weights_path=tiny_qwen3)
        assert Reference(tiny_qwen3).worst_error(ask(llm)) < TOLERANCE


@SLOW
def test_requests_go_on_across_a_reload_and_a_sleep_with_drafts(tiny_qwen3):
    drafts = {"method": "draft_model", "model": tiny_qwen3, "num_speculative_tokens": 2}
    params = SamplingParams(max_tokens=30, ignore_eos=True, logprobs=3, seed=1)
    with engine(tiny_qwen3, **SLEEPY, speculative_config=drafts, async_scheduling=False) as llm:
        llm.enqueue([{"prompt_token_ids": prompt} for prompt in PROMPTS], params)
        for order in "", "reload":
            follow(llm, order)
            for _ in range(2):
                llm.llm_engine.step()
        llm.sleep(2, mode="keep")
        llm.wake_up()
        outputs = llm.wait_for_completion(use_tqdm=False)
        assert statistics(llm)["drafts_accepted"]
    assert [len(output.outputs[0].token_ids) for output in outputs] == [30, 30]
    assert Reference(tiny_qwen3).worst_error(outputs) < TOLERANCE


def memory_in_use():
    if ON_A_CARD:
        import torch_npu

        return torch_npu.npu.memory_reserved()
    process = psutil.Process().memory_info()
    return process.rss - process.shared


@torch.inference_mode()
def fill_the_cache(worker):
    for _, planes in worker._state.pages().values():
        for plane in planes:
            plane.zero_()


@pytest.mark.parametrize("quantization", [None, pytest.param("w8a8", marks=SLOW)])
def test_the_memory_is_released(tmp_path, quantization):
    path = tiny_checkpoint(tmp_path, "qwen3", head_dim=64, hidden_size=1024, intermediate_size=8192)
    elements = sum(x.numel() for x in load_file(tmp_path / "model.safetensors").values())
    weights, cache = elements * (1 if quantization else 2), 64 << 20
    options = {"dtype": "float16", "kv_cache_memory_bytes": cache, "quantization": quantization}
    with engine(path, **SLEEPY, **(HALF | options)) as llm:
        follow(llm, "1 all")  # What loading left to the allocator does not count.
        for level, held in (1, cache + weights * ON_A_CARD), (2, cache + weights):
            llm.collective_rpc(fill_the_cache)
            before = memory_in_use()
            llm.sleep(level)
            print(f"level {level} freed {(before - memory_in_use()) / held:.1%} of {held:,} bytes")
            assert before - memory_in_use() > 0.9 * held
            llm.wake_up()
