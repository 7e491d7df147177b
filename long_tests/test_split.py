"""A prefiller and a decoder give one plain engine's answers, for each kind of cache and layout."""

import base64
import functools
import io
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
import requests
from vllm import SamplingParams

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.drafts import tiny_draft
from vllm_cairn_testkit.engines import engine, generate
from vllm_cairn_testkit.glm import tiny_glm
from vllm_cairn_testkit.images import picture
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.media import tiny_media
from vllm_cairn_testkit.minimax_m3 import tiny_m3_text
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.split import free_port, isolated, side  # noqa: F401

pytestmark = pytest.mark.usefixtures("isolated")
host = pytest.mark.host

# Around the edges of blocks. The first five are those that a tiny draft is trained on.
PROMPTS = [random_prompt(n, 256, n) for n in (1, 2, 17, 23, 38, 64, 65, 128, 129, 300)]
GREEDY = {"max_tokens": 10, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
SMALL = {"tokenizer_mode": "hf", "max_model_len": 512, "enable_prefix_caching": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny_qwen3, tiny_windowed):
    """Engine arguments, by a name such as "deepseek_v3+mtp"."""

    @functools.cache
    def make(name):
        name, _, extra = name.partition("+")
        folder, arguments = tmp_path_factory.mktemp(name), {}
        if name in ("qwen3", "windowed"):
            made = [tiny_qwen3 if name == "qwen3" else tiny_windowed]
        else:
            own = {"glm": tiny_glm, "minimax_m3": tiny_m3_text}.get(name)
            made = own(folder) if own else tiny_architecture(folder, name)
        if extra == "int8":
            arguments["kv_cache_dtype"] = "int8_per_token_head"
        elif extra:
            draft = tiny_draft(tmp_path_factory.mktemp(extra), extra, *made)
            made, arguments["speculative_config"] = [draft.target], draft.spec
        return SMALL | arguments | {"model": made[0]}

    return make


def plain(arguments, prompts):
    """Each answer's tokens and their log-probabilities, and how many drafts were accepted."""
    params = SamplingParams(max_tokens=10, temperature=0, ignore_eos=True, logprobs=0)
    with engine(**arguments, enforce_eager=True) as llm:
        outputs = [each.outputs[0] for each in generate(llm, prompts, params)]
        metrics = {each.name: each for each in llm.get_metrics()}
    accepted = getattr(metrics.get("vllm:spec_decode_num_accepted_tokens"), "value", 0)
    drawn = [(o.token_ids, [next(iter(at.values())).logprob for at in o.logprobs]) for o in outputs]
    return drawn, accepted


def check(answers, expected, tolerance=TOLERANCE):
    for answer, (tokens, logprobs) in zip(answers, expected, strict=True):
        (choice,) = answer["choices"]
        assert choice["token_ids"] == tokens
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=tolerance)


def through(prefiller, decoder, prompts):
    bodies = [GREEDY | {"prompt": prompt, "logprobs": 0} for prompt in prompts]
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(lambda body: decoder.ask(prefiller.prefill(body)), bodies))


def laid_out(layout, eager=False):
    arguments = arguments_for(layout, "FULL_DECODE_ONLY")
    return arguments | {"compilation_config": {"cudagraph_mode": "NONE"}} if eager else arguments


MOONCAKE, HYBRID, NIXL = "MooncakeConnectorV1", "MooncakeHybridConnector", "NixlConnector"
PAIRS = [
    ("deepseek_v3+mtp", "TP2", "DP2+EP", MOONCAKE),
    ("deepseek_v32", "TP2+DCP2", "TP1", MOONCAKE),
    ("deepseek_v4+mtp", "TP1", "PP2", HYBRID),
    ("glm+mtp", "TP1", "TP1", MOONCAKE),
    ("qwen3_5_text+mtp", "TP2", "TP1", MOONCAKE),
    ("kimi_k3", "TP1", "TP2", HYBRID),
    ("qwen3+int8", "TP2", "PP2", MOONCAKE),
    pytest.param("minimax_m3", "TP1", "TP2", MOONCAKE, marks=host),
    pytest.param("windowed", "TP1", "TP2", MOONCAKE, marks=host),
    pytest.param("qwen3", "PCP2", "PCP2+DCP2", MOONCAKE, marks=host),
    pytest.param("mamba2", "TP2", "TP1", NIXL, marks=host),
    pytest.param("deepseek_v4", "PP2", "TP1", NIXL, marks=host),
]


