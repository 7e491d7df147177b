"""Split prefill when a side fails, differs or is asked oddly, and when the decoder is first."""

import json
import random
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

import psutil
import pytest
import requests
from vllm import SamplingParams

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.split import isolated, side  # noqa: F401

pytestmark = pytest.mark.usefixtures("isolated")
host = pytest.mark.host

PROMPTS = [random_prompt(5 + 7 * n, 256, n) for n in range(60)]
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
EAGER = {"enforce_eager": True, "tokenizer_mode": "hf", "max_model_len": 512}
BRIEF = {"kv_connector_extra_config": {"kv_lease_duration": 3, "timeout": 5}}
RECOMPUTING = BRIEF | {"kv_load_failure_policy": "recompute"}


def canaries(path, tokens=6):
    with engine(path, **EAGER) as llm:
        params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
        return [each.outputs[0].token_ids for each in generate(llm, PROMPTS, params)]


@pytest.fixture(scope="module")
def expected(tiny_qwen3):
    return canaries(tiny_qwen3)


def body(number, **more):
    """With a salt of its own, so that the decoder has none of it."""
    return GREEDY | {"prompt": PROMPTS[number], "cache_salt": uuid4().hex} | more


def tokens_of(answer):
    return answer["choices"][0]["token_ids"]


@pytest.fixture(scope="module")
def pair(tiny_qwen3):
    with (
        side(tiny_qwen3, "kv_producer", transfer=BRIEF, **EAGER) as p,
        side(tiny_qwen3, "kv_consumer", transfer=BRIEF, **EAGER, max_num_seqs=4) as d,
    ):
        yield p.ready(), d.ready()
        print(p.output()[-3000:], d.output()[-3000:])


def test_a_decoder_that_never_fetches(pair):
    p, d = pair
    late = p.prefill(body(20))
    assert p.metric("kv_cache_usage_perc") > 0
    p.wait_until_empty(3 + 5)
    assert d.post(late).status_code == 500  # Its blocks may be another request's by now.
    assert "no longer holds the cache" in d.output()
    d.wait_until_empty()


def test_a_lease_lasts_while_its_request_waits(pair, expected):
    p, d = pair
    with ThreadPoolExecutor(5) as threads:
        until = time.monotonic() + 2 * 3

        def keep_busy():
            while time.monotonic() < until:
                d.ask(body(0, max_tokens=400, n=4, temperature=1))

        busy = [threads.submit(keep_busy) for _ in range(4)]
        time.sleep(1)
        assert tokens_of(d.ask(p.prefill(body(21)))) == expected[21]
        [each.result() for each in busy]


def test_several_choices_and_several_prompts(pair, expected):
    p, d = pair
    choices = d.ask(p.prefill(body(22, n=3, temperature=1, top_k=1)))["choices"]
    assert [each["token_ids"] for each in choices] == [expected[22]] * 3
    choices = d.ask(p.prefill(body(0) | {"prompt": PROMPTS[23:26]}))["choices"]
    assert [each["token_ids"] for each in choices] == expected[23:26]
    loads = d.counted("loads")  # Equal prompts could be on two engines, so only one may load.
    choices = d.ask(p.prefill(body(0) | {"prompt": [PROMPTS[19]] * 3}))["choices"]
    assert [each["token_ids"] for each in choices] == [expected[19]] * 3
    assert d.counted("loads") <= loads + 1
    scored = d.ask(p.prefill(body(26, prompt_logprobs=1)))["choices"][0]
    assert (scored["token_ids"], len(scored["prompt_logprobs"])) == (expected[26], len(PROMPTS[26]))
    p.wait_until_empty(3 + 5)


