"""Grammars and sampling on both cards, and what a steady decode step costs there."""

import copy
import functools
import json
from collections import Counter

import numpy as np
import pytest
import torch
import xgrammar
from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from vllm_cairn.ops import noise_keys
from vllm_cairn_ascend_emulator import counters
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.drafts import tiny_draft
from vllm_cairn_testkit.engines import engine, generate
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.scenarios import random_prompt

FP16_TOLERANCE = 0.03
SCHEMA = {
    "type": "object",
    "properties": {"name": {"enum": ["ada", "bob", "eve"]}, "known": {"type": "boolean"}},
    "required": ["name", "known"],
    "additionalProperties": False,
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def noise(seed, position, vocabulary):
    """That of `ops.gumbel_sample`, in plain 32-bit arithmetic."""
    bits = np.zeros(vocabulary, np.uint32)
    first, second = map(np.uint32, noise_keys(seed, position))
    for key in np.arange(vocabulary, dtype=np.uint32) + first, second:
        bits ^= key
        bits = (bits ^ bits >> 16) * np.uint32(0x21F0AAAD)
        bits = (bits ^ bits >> 15) * np.uint32(0x735A2D97)
        bits ^= bits >> 15
    return torch.from_numpy(-np.log(-np.log1p(-(bits + 0.5) / 2**32)))


def clear_choices(reference, output, params, matcher):
    """The oracle's tokens and the engine's, where fp16 cannot tip the choice."""
    prompt, tokens = output.prompt_token_ids, list(output.outputs[0].token_ids)
    rows, pairs = reference.logits(prompt + tokens)[len(prompt) - 1 : -1].clone(), []
    for position, (logits, token) in enumerate(zip(rows, tokens, strict=True), len(prompt)):
        if matcher:
            mask = xgrammar.allocate_token_bitmask(1, len(logits))
            matcher.fill_next_token_bitmask(mask)
            xgrammar.apply_token_bitmask_inplace(logits[None], mask)
            assert matcher.accept_token(token)
        for biased, bias in params.logit_bias.items():
            logits[biased] += bias
        best = (logits / params.temperature + noise(params.seed, position, len(logits))).topk(2)
        if best.values[0] - best.values[1] > 3 * FP16_TOLERANCE:
            pairs.append((int(best.indices[0]), token))
    assert len(pairs) > 0.7 * len(tokens)
    return zip(*pairs, strict=True)


@pytest.mark.parametrize("card", ["a2", "a3"])
def test_json_and_sampling_give_the_oracles_tokens(wide_heads, monkeypatch, card):
    monkeypatch.setenv("CAIRN_EMULATOR_CARD", card)
    tokenizer = AutoTokenizer.from_pretrained(wide_heads)
    no_blanks = dict.fromkeys(tokenizer.encode(" \t\r\n"), -100)  # JSON allows them without end.
    sampling = functools.partial(SamplingParams, temperature=0.8, logprobs=3, logit_bias=no_blanks)
    params = [
        sampling(seed=1, max_tokens=24, ignore_eos=True),
        sampling(seed=2, max_tokens=200, structured_outputs=StructuredOutputsParams(json=SCHEMA)),
    ]
    with engine(wide_heads, dtype="float16") as llm:
        free, bound = generate(llm, [[5, 6, 7], [8, 9]], params)

    reference = Reference(wide_heads)
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    grammar = xgrammar.GrammarCompiler(vocabulary).compile_json_schema(json.dumps(SCHEMA))
    for case in zip([free, bound], params, [None, xgrammar.GrammarMatcher(grammar)], strict=True):
        expected, drawn = clear_choices(reference, *case)
        assert drawn == expected
    assert list(json.loads(bound.outputs[0].text)) == ["name", "known"]
    assert reference.worst_error([free]) < FP16_TOLERANCE


def dense(folder):
    return tiny_checkpoint(folder, "qwen3", head_dim=64, max_position_embeddings=8192), {}


def hybrid(folder):
    sizes = {"head_dim": 64, "max_position_embeddings": 8192}
    path, reference = tiny_architecture(folder / "target", "qwen3_5_text", **sizes)
    draft = tiny_draft(folder / "draft", "mtp", path, reference)
    return draft.target, {"speculative_config": draft.spec, "enable_prefix_caching": True}


def steady_costs(model, **arguments):
    """Those of eight steps that cross the edge of a block, with every kind of sampling."""
    kinds = [
        {"top_k": 5, "top_p": 0.9, "min_p": 0.01, "logprobs": 2, "repetition_penalty": 1.2},
        {"bad_words": ["ab"], "min_tokens": 50, "stop_token_ids": [200], "frequency_penalty": 1},
        {"allowed_token_ids": [1, 2, 3], "logit_bias": {3: 1}},
    ]
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4, 12]}
    with engine(
        model, dtype="float16", max_num_batched_tokens=1024, compilation_config=graphs, **arguments
    ) as llm:
        core = llm.llm_engine
        length = core.vllm_config.cache_config.block_size - 8
        for seed, kind in enumerate(kinds):
            params = SamplingParams(
                temperature=0.8, seed=seed, max_tokens=60, ignore_eos=True, **kind
            )
            prompt = {"prompt_token_ids": random_prompt(length, 256, seed)}
            core.add_request(str(seed), prompt, params)
        for _ in range(4):
            core.step()
        before = counters()
        assert all(len(core.step()) == len(kinds) for _ in range(8))
        return {kind: Counter(now) - Counter(before[kind]) for kind, now in counters().items()}


@pytest.mark.parametrize(
    ("make", "card"), [(dense, "a2"), slow(dense, "a3"), slow(hybrid, "a2"), slow(hybrid, "a3")]
)
def test_a_steady_step_spares_the_aicpu_and_the_host_and_copies_no_cache(
    tmp_path, monkeypatch, make, card
):
    monkeypatch.setenv("CAIRN_EMULATOR_CARD", card)
    model, arguments = make(tmp_path)
    small, large = (
        steady_costs(model, **sizes, **copy.deepcopy(arguments))
        for sizes in (
            {"kv_cache_memory_bytes": 32 << 20, "max_model_len": 512, "max_num_seqs": 12},
            {"kv_cache_memory_bytes": 512 << 20, "max_model_len": 8192, "max_num_seqs": 160},
        )
    )
    for costs in small, large:
        assert (costs["aicpu"], costs["fallbacks"]) == ({}, {})
        assert costs["waits"] == {"Event.synchronize": 8}
    assert large["copies"] == small["copies"]