@pytest.mark.parametrize(("name", "first", "second", "connector"), PAIRS)
def test_a_pair(model, name, first, second, connector):
    arguments = model(name)
    with (
        side(**arguments, role="kv_producer", connector=connector, **laid_out(first, True)) as p,
        side(**arguments, role="kv_consumer", connector=connector, **laid_out(second)) as d,
    ):
        # After PROMPTS[5], two of V4's index scores are within 4e-6, and rounding picks the entry.
        longer = [PROMPTS[-1][:290] + PROMPTS[6]]
        expected, accepted = plain(arguments, PROMPTS + longer)
        tolerance = 0.05 if "int8" in name else TOLERANCE  # Layouts round apart, and so do codes.
        check(through(p.ready(), d.ready(), PROMPTS), expected[:-1], tolerance)
        check(through(p, d, longer), expected[-1:], tolerance)  # Both sides have its start.
        assert d.prompt_tokens("local_compute") == len(expected)
        assert d.prompt_tokens("external_kv_transfer") > 750
        assert d.counted("failed_loads") == 0 < d.counted("loaded_bytes")
        if "mtp" in name:
            here = d.metric("spec_decode_num_accepted_tokens_total")
            print(f"accepted drafts: {here} after a transfer, {accepted} in one engine")
            assert here >= 0.8 * accepted > 10
        p.wait_until_empty()
        if "DP2" in second:  # The choices go to both engines, with one lease.
            for prompt, (tokens, _) in zip(PROMPTS[4:], expected[4:], strict=False):
                body = GREEDY | {"prompt": prompt, "n": 4, "temperature": 1, "top_k": 1}
                choices = d.ask(p.prefill(body | {"cache_salt": "new"}))["choices"]
                assert [each["token_ids"] for each in choices] == [tokens] * 4
        d.wait_until_empty()


def test_images_whose_positions_have_three_axes(tmp_path):
    seeing = tiny_media(tmp_path, "qwen3_vl")
    arguments = {"model": seeing.path, "limit_mm_per_prompt": {"video": 0}, "max_model_len": 512}
    template = tmp_path / "chat.jinja"
    template.write_text("{{ messages[0].content }}")
    served = arguments | {"chat_template": str(template), "enforce_eager": True}
    images = [picture(64, 32), picture(24, 56, seed=1)]
    with side(**served, role="kv_producer") as p, side(**served, role="kv_consumer") as d:
        with engine(**arguments, enforce_eager=True) as llm:
            params = SamplingParams(max_tokens=10, temperature=0, ignore_eos=True, logprobs=0)
            expected = llm.generate([seeing.request(each, "\nWhat?") for each in images], params)
        p.ready(), d.ready()
        for image, output in zip(images, expected, strict=True):
            image.save(file := io.BytesIO(), "PNG")
            url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
            parts = (
                {"type": "image_url", "image_url": {"url": url}},
                {"type": "text", "text": "What?"},
            )
            body = GREEDY | {"messages": [{"role": "user", "content": parts}], "logprobs": True}
            answer, own = d.ask(p.prefill(body)), output.outputs[0]
            assert answer["prompt_token_ids"] == output.prompt_token_ids
            assert answer["choices"][0]["token_ids"] == own.token_ids
            total = sum(each["logprob"] for each in answer["choices"][0]["logprobs"]["content"])
            assert total == pytest.approx(own.cumulative_logprob, abs=TOLERANCE)
        assert (d.prompt_tokens("local_compute"), d.counted("media_encoded")) == (2, 0)

        # The prefiller had another image of that size, as from a URL that has changed since.
        picture(24, 56, seed=2).save(file := io.BytesIO(), "PNG")
        asked = body | {"cache_salt": "new"}
        other = json.dumps(asked).replace(
            url.partition(",")[2], base64.b64encode(file.getvalue()).decode()
        )
        params = p.prefill(json.loads(other))["kv_transfer_params"]
        answer = d.ask(asked | {"kv_transfer_params": params})
        assert (answer["choices"][0]["token_ids"], d.counted("loads")) == (own.token_ids, 2)