def test_parameters_that_are_wrong(pair, expected):
    p, d = pair
    good = p.prefill(body(27))
    params = good["kv_transfer_params"]
    for server, wrong, words in [
        (d, {"do_remote_prefill": True}, "remote_host"),
        (d, params | {"remote_port": "many"}, "remote_port"),
        (d, params | {"remote_num_tokens": -1}, "remote_num_tokens"),
        (d, {"do_remote_prefill": True, "metaserver": d.url}, "MooncakeLayerwiseConnector"),
        (d, {"do_remote_decode": True}, "kv_consumer"),
        (p, params, "kv_producer"),
    ]:
        reply = server.post(good | {"kv_transfer_params": wrong})
        assert (reply.status_code, words in reply.text) == (400, True), reply.text
    other = body(28) | {"kv_transfer_params": params}  # It must not get another prompt's cache.
    assert tokens_of(d.ask(other)) == expected[28]
    assert [tokens_of(d.ask(good)) for _ in range(2)] == [expected[27]] * 2


@host
def test_1000_mixed_requests(pair, expected):
    p, d = pair

    def one(seed):
        choose = random.Random(seed)
        number, kind = choose.randrange(len(PROMPTS)), choose.random()
        asked = body(number) if seed % 2 else GREEDY | {"prompt": PROMPTS[number]}
        if kind < 0.1:
            return tokens_of(d.ask(asked)) == expected[number]
        with suppress(requests.Timeout):
            if kind < 0.15:  # Clients that leave, at either side.
                first = asked | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
                p.post(first, timeout=choose.uniform(0.002, 0.03))
            elif kind < 0.3:
                d.post(p.prefill(asked) | {"max_tokens": 60}, timeout=choose.uniform(0.002, 0.1))
            else:
                return tokens_of(d.ask(p.prefill(asked))) == expected[number]
        return True

    loads = d.counted("loads")
    with ThreadPoolExecutor(12) as threads:
        assert all(threads.map(one, range(1000)))
    assert d.counted("loads") - loads > 600
    p.wait_until_empty(3 + 5)
    d.wait_until_empty()


def test_weights_that_are_reloaded_on_one_side_first(pair, expected):
    p, d = pair

    def reload(server):
        body = {"method": "reload_weights"}
        requests.post(f"{server.url}/collective_rpc", json=body, timeout=60).raise_for_status()

    reload(p)
    assert d.post(p.prefill(body(29))).status_code == 500
    assert "reloaded its weights 1 times, and the decoder 0" in d.output()
    reload(d)
    loads = d.counted("loads")
    assert [tokens_of(d.ask(p.prefill(body(29)))) for _ in range(2)] == [expected[29]] * 2
    assert d.counted("loads") == loads + 2


@host
def test_sides_that_differ(pair, tmp_path):
    _, d = pair
    twin = tiny_checkpoint(tmp_path, "qwen3", seed=1)
    with side(twin, "kv_producer", **EAGER, dtype="bfloat16", block_size=64) as other:
        reply = d.post(other.ready().prefill(body(30)))
        assert reply.status_code == 400
        for words in (
            "their model (",
            "dtype (bfloat16 there, float32 here)",
            "block size (64 there",
        ):
            assert words in reply.text
        other.wait_until_empty(2)


@pytest.mark.parametrize(
    "connector", ["MooncakeConnectorV1", pytest.param("NixlConnector", marks=host)]
)
def test_a_prefiller_that_is_suspended_and_then_killed(tiny_qwen3, expected, connector):
    """Its worker stops alone, so that the desk answers and the reads begin."""
    apart = {"distributed_executor_backend": "mp", "environment": {"UCX_TLS": "tcp"}}
    cramped = {"num_gpu_blocks_override": 40, "block_size": 32, "environment": {"UCX_TLS": "tcp"}}
    with (
        side(tiny_qwen3, "kv_producer", connector, **EAGER, **apart, block_size=32) as p,
        side(tiny_qwen3, "kv_consumer", connector, transfer=RECOMPUTING, **EAGER, **cramped) as d,
        ThreadPoolExecutor(4) as threads,
    ):
        assert tokens_of(d.ready().ask(p.ready().prefill(body(10)))) == expected[10]
        worker = psutil.Process(int(re.search(r"Worker pid=(\d+)", p.output())[1]))

        def stuck(numbers):
            bodies = [p.prefill(body(number)) for number in numbers]
            worker.suspend()
            answers = threads.map(d.ask, bodies)
            time.sleep(1)
            assert tokens_of(d.ask(body(3), timeout=3)) == expected[3]  # Others go on meanwhile.
            return answers

        began = time.monotonic()
        assert list(map(tokens_of, stuck([31, 32, 33]))) == expected[31:34]
        assert time.monotonic() - began < 3 * 5
        assert d.counted("failed_loads") == 3
        # These take every block. Bytes that came late would land in their cached prompts.
        kept = [GREEDY | {"prompt": PROMPTS[number]} for number in (59, 58, 57)]
        assert [tokens_of(d.ask(each)) for each in kept] == expected[:56:-1]
        worker.resume()
        time.sleep(2)
        hits = d.prompt_tokens("local_cache_hit")
        assert [tokens_of(d.ask(each)) for each in kept[::-1]] == expected[57:]
        assert d.prompt_tokens("local_cache_hit") - hits > 700
        assert tokens_of(d.ask(p.prefill(body(34)))) == expected[34]
        assert d.counted("failed_loads") == 3
        p.wait_until_empty()

        orphan, began = p.prefill(body(35)), time.monotonic()
        answers = stuck([36, 37])
        p.signal(signal.SIGKILL)
        assert [*map(tokens_of, answers), tokens_of(d.ask(orphan))] == [
            *expected[36:38],
            expected[35],
        ]
        assert time.monotonic() - began < 4 * 5
        d.wait_until_empty()


