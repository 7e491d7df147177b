"""A prefix cache that engines share through the real Mooncake store."""

import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from vllm import SamplingParams

from vllm_cairn import StartupError
from vllm_cairn_mooncake._store_config import read_config
from vllm_cairn_testkit.adapters import tiny_adapter
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.drafts import recorded_drafting, tiny_draft, worst_logit_error
from vllm_cairn_testkit.engines import engine, engines, generate, refusal, statistics
from vllm_cairn_testkit.images import picture, tiny_seeing
from vllm_cairn_testkit.offloading import afresh, check_loads, forget
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.split import free_port, isolated, side  # noqa: F401
from vllm_cairn_testkit.transcripts import CHUNKED, LONG_PROMPT, plain_transcript

pytestmark = pytest.mark.usefixtures("isolated")
host = pytest.mark.host

PARAMS = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=3, seed=0)
EAGER = CHUNKED | {"enforce_eager": True}
AS_LAUNCHED = {
    "use_layerwise": False,
    "mooncake_rpc_port": "0",
    "load_async": True,
    "register_buffer": True,
}


def connector(name="MooncakeStoreConnector", role="kv_both", **options):
    options = {"lookup_timeout_s": 5} | options  # The tests' machine may be busy.
    return {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": options}


def stored(path, transfer=None, **arguments):
    return engine(path, **EAGER | arguments, kv_transfer_config=transfer or connector())


@contextmanager
def program(name, port, *flags):
    """One of Mooncake's, once it listens at `port`."""
    binary = Path(find_spec("mooncake").origin).with_name(name)
    with subprocess.Popen([binary, *flags]) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            assert process.poll() is None
            yield process
        finally:
            process.kill()


class Store(ExitStack):
    """A master, and the file that leads engines to it."""

    def __init__(self, file):
        super().__init__()
        self.port, self.file = free_port(), file
        self.address = f"127.0.0.1:{self.port}"
        self.configure(global_segment_size=0)

    def configure(self, **settings):
        usual = {"metadata_server": "P2PHANDSHAKE", "protocol": "tcp", "device_name": ""}
        self.file.write_text(json.dumps(usual | {"master_server_address": self.address} | settings))

    def start(self):
        flags = f"--rpc_port={self.port}", f"--metrics_port={free_port()}"
        master = program("mooncake_master", self.port, *flags, "--default_kv_lease_ttl=500")
        self.master = self.enter_context(master)

    def lend(self, size="128MB"):
        """Memory that outlives the engines."""
        port = free_port()
        flags = f"--master_server_address={self.address}", "--metadata_server=P2PHANDSHAKE"
        own = "--host=127.0.0.1", f"--port={port}", f"--global_segment_size={size}"
        return self.enter_context(program("mooncake_client", port, *flags, *own))


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(file := tmp_path / "mooncake.json"))
    with Store(file) as made:
        made.start()
        yield made


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda name: tiny_architecture(tmp_path_factory.mktemp(name), name))


def check_second_engine(path, transfer=None, **arguments):
    """It has another number of blocks. Returns its statistics."""
    expected = plain_transcript(path)
    with stored(path, transfer, **arguments, kv_cache_memory_bytes=51 << 20) as first:
        assert not afresh(first, [LONG_PROMPT], PARAMS)[0].num_cached_tokens
    with stored(path, transfer, **arguments) as second:
        (output,) = afresh(second, [LONG_PROMPT], PARAMS)
        assert output.num_cached_tokens >= 256
        assert output.outputs[0].token_ids == expected[11].outputs[0].token_ids[:4]
        return check_loads(second, expected, "store")[0]


def test_a_dense_model_as_vllm_ascend_launches_it(store, tiny_qwen3):
    store.lend()
    check_second_engine(tiny_qwen3, connector("MooncakeConnectorStoreV1", **AS_LAUNCHED))


@host
@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
def test_sparse_caches(store, tiny, name):
    store.lend()
    check_second_engine(tiny(name)[0])


