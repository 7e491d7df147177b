"""`vllm serve`, driven by the OpenAI client."""

import json
import re
import time
import urllib.request

import openai
import pytest

from vllm_cairn_testkit.servers import server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def running():
    with server(MODEL) as started:
        started.wait_until_ready()
        yield started


@pytest.fixture
def chat(running):
    with openai.OpenAI(base_url=f"{running.url}/v1", api_key="none", max_retries=0) as client:
        defaults = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 24}
        yield lambda **given: client.chat.completions.create(**(defaults | given))


def test_a_healthy_start_says_what_is_in_use_and_claims_nothing_else(running):
    output = running.output()
    (line,) = re.findall(r"Cairn [\d.]+ on .*", output)
    assert re.search(r"on cpu \(\w+, \d+ threads?\); plugins: .*cpu .*graphs .*paged ", line)
    assert not re.search("ascend|kimi|lora|mamba|sleep|variants|w8a8", line)
    assert re.search(r"Captured \d+ graphs in [\d.]+ s\.$", output, re.MULTILINE)
    assert not re.search("compilation: |custom fusions|CUDA runtime", output)
    assert "Traceback" not in output
    assert "ERROR" not in output


def test_chat_and_streaming_agree(chat):
    answer = chat().choices[0].message.content
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(stream=True)]
    assert "Paris" in answer
    assert len(pieces) > 3
    assert "".join(pieces) == answer


def test_json_schema(chat):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}, "is_capital": {"type": "boolean"}},
        "required": ["city", "is_capital"],
        "additionalProperties": False,
    }
    reply = chat(
        max_tokens=100,
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    )
    answer = json.loads(reply.choices[0].message.content)
    assert answer["city"] in ("Paris", "Rome")
    assert isinstance(answer["is_capital"], bool)


def test_a_refused_parameter_is_a_bad_request(chat):
    with pytest.raises(openai.BadRequestError, match="thinking_token_budget"):
        chat(extra_body={"thinking_token_budget": 4})
    assert "Paris" in chat().choices[0].message.content


def test_a_client_that_leaves_is_aborted(running, chat):
    def generated():
        with urllib.request.urlopen(f"{running.url}/metrics") as reply:
            return re.findall(r"generation_tokens_total\S* (\S+)", reply.read().decode())

    with chat(stream=True, max_tokens=8000, extra_body={"ignore_eos": True}) as stream:
        next(stream), next(stream)
    assert "Paris" in chat().choices[0].message.content
    settled = generated()
    time.sleep(1)
    assert settled
    assert generated() == settled
