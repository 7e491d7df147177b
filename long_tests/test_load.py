"""Real servers under mixed load, and under odd requests."""

import json
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.scraping import Scrape
from vllm_cairn_testkit.servers import server

SOAK = Path(__file__).parents[1] / "tools" / "soak.py"
SUFFIX = json.dumps({"method": "suffix", "num_speculative_tokens": 4})
LENGTH = 1024
FLAGS = [
    *("--dtype=float32", f"--max-model-len={LENGTH}", "--kv-cache-memory-bytes=30000000"),
    *("--enable-prefix-caching", "--max-num-seqs=64", "--speculative-config", SUFFIX),
]


def counter(running, name):
    lines = re.findall(
        rf"^vllm:{name}_total\S* (\S+)", httpx.get(f"{running.url}/metrics").text, re.M
    )
    return sum(map(float, lines))


@pytest.mark.parametrize(
    ("name", "requests", "stages"), [("qwen3_moe", 5000, 1), ("qwen3_5_text", 1000, 2)]
)
def test_a_soak(tmp_path, name, requests, stages):
    path, _ = tiny_architecture(tmp_path, name, max_position_embeddings=LENGTH)
    with server(path, *FLAGS, f"--pipeline-parallel-size={stages}") as running:
        running.wait_until_ready()
        where = f"--pid={running.process.pid}", f"--port={running.url.rpartition(':')[2]}"
        soak = subprocess.run([sys.executable, SOAK, *where, f"--requests={requests}"])
        assert soak.returncode == 0, running.output()[-5000:]
        assert counter(running, "prefix_cache_hits")
        assert counter(running, "spec_decode_num_accepted_tokens")
        assert Scrape.of(running.url).total("cairn_graph_replays_total") > 0
        assert "Traceback" not in running.output()


def odd_requests():
    floats = math.nan, math.inf, -math.inf, 1e308, -1e308, 5e-324, 1e-45, 0, -1, 2, "x"
    for key in [
        "temperature",
        "top_p",
        "min_p",
        "repetition_penalty",
        "presence_penalty",
        "frequency_penalty",
    ]:
        yield from ({key: value} for value in floats)
    yield from ({"logit_bias": {"5": value}} for value in floats)
    whole = 0, -1, -2, 257, 2**31, 2**63 - 1, 2**63, 10**30, -(2**63), 1.5
    for key in [
        "top_k",
        "seed",
        "max_tokens",
        "min_tokens",
        "logprobs",
        "prompt_logprobs",
        "n",
        "priority",
    ]:
        yield from ({key: value} for value in whole)
    for token in -1, 256, 257, 2**31, 2**64:
        yield from ({key: [token]} for key in ("prompt", "allowed_token_ids", "stop_token_ids"))
        yield {"logit_bias": {str(token): 5}}
    for length in LENGTH - 2, LENGTH - 1, LENGTH, LENGTH + 1, 100 * LENGTH:
        yield from ({"prompt": [9] * length, "max_tokens": count} for count in (1, 2, None))
    yield from ({"prompt": prompt} for prompt in ("", [], [[]], [""], None, "\0", "\ud800"))
    yield from (
        {"structured_outputs": constraint}
        for constraint in (
            *(
                {"regex": ""},
                {"regex": "("},
                {"regex": "a{100000}"},
                {"choice": []},
                {"choice": [""]},
            ),
            *({"json": {"enum": []}}, {"json": "{"}, {"grammar": "root ::= root"}, {}),
        )
    )
    yield from (
        {"allowed_token_ids": []},
        {"allowed_token_ids": [1] * 100000},
        {"allowed_token_ids": [256], "min_tokens": 3},
        {"allowed_token_ids": [64], "bad_words": ["a"]},
        {"allowed_token_ids": [64], "structured_outputs": {"regex": "b+"}},
        {"bad_words": ["a"], "structured_outputs": {"choice": ["a"]}},
        {"bad_words": [""]},
        {"bad_words": [str(number) for number in range(5000)]},
        {"bad_words": ["ab" * 5000]},
        {"stop": [""]},
        {"logit_bias": dict.fromkeys(map(str, range(257)), -100)},
        {"cache_salt": ""},
        {"cache_salt": "\ud800"},
        {"echo": True, "max_tokens": 0, "logprobs": 1},
        {"truncate_prompt_tokens": 0},
    )


def test_odd_requests_get_an_answer_or_a_4xx_and_harm_no_other(tmp_path):
    path, _ = tiny_architecture(tmp_path, "qwen3_moe", max_position_embeddings=LENGTH)
    plain = {"prompt": "a cairn", "max_tokens": 6}
    canary = plain | {"max_tokens": 20, "seed": 3, "ignore_eos": True}

    def post(body):
        headers = {"content-type": "application/json"}
        url, text = f"{running.url}/v1/completions", json.dumps(body)  # It writes NaN, too.
        return httpx.post(url, content=text, headers=headers, timeout=120)

    odd = list(odd_requests())
    with server(path, *FLAGS) as running, ThreadPoolExecutor(8) as pool:
        running.wait_until_ready()
        expected = post(canary).json()["choices"]
        responses = list(pool.map(post, (b for each in odd for b in (plain | each, canary))))
        assert httpx.get(f"{running.url}/health").is_success, running.output()[-8000:]
    statuses = [response.status_code for response in responses[::2]]
    print(len(odd), "odd requests:", {code: statuses.count(code) for code in set(statuses)})
    assert len(odd) >= 200
    pairs = zip(odd, responses[::2], strict=True)
    assert [(str(b)[:90], r.text[:120]) for b, r in pairs if r.status_code >= 500] == []
    assert all(response.json()["choices"] == expected for response in responses[1::2])
