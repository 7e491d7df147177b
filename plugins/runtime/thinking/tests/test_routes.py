"""Budgets through a server with a reasoning parser."""

import json
import string

import httpx
import pytest
from safetensors.torch import load_file, save_file

from vllm_cairn_testkit.checkpoints import byte_tokenizer, tiny_checkpoint
from vllm_cairn_testkit.servers import server

pytestmark = [pytest.mark.slow, pytest.mark.host]


def endless_thinker(folder):
    """Left to itself it says only letters, a token each."""
    sizes = {"vocab_size": 259, "max_position_embeddings": 2048, "tie_word_embeddings": False}
    path, tokenizer = tiny_checkpoint(folder, "llama", **sizes), byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }}{% endfor %}<think>"
    tokenizer.save_pretrained(folder)
    tensors, letters = (
        load_file(folder / "model.safetensors"),
        tokenizer.encode(string.ascii_letters),
    )
    tensors["lm_head.weight"][[token for token in range(259) if token not in letters]] = 0
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return path


def test_messages_and_chat(tmp_path):
    flags = ["--reasoning-parser", "deepseek_r1", "--served-model-name", "tiny"]
    flags += ["--reasoning-config", json.dumps({"reasoning_end_str": "...</think>"})]
    question = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    with server(endless_thinker(tmp_path), *flags, "--max-num-seqs", "2") as started:
        started.wait_until_ready()

        def post(route, **fields):
            reply = httpx.post(f"{started.url}/v1/{route}", json=question | fields, timeout=300)
            assert reply.status_code == 200, reply.text
            return reply.json()

        budget = {"type": "enabled", "budget_tokens": 1024}
        thought, answer = post("messages", max_tokens=1040, thinking=budget)["content"]
        (endless,) = post("messages", max_tokens=1040)["content"]
        (choice,) = post("chat/completions", max_tokens=20, thinking_token_budget=5)["choices"]
    assert thought["thinking"] == endless["thinking"][:1024] + "..."
    assert len(answer["text"]) == 1040 - 1024 - 4
    assert choice["message"]["reasoning"] == endless["thinking"][:5] + "..."
    assert len(choice["message"]["content"]) == 20 - 5 - 4