@host
def test_data_parallel_engines(store, tiny, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # Mooncake's threads end in a fork.
    store.lend()
    path, reference = tiny("deepseek_v3")
    prompts = [random_prompt(290, 256, seed) for seed in range(4)]
    with stored(path) as first:
        afresh(first, prompts, PARAMS)
    ranks = {"data_parallel_size": 2, "enable_expert_parallel": True}
    with engines(path, **EAGER, **ranks, kv_transfer_config=connector()) as both:
        outputs = both.generate(prompts, [PARAMS] * 4)
        assert all(each["store_load_blocks"] for each in both.statistics())
    assert all(each.num_cached_tokens >= 256 for each in outputs)
    assert reference.worst_error(outputs) < TOLERANCE


@host
def test_a_hybrid_with_its_draft(store, tiny, tmp_path):
    store.lend()
    draft = tiny_draft(tmp_path / "draft", "mtp", *tiny("qwen3_5_text"))
    with recorded_drafting() as records:
        counters = check_second_engine(draft.target, speculative_config=dict(draft.spec))
    assert 0 < counters["drafts_accepted"] < counters["drafts_verified"]
    assert worst_logit_error(draft, [each for each in records if len(each[0]) > 290]) < TOLERANCE


@host
def test_what_keeps_blocks_apart(store, tiny_qwen3, tmp_path):
    store.lend()
    model = str(shutil.copytree(tiny_qwen3, tmp_path / "model"))
    adapter, _ = tiny_adapter(tmp_path / "adapter", model, 1)

    def hits(llm, lora=None, **more):
        prompt = {"prompt_token_ids": LONG_PROMPT, **more}
        (output,) = llm.generate([prompt], PARAMS, lora_request=lora, use_tqdm=False)
        forget(llm)
        return output.num_cached_tokens > 0

    with stored(model, enable_lora=True) as llm:
        for expected in False, True:
            assert [hits(llm), hits(llm, cache_salt="a"), hits(llm, adapter)] == [expected] * 3
    tiny_adapter(tmp_path / "adapter", model, 2)  # Under the same name and path.
    with stored(model, enable_lora=True) as llm:
        assert [hits(llm), hits(llm, cache_salt="b"), hits(llm, adapter)] == [True, False, False]

        # An engine with other weights keeps its blocks to itself.
        llm.collective_rpc("reload_weights")
        afresh(llm, [[1, 2, 3]], PARAMS)
        assert [hits(llm), hits(llm)] == [False, True]
        llm.collective_rpc("reload_weights")
        assert not hits(llm, cache_salt="c")
    with stored(model, enable_prefix_caching=False) as llm:
        assert [hits(llm), hits(llm, cache_salt="c")] == [True, False]
    with stored(model, dtype="bfloat16") as llm:
        assert not hits(llm)
    with stored(model, dtype="float16") as llm:  # Its blocks have the same size.
        assert not hits(llm)
    weights = Path(model, "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    with stored(model) as llm:
        assert not hits(llm)


@host
def test_images_keep_blocks_apart(store, tmp_path):
    store.lend()
    model = tiny_seeing(tmp_path / "model", "internvl")

    def ask(llm, seed):
        image = {"image": picture(56, 56, seed)}
        prompt = {"prompt": model.placeholder + "What is it? " * 20, "multi_modal_data": image}
        (output,) = llm.generate([prompt], PARAMS, use_tqdm=False)
        forget(llm)
        return output.num_cached_tokens > 0, output.outputs[0].token_ids

    limits = {"max_num_batched_tokens": 400, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    with stored(model.path, **limits) as llm:
        first, other, again = ask(llm, 0), ask(llm, 1), ask(llm, 0)
    assert (first[0], other[0], again) == (False, False, (True, first[1]))


@host
def test_a_store_that_is_full_or_has_lost_its_memory(store, tiny_qwen3, monkeypatch):
    prompts = [random_prompt(390, 256, seed) for seed in range(3)]
    monkeypatch.setattr("vllm_cairn_mooncake._store_directory.TRUST_SECONDS", 0)
    with stored(tiny_qwen3, connector(timeout=2)) as llm:
        outputs = afresh(llm, prompts, PARAMS)  # No one has lent it any.
        assert statistics(llm)["store_saves_failed"]
        lender = store.lend("16MB")
        outputs += afresh(llm, prompts, PARAMS)
        outputs += afresh(llm, prompts, PARAMS)
        assert [o.num_cached_tokens > 0 for o in outputs] == [False] * 6 + [True] * 3

        for seed in range(10, 80, 7):  # Over 25 MB.
            afresh(llm, [random_prompt(390, 256, seed + n) for n in range(7)], PARAMS)
        outputs += afresh(llm, prompts, PARAMS)
        assert not any(each.num_cached_tokens == 384 for each in outputs[-3:])

        # The master still lists the blocks of a lender that hangs.
        time.sleep(2)
        afresh(llm, prompts, PARAMS)
        lender.send_signal(signal.SIGSTOP)
        began = time.monotonic()
        outputs += generate(llm, prompts, PARAMS)
        assert time.monotonic() - began < 10
        assert statistics(llm)["store_loads_failed"]
        lender.kill()
    assert all(each.outputs[0].finish_reason == "length" for each in outputs)
    assert Reference(tiny_qwen3).worst_error(outputs) < TOLERANCE


@host
def test_servers_whose_master_hangs_dies_and_returns(store, tiny_qwen3):
    """Two ranks each, which lend the memory themselves. One is also a split's prefiller."""
    store.configure(global_segment_size="32MB")
    handover = {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer"}
    pool = connector("AscendStoreConnector", "kv_producer", backend="mooncake", lookup_rpc_port="0")
    both = {"connectors": [handover | {"kv_port": str(free_port())}, pool]}
    alone = {"kv_connector_extra_config": {}}
    reference, seeds = Reference(tiny_qwen3), iter(range(1000))

    def cached(server, prompt):
        body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
        before = server.prompt_tokens("external_kv_transfer")
        tokens = server.ask(body | {"return_token_ids": True}, timeout=10)["choices"][0][
            "token_ids"
        ]
        assert reference.logits(prompt + tokens[:-1])[-4:].argmax(-1).tolist() == tokens
        return server.prompt_tokens("external_kv_transfer") - before

    def share(source, target, seconds=30):
        deadline = time.monotonic() + seconds
        while True:
            cached(source, prompt := random_prompt(300, 256, next(seeds)))
            time.sleep(0.5)
            if cached(target, prompt) >= 256:
                return
            assert time.monotonic() < deadline, "the servers share nothing"

    ranks = {"tensor_parallel_size": 2, "enforce_eager": True}
    multi = {"transfer": {"kv_connector_extra_config": both}}
    with (
        side(tiny_qwen3, "kv_producer", "MultiConnector", **multi, **ranks) as first,
        side(tiny_qwen3, "kv_both", "MooncakeStoreConnector", transfer=alone, **ranks) as second,
    ):
        share(first.ready(), second.ready())
        share(second, first)
        assert second.counted("store_load_blocks") >= 2 * 2
        assert first.metric("kv_offload_load_bytes_total")
        assert first.prefill({"prompt": LONG_PROMPT})["kv_transfer_params"]["do_remote_prefill"]
        odd = {"prompt": LONG_PROMPT, "kv_transfer_params": {"do_remote_prefill": True}}
        assert not first.post(odd).ok  # The connector before the store refuses it.

        for fault in signal.SIGSTOP, signal.SIGKILL:
            store.master.send_signal(fault)
            for _ in range(3):
                assert not cached(second, random_prompt(300, 256, next(seeds)))
            if fault == signal.SIGSTOP:
                store.master.send_signal(signal.SIGCONT)
            else:
                store.master.wait()
                store.start()
            share(first, second)
        second.wait_until_empty()


@host
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lookup_port": 1}, "unknown field `lookup_port`"),
        ({"backend": "memcache"}, "no store with the backend 'memcache'"),
        ({"use_layerwise": True}, "all layers of a block as one object"),
        ({"role": "kv_consumer", "consumer_is_to_load": False}, "neither load nor save"),
    ],
)
def test_options_that_cannot_work(tiny_qwen3, options, cause):
    assert cause in refusal(tiny_qwen3, kv_transfer_config=connector(**options))


@host
def test_a_start_without_a_master_or_without_the_library(store, tiny_qwen3, monkeypatch):
    arguments = {"enforce_eager": True, "kv_transfer_config": connector()}
    store.master.kill()
    monkeypatch.setenv("MC_STORE_CLIENT_SETUP_RETRIES", "1")
    assert f"could not join the store of {store.address}" in refusal(tiny_qwen3, **arguments)
    monkeypatch.setitem(sys.modules, "mooncake.store", None)
    assert "Install mooncake-transfer-engine" in refusal(tiny_qwen3, **arguments)


@host
def test_the_file_of_settings(tmp_path, monkeypatch):
    def read(text, encoding="utf-8"):
        (file := tmp_path / "mooncake.json").write_text(text, encoding)
        monkeypatch.setenv("MOONCAKE_CONFIG_PATH", os.fspath(file))
        return read_config()

    start = '{"master_server_address": "127.0.0.1:1"'
    for encoding in "utf-8-sig", "utf-16":
        sized = read(start + ', "global_segment_size": "1.5 GB"}', encoding)
        assert sized.global_segment_size == 3 << 29
    assert read(start + ', "protocol": " TCP"}').protocol == "tcp"
    for text, cause in [
        (start, "Expecting ',' delimiter: line 1"),
        (start + ', "global_segment_size": "4 gallons"}', "global_segment_size is '4 gallons'"),
        (start + ', "segment_size": 1}', "unknown field `segment_size`"),
        (start + ', "enable_ssd_offload": true}', "on a disk"),
        ("{}", "missing required field `master_server_address`"),
    ]:
        with pytest.raises(StartupError, match=cause):
            read(text)
    monkeypatch.setenv("MOONCAKE_MASTER", "127.0.0.1:2")
    assert read(start + "}").master_server_address == "127.0.0.1:2"
