"""Embeddings, images, adapters, sleep and transfers, through the routes of real servers."""

import base64
import io
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import requests
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from vllm_cairn_testkit.adapters import tiny_adapter
from vllm_cairn_testkit.images import picture, tiny_seeing
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.servers import server

TEXTS = [
    "A cairn is a pile of stones that marks a path.",
    "Hi",
    "Ein Steinmännchen weist den Weg. 石塚は道しるべです。",
    "The trail climbs through the forest, and then crosses a wide field of rocks. " * 12,
]
SMALL = "--dtype", "float32", "--kv-cache-memory-bytes", str(256 << 20), "--max-num-seqs", "8"


def post(served, route, status=200, **body):
    reply = requests.post(f"{served.url}/{route}", json=body, timeout=300)
    assert reply.status_code == status or (status != 200 and not reply.ok), reply.text
    return reply.json() if "json" in reply.headers.get("content-type", "") else reply.text


def greedy(served, prompt, status=200, **more):
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
    return post(served, "v1/completions", status, **body | {"ignore_eos": True} | more)


def tokens_of(reply):
    return reply["choices"][0]["token_ids"]


def is_greedy(reference, prompt, tokens):
    return reference.logits(prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist() == tokens


@pytest.mark.parametrize(
    ("name", "pool", "flags"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", lambda states: states.mean(0), ()),
        (
            "FacebookAI/xlm-roberta-base",
            lambda states: states[0],
            ("--hf-overrides", '{"architectures": ["XLMRobertaModel"]}'),
        ),
    ],
    ids=["minilm", "xlm-roberta"],
)
@torch.no_grad()
def test_embeddings(name, pool, flags):
    with server(name, *SMALL, *flags) as served:
        served.wait_until_ready()
        found = post(served, "v1/embeddings", input=TEXTS)["data"]
        ranked = post(served, "rerank", query=TEXTS[0], documents=TEXTS)["results"]
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    states = (model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in TEXTS)
    expected = torch.stack([pool(each) for each in states]).double()
    cosines = torch.cosine_similarity(torch.tensor([x["embedding"] for x in found]), expected)
    print(name, "1 - cosine:", 1 - float(cosines.min()))
    assert cosines.min() > 0.9999
    # xlm-roberta-base gives all texts nearly one direction, so a cosine alone would show little.
    unit = expected / expected.norm(dim=1, keepdim=True)
    assert (torch.tensor([x["embedding"] for x in found]) - unit).abs().max() < 1e-5
    for each in ranked:
        assert each["relevance_score"] == pytest.approx(
            float(unit[0] @ unit[each["index"]]), abs=1e-5
        )


@torch.no_grad()
def test_reranking():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is a cairn?"
    with server(name, *SMALL) as served:
        served.wait_until_ready()
        ranked = post(served, "rerank", query=query, documents=TEXTS)["results"]
    pairs = AutoTokenizer.from_pretrained(name)(
        [query] * 4, TEXTS, padding=True, return_tensors="pt"
    )
    expected = AutoModelForSequenceClassification.from_pretrained(name)(**pairs).logits[:, 0]
    assert [each["index"] for each in ranked] == expected.argsort(descending=True).tolist()
    errors = [abs(each["relevance_score"] - expected[each["index"]]) for each in ranked]
    print("largest error in a score:", max(errors))
    assert max(errors) < 1e-3


def test_a_corrupt_image_fails_its_own_request(tmp_path):
    model, whole = tiny_seeing(tmp_path, "qwen3_5"), io.BytesIO()
    picture(48, 48).save(whole, "png")
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"

    def look(data, status):
        url = {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}
        message = {"role": "user", "content": [{"type": "image_url", "image_url": url}]}
        body = {"messages": [message], "max_tokens": 40, "temperature": 0, "ignore_eos": True}
        return post(served, "v1/chat/completions", status, **body, return_token_ids=True)

    flags = "--chat-template", template, "--max-model-len", "256", "--enforce-eager"
    with server(model.path, *SMALL, *flags) as served, ThreadPoolExecutor() as clients:
        served.wait_until_ready()
        expected = tokens_of(look(data := whole.getvalue(), 200))
        good, *bad = clients.map(look, [data, data[:900], b"no image"], [200, 400, 400])
    assert tokens_of(good) == expected
    assert [reply["error"]["code"] for reply in bad] == [400, 400]


def test_adapters_and_sleep(tiny_llama, tiny_qwen3, tmp_path):
    adapter, oracle = tiny_adapter(tmp_path / "own", tiny_llama, 1)
    foreign, _ = tiny_adapter(tmp_path / "foreign", tiny_qwen3, 2)
    prompt = random_prompt(20, 256, 0)
    environment = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    flags = "--enable-lora", "--enable-sleep-mode"
    with server(tiny_llama, *SMALL, *flags, environment=environment) as served:
        served.wait_until_ready()
        post(served, "v1/load_lora_adapter", lora_name="own", lora_path=adapter.lora_path)
        reply = post(
            served, "v1/load_lora_adapter", 400, lora_name="x", lora_path=foreign.lora_path
        )
        assert "is refused" in reply["error"]["message"]
        assert is_greedy(oracle, prompt, expected := tokens_of(greedy(served, prompt, model="own")))

        post(served, "sleep?level=2")
        post(served, "wake_up?tags=weights")
        post(served, "collective_rpc", method="reload_weights")
        post(served, "wake_up?tags=kv_cache")
        assert tokens_of(greedy(served, prompt, model="own")) == expected

        post(served, "v1/unload_lora_adapter", lora_name="own")
        greedy(served, prompt, 404, model="own")
        assert is_greedy(Reference(tiny_llama), prompt, tokens_of(greedy(served, prompt)))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def prompt_tokens(served, source):
    metrics = requests.get(f"{served.url}/metrics", timeout=60).text
    return float(re.search(rf'prompt_tokens_by_source_total{{.*"{source}".*}} (\S+)', metrics)[1])


def nixl(model, role, *more):
    config = f'{{"kv_connector": "NixlConnector", "kv_role": "{role}", '
    config += '"kv_load_failure_policy": "recompute", "kv_connector_extra_config": {"timeout": 5}}'
    local = {"UCX_NET_DEVICES": "lo", "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
    local["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
    flags = "--kv-transfer-config", config, "--additional-config", '{"cpu_threads": 1}'
    return server(model, *SMALL, *flags, *more, environment=local)


def prefilled(prefill, prompt):
    remote = {"do_remote_decode": True}
    return greedy(prefill, prompt, max_tokens=1, kv_transfer_params=remote)["kv_transfer_params"]


def test_a_prefill_server_and_a_decode_server_through_nixl(tiny_qwen3):
    reference, prompts = Reference(tiny_qwen3), [random_prompt(n, 256, n) for n in (100, 77, 90)]
    with nixl(tiny_qwen3, "kv_consumer") as decode, ExitStack() as running:
        prefill = running.enter_context(nixl(tiny_qwen3, "kv_producer"))
        prefill.wait_until_ready()
        decode.wait_until_ready()
        for prompt in prompts[:2]:
            tokens = tokens_of(
                greedy(decode, prompt, kv_transfer_params=prefilled(prefill, prompt))
            )
            assert tokens == tokens_of(greedy(prefill, prompt))
            assert is_greedy(reference, prompt, tokens)
        sources = [prompt_tokens(decode, s) for s in ("external_kv_transfer", "local_compute")]
        print("the decode server's prompt tokens, transferred and computed:", sources)
        assert sources[0] >= 175
        assert sources[1] <= 2
        for partial in {}, {"remote_block_ids": [[1]]}:
            body = {
                "prompt": prompts[2],
                "kv_transfer_params": {"do_remote_prefill": True, **partial},
            }
            answer = requests.post(f"{decode.url}/v1/completions", json=body)
            assert (answer.status_code, "remote_host" in answer.text) == (400, True)

        lost = prefilled(prefill, prompts[2])
        running.close()
        tokens = tokens_of(greedy(decode, prompts[2], kv_transfer_params=lost))
        assert is_greedy(reference, prompts[2], tokens)


def test_servers_whose_blocks_differ_transfer_nothing(tiny_qwen3):
    prompt = random_prompt(100, 256, 0)
    with (
        nixl(tiny_qwen3, "kv_producer") as prefill,
        nixl(tiny_qwen3, "kv_consumer", "--block-size", "64") as decode,
    ):
        prefill.wait_until_ready()
        decode.wait_until_ready()
        tokens = tokens_of(greedy(decode, prompt, kv_transfer_params=prefilled(prefill, prompt)))
        assert "differ in their block size" in decode.output()
    assert is_greedy(Reference(tiny_qwen3), prompt, tokens)
