"""W8A8 beside the other features, and under the command lines of vllm-ascend's tutorials."""

import functools
import re
import shlex
import urllib.request
from functools import partial

import pytest
import torch
from openai import OpenAI
from vllm import SamplingParams

from vllm_cairn_testkit.architectures import ARCHITECTURES, tiny_architecture
from vllm_cairn_testkit.drafts import tiny_draft
from vllm_cairn_testkit.engines import engine, engines, generate, statistics
from vllm_cairn_testkit.int8_checkpoints import (
    as_published,
    compressed_tensors_copy,
    modelslim_copy,
)
from vllm_cairn_testkit.int8_oracle import NOISE, layer_errors, typical_error
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.servers import server
from vllm_cairn_testkit.transcripts import CHUNKED, SHORT_PROMPTS

COMMANDS = {
    "qwen3": """--trust-remote-code --quantization ascend --distributed-executor-backend mp
        --tensor-parallel-size 2 --max-model-len 400 --max-num-batched-tokens 512
        --compilation-config '{"cudagraph_mode":"FULL_DECODE_ONLY"}'
        --gpu-memory-utilization 0.9""",
    "deepseek_v3": """--data-parallel-size 2 --tensor-parallel-size 2 --quantization ascend
        --seed 1024 --enable-expert-parallel --max-num-seqs 2 --max-model-len 400
        --max-num-batched-tokens 128 --trust-remote-code --no-enable-prefix-caching
        --gpu-memory-utilization 0.92
        --speculative-config '{"num_speculative_tokens":3,"method":"mtp"}'
        --compilation-config '{"cudagraph_mode":"FULL_DECODE_ONLY"}'""",
    "qwen3_5_text": """--data-parallel-size 1 --tensor-parallel-size 2 --seed 1024
        --quantization ascend --max-num-seqs 2 --max-model-len 400 --max-num-batched-tokens 128
        --trust-remote-code --gpu-memory-utilization 0.90 --no-enable-prefix-caching
        --speculative-config
        '{"method":"qwen3_5_mtp","num_speculative_tokens":3,"enforce_eager":true}'
        --compilation-config '{"cudagraph_mode":"FULL_DECODE_ONLY"}'
        --additional-config '{"enable_cpu_binding":true}'""",
}


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    @functools.cache
    def make(name, mtp=False):
        path, reference = tiny_architecture(tmp_path_factory.mktemp(name), name)
        if mtp:
            path = tiny_draft(tmp_path_factory.mktemp("mtp"), "mtp", path, reference).target
        return path, reference

    return make


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_is_quantized_while_loading(floats, name):
    path, reference = floats(name)
    with engine(path, **CHUNKED, **arguments_for("TP1"), quantization="w8a8") as llm:
        assert typical_error(partial(generate, llm), reference) < NOISE
        counters = statistics(llm)
    assert counters["kernels"]["int8_linear"].keys() == {"cpu"}
    assert counters["graph_replays"]
    assert "grouped_linear" not in counters["kernels"]


def test_the_limit_tells_a_wrong_model(floats):
    path, _ = floats("deepseek_v3")
    with engine(path, quantization="w8a8", enforce_eager=True) as llm:
        assert typical_error(partial(generate, llm), floats("deepseek_v2")[1]) > 3 * NOISE


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_text"])
def test_every_layer_on_two_ranks(floats, tmp_path, name):
    path = modelslim_copy(floats(name)[0], tmp_path)
    with engine(path, **CHUNKED, tensor_parallel_size=2, enforce_eager=True) as llm:
        errors = layer_errors(llm, path)
    assert len(errors) >= 16
    assert max(errors.values()) < 1e-5, errors