@pytest.fixture
def other_host():
    """A namespace at 10.213.1.2, which a cable joins to this one and to nothing else."""
    name = f"cairn-split-{os.getpid()}"

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    with ExitStack() as undo:
        ip(f"netns add {name}")
        undo.callback(ip, f"netns delete {name}")
        ip(f"link add cable type veth peer name cable netns {name}")
        undo.callback(ip, "link delete cable")
        for prefix, number in ("", 1), (f"-n {name}", 2):
            ip(f"{prefix} address add 10.213.1.{number}/24 dev cable")
            ip(f"{prefix} link set cable up")
            ip(f"{prefix} link set lo up")
        yield name


def test_two_hosts_behind_vllms_router(model, other_host):
    arguments, port = model("qwen3") | {"enforce_eager": True}, free_port()
    there, here = ({"environment": {"VLLM_HOST_IP": f"10.213.1.{n}"}} for n in (2, 1))
    with (
        side(**arguments, role="kv_producer", namespace=other_host, **there) as p,
        side(**arguments, role="kv_consumer", **here) as d,
        ExitStack() as undo,
    ):
        expected, _ = plain(model("qwen3"), PROMPTS)
        flags = "--vllm-pd-disaggregation", "--prefill", p.ready().url, "--decode", d.ready().url
        flags += "--host", "127.0.0.1", "--port", str(port)
        router = subprocess.Popen([sys.executable, "-m", "vllm_router.launch_router", *flags])
        undo.callback(router.wait)
        undo.callback(router.kill)
        for _ in range(300):
            with suppress(requests.ConnectionError):
                if requests.get(f"http://127.0.0.1:{port}/health").ok:
                    break
            time.sleep(0.1)
        bodies = [GREEDY | {"prompt": prompt, "logprobs": 0} for prompt in PROMPTS]
        url = f"http://127.0.0.1:{port}/v1/completions"
        answers = [requests.post(url, json=body, timeout=60).json() for body in bodies]
        assert [each["choices"][0]["token_ids"] for each in answers] == [e[0] for e in expected]
        assert d.prompt_tokens("local_compute") == len(PROMPTS)
        p.wait_until_empty()


@host
def test_the_emulator_keeps_the_rules_of_registered_memory():
    script = """
import mmap, ctypes, vllm_cairn_ascend_emulator
vllm_cairn_ascend_emulator.install()
from mooncake.engine import TransferEngine

assert TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == -1
engine, memory, step = TransferEngine(), mmap.mmap(-1, 260 << 21), 1 << 21
assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "ascend", "") == 0
start = -(-ctypes.addressof(ctypes.c_char.from_buffer(memory)) // step) * step
assert engine.register_memory(start + 4096, 4096) == -1
assert [engine.register_memory(start + n * step, 4096) for n in range(257)] == [0] * 256 + [-1]
peer = f"127.0.0.1:{engine.get_rpc_port()}"
assert engine.batch_transfer_sync_read(peer, [start], [start + step], [4096]) == 0
assert engine.batch_transfer_sync_read(peer, [start + 1], [start + step], [4096]) == -1
"""
    subprocess.run([sys.executable, "-c", script], check=True)