@pytest.fixture
def metaserver():
    """Its `url`, and the `bodies` that it passes on to its `prefiller` by their request's name."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            params = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked = proxy.bodies.get(params["request_id"])
            if asked:
                proxy.prefiller.ask(asked | {"max_tokens": 1, "kv_transfer_params": params})
            self.send_response(200 if asked else 404)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy, ExitStack() as undo:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        undo.callback(proxy.shutdown)
        proxy.url, proxy.bodies = f"http://127.0.0.1:{proxy.server_port}/v1/metaserver", {}
        yield proxy


def test_layerwise_into_a_decoder_that_hands_back(tmp_path, metaserver):
    path, _ = tiny_architecture(tmp_path, "qwen3_5_text")
    common = {"connector": "MooncakeLayerwiseConnector", "enable_prefix_caching": False, **EAGER}
    small = {
        "additional_config": {"scheduler_config": {"recompute_scheduler_enable": True}},
        "num_gpu_blocks_override": 26,
    }
    with (
        side(
            path, "kv_producer", **common, tensor_parallel_size=2, max_num_batched_tokens=256
        ) as p,
        side(path, "kv_consumer", **common, **small) as d,
    ):
        expected = canaries(path)
        metaserver.prefiller = p.ready()

        def decoder_first(asked, is_known=True):
            metaserver.bodies[f"cmpl-{(name := uuid4().hex)}-0"] = asked if is_known else None
            params = {"do_remote_prefill": True, "metaserver": metaserver.url}
            return d.post(asked | {"kv_transfer_params": params}, headers={"X-Request-Id": name})

        d.ready()
        for number in 0, 12, 30:  # In one chunk each, so whatever moves early moves by layer.
            assert tokens_of(decoder_first(body(number)).json()) == expected[number]
        by_layer = d.counted("early_bytes")
        for number in 50, 59:
            assert tokens_of(decoder_first(body(number)).json()) == expected[number]
        print(
            "bytes read before the end:",
            by_layer,
            d.counted("early_bytes"),
            "of",
            d.counted("loaded_bytes"),
        )
        assert 0 < by_layer < d.counted("early_bytes")
        assert d.prompt_tokens("local_compute") == 5
        reply = decoder_first(body(5), is_known=False)
        assert (reply.status_code, "metaserver failed: 404" in reply.text) == (400, True)

        with ThreadPoolExecutor(4) as threads:
            replies = threads.map(decoder_first, [body(n, max_tokens=450) for n in range(4)])
            choices = [reply.json()["choices"][0] for reply in replies]
        assert [each["token_ids"][:6] for each in choices] == expected[:4]
        endings = {(each["finish_reason"], each["stop_reason"]) for each in choices}
        assert endings == {("length", None), ("abort", "recomputed")}
        assert d.prompt_tokens("local_compute") == 5 + 4
        p.wait_until_empty()
        d.wait_until_empty()