@pytest.mark.parametrize(
    ("name", "layout", "source"),
    [
        ("deepseek_v3", "PP2+TP2+SP+EP", "ascend"),
        ("deepseek_v3", "PP2+TP2+SP+EP", "w8a8"),
        ("deepseek_v3", "DP2+EP+A2A", "ascend"),
        ("deepseek_v3", "TP2+DCP2", "w8a8"),
        ("qwen3_5_moe_text", "TP2+SP", "w8a8"),
        ("qwen3_moe", "PCP2", "ascend"),
        ("qwen3_moe", "TP2+FC", "ascend"),
        ("qwen3_moe", "TP2+SP+FC", "w8a8"),
        ("kimi_k3", "TP2+SP+EP", "w8a8"),
    ],
)
def test_layouts_in_graphs(floats, tmp_path, name, layout, source):
    path, reference = floats(name)
    path = modelslim_copy(path, tmp_path) if source == "ascend" else path
    several = "DP" in layout
    arguments = CHUNKED | arguments_for(layout) | {"quantization": source}
    with (engines if several else engine)(path, **arguments) as started:
        ask = started.generate if several else partial(generate, started)
        assert typical_error(ask, reference) < NOISE
        ranks = started.statistics() if several else started.collective_rpc("cairn_statistics")
    assert all("int8_grouped_linear" in rank["kernels"] for rank in ranks)


@pytest.mark.parametrize("source", ["w8a8", "modelslim", "modelslim with a float draft"])
def test_drafts_change_nothing(floats, tmp_path, source):
    path, _ = floats("deepseek_v3", mtp=True)
    if source != "w8a8":
        left = "float" in source
        path = modelslim_copy(
            path,
            tmp_path,
            lambda layer: "FLOAT" if left and "layers.3." in layer else as_published(layer),
        )
    arguments = (
        CHUNKED | arguments_for("TP1") | ({"quantization": "w8a8"} if source == "w8a8" else {})
    )
    texts = []
    for spec in None, {"method": "mtp", "num_speculative_tokens": 3}:
        with engine(path, **arguments, speculative_config=spec) as llm:
            outputs = generate(llm, SHORT_PROMPTS, SamplingParams(max_tokens=14, temperature=0))
            texts.append([output.outputs[0].token_ids for output in outputs])
            counters = statistics(llm)
    assert texts[0] == texts[1]
    assert 0 < counters["drafts_accepted"] < counters["drafts_verified"]
    assert ("grouped_linear" in counters["kernels"]) == ("float" in source)


@pytest.mark.parametrize("device", ["cpu", "ascend-emulator"])
@pytest.mark.parametrize("name", COMMANDS)
def test_a_tutorials_command_line(floats, tiny_qwen3, tmp_path, name, device):
    dense = name == "qwen3"
    source, reference = (tiny_qwen3, Reference(tiny_qwen3)) if dense else floats(name, mtp=True)
    path = modelslim_copy(source, tmp_path)
    variables = {"CAIRN_DEVICE": device}
    with server(path, *shlex.split(COMMANDS[name]), environment=variables) as served:
        served.wait_until_ready()
        client, errors = OpenAI(base_url=f"{served.url}/v1", api_key="none"), []
        for prompt in SHORT_PROMPTS[2:]:
            choice = client.completions.create(
                model=path,
                prompt=prompt,
                max_tokens=10,
                temperature=0,
                logprobs=0,
                extra_body={"return_token_ids": True, "ignore_eos": True},
            ).choices[0]
            rows = reference.logprobs(prompt + choice.token_ids)[len(prompt) - 1 : -1]
            expected = rows[range(10), choice.token_ids]
            errors.append((expected - torch.tensor(choice.logprobs.token_logprobs)).abs())
        # The draft knows only the float model's texts, which rounding soon leaves after those.
        client.completions.create(model=path, prompt=SHORT_PROMPTS[:2], max_tokens=4, temperature=0)
        with urllib.request.urlopen(f"{served.url}/metrics") as reply:
            metrics = reply.read().decode()
        assert not re.search(r"No kernel takes this \w*int8", served.output())
    assert torch.cat(errors).median() < NOISE
    accepted = re.findall(r"^vllm:spec_decode_num_accepted_tokens_total\S* (\S+)", metrics, re.M)
    assert dense or sum(map(float, accepted)) > 0


def test_an_eagle_draft_with_a_quantized_checkpoint_of_its_own(tmp_path, tiny_llama):
    draft = tiny_draft(tmp_path / "float", "eagle", tiny_llama, Reference(tiny_llama))
    quantized = compressed_tensors_copy(draft.spec["model"], tmp_path / "int8")
    spec = draft.spec | {"model": quantized}
    with engine(tiny_llama, speculative_config=spec, enforce_eager=True) as llm:
        generate(llm, SHORT_PROMPTS, SamplingParams(max_tokens=14, temperature=0))
        counters = statistics(llm)
    assert "int8_linear" in counters["kernels"]
    assert counters["drafts_accepted"] > 0
