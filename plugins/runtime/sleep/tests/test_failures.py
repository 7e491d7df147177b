"""A call that is refused or fails changes nothing, and a reload leaves nothing stale."""

from unittest import mock

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.servers import server
from vllm_cairn_testkit.transcripts import difference

PROMPT = random_prompt(200, 256, 0)
PARAMS = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=3, seed=1)
GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [2]}
RANKS = [pytest.mark.slow, pytest.mark.host]
LAYOUTS = [
    pytest.param({}, id="alone"),
    pytest.param({"tensor_parallel_size": 2}, marks=RANKS, id="tp2"),
]


@pytest.fixture(scope="module")
def trained(tiny_qwen3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    tiny_checkpoint(folder, "qwen3", head_dim=32)
    tensors = load_file(f"{tiny_qwen3}/model.safetensors")
    changed = {name: x + 0.05 * torch.randn_like(x) for name, x in tensors.items()}
    save_file(changed, folder / "model.safetensors")
    return str(folder)


def break_once(worker, path):
    """On the last rank, the method at this path from the rig raises once, after it has run."""
    if worker.rank != worker.parallel_config.world_size - 1:
        return
    *owners, name = path.split(".")
    owner = worker._state
    for each in owners:
        owner = getattr(owner, each)
    original = getattr(owner, name)

    def broken(*arguments):
        delattr(owner, name)
        if name != "park":  # It has no exchange, and undoes itself.
            original(*arguments)
        raise MemoryError("no room")

    setattr(owner, name, broken)


@pytest.mark.parametrize("mode", ["abort", "keep"])
@pytest.mark.parametrize("obstacle", ["no plugin", "connector"])
def test_a_refused_sleep_ends_no_request(tiny_qwen3, tmp_path, obstacle, mode):
    transfer = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    transfer["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path)}
    options = {"kv_transfer_config": transfer} if obstacle == "connector" else {}
    with (
        mock.patch.dict("os.environ", {} if options else {"CAIRN_PLUGINS": "-sleep"}),
        engine(tiny_qwen3, enforce_eager=True, **options) as llm,
    ):
        llm.enqueue({"prompt_token_ids": PROMPT}, PARAMS)
        llm.llm_engine.step()
        with pytest.raises(Exception, match="KV connector" if options else "vllm-cairn-sleep"):
            llm.sleep(1, mode=mode)
        assert not llm.llm_engine.is_sleeping()
        outputs = llm.wait_for_completion(use_tqdm=False)
    assert len(outputs[0].outputs[0].token_ids) == 6
    assert Reference(tiny_qwen3).worst_error(outputs) < TOLERANCE


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_call_that_fails_on_one_rank_is_undone_on_all(tiny_qwen3, trained, layout):
    def ask():
        llm.reset_prefix_cache()
        replays, outputs = statistics(llm)["graph_replays"], generate(llm, [PROMPT], PARAMS)
        assert statistics(llm)["graph_replays"] > replays
        return outputs

    with (
        mock.patch.dict("os.environ", VLLM_ALLOW_INSECURE_SERIALIZATION="1"),
        engine(tiny_qwen3, compilation_config=GRAPHS, **layout) as llm,
    ):
        expected = ask()
        for stage in "_load", "_install", "warm_up":
            llm.collective_rpc(break_once, args=(stage,))
            with pytest.raises(Exception, match="not replaced: no room"):
                llm.collective_rpc("reload_weights", kwargs={"weights_path": trained})
            assert difference(ask(), expected) == 0, stage

        llm.collective_rpc(break_once, args=("device.park",))
        with pytest.raises(Exception, match="stays awake: no room"):
            llm.collective_rpc("sleep")
        assert difference(ask(), expected) == 0

        for stage in "allocate_caches", "warm_up":
            llm.sleep(2)
            llm.collective_rpc(break_once, args=(stage,))
            with pytest.raises(Exception, match="not restored: no room"):
                llm.wake_up()
            assert llm.llm_engine.is_sleeping()
            llm.wake_up()
            assert difference(ask(), expected) == 0, stage


@pytest.mark.parametrize(
    "options",
    [
        *LAYOUTS,
        pytest.param({"async_scheduling": False}, id="sync"),
        pytest.param({"pipeline_parallel_size": 2}, marks=RANKS, id="pp2"),
    ],
)
def test_no_cache_of_the_old_weights_is_used(tiny_qwen3, trained, options):
    long = SamplingParams(max_tokens=20, ignore_eos=True, logprobs=3, seed=1)
    with engine(tiny_qwen3, enforce_eager=True, **options) as llm:
        generate(llm, [PROMPT], PARAMS)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": trained})
        outputs = [generate(llm, [PROMPT], PARAMS)[0] for _ in range(2)]
        assert Reference(trained).worst_error(outputs) < TOLERANCE
        assert outputs[1].num_cached_tokens >= 128

        llm.enqueue({"prompt_token_ids": PROMPT}, long)
        for _ in range(4):
            llm.llm_engine.step()
        llm.sleep(0, mode="keep")
        llm.collective_rpc("reload_weights", kwargs={"weights_path": tiny_qwen3})
        llm.wake_up()
        [running] = llm.wait_for_completion(use_tqdm=False)
    tokens, last = running.outputs[0].token_ids, running.outputs[0].logprobs[-1]
    with torch.no_grad():
        logits = Reference(tiny_qwen3).module(torch.tensor([[*PROMPT, *tokens[:-1]]])).logits[0, -1]
    assert len(tokens) == 20
    assert abs(logits.log_softmax(-1)[tokens[-1]] - last[tokens[-1]].logprob) < TOLERANCE


def test_dropped_tensors_are_not_replaced_by_the_checkpoints(tiny_qwen3, trained):
    given = {"weights_iterator": list(load_file(f"{trained}/model.safetensors").items())}
    with engine(tiny_qwen3, enforce_eager=True) as llm:
        llm.collective_rpc("reload_weights", kwargs=given)
        llm.sleep(2)
        llm.wake_up()
        assert "Call reload_weights" in generate(llm, [PROMPT], PARAMS)[0].outputs[0].stop_reason
        llm.collective_rpc("reload_weights", kwargs=given)
        assert Reference(trained).worst_error(generate(llm, [PROMPT], PARAMS)) < TOLERANCE


FULL_HOST = """
from vllm_cairn import hookimpl

@hookimpl
def cairn_services(worker):
    def park(tensors):
        raise MemoryError("no room")

    worker.device.park = park
    return []
"""


@pytest.mark.slow
@pytest.mark.host
def test_a_server_answers_after_a_sleep_that_failed(tiny_qwen3, install_plugin):
    install_plugin("full", FULL_HOST)
    flags = "--enforce-eager", "--kv-cache-memory-bytes=20000000"
    with server(tiny_qwen3, *flags, environment={"VLLM_SERVER_DEV_MODE": "1"}) as running:
        running.wait_until_ready()
        # uvicorn drops the connection on which a route has raised.
        client = httpx.Client(base_url=running.url, headers={"Connection": "close"})
        body = {"prompt": "abc", "temperature": 0}
        before = client.post("/v1/completions", json=body).json()["choices"]
        assert "no room" in client.post("/sleep").text
        assert client.get("/is_sleeping").json() == {"is_sleeping": False}
        assert client.post("/v1/completions", json=body).json()["choices"] == before
