"""A request without a token to draw fails alone, and salts keep requests apart."""

import math

import pytest
import torch
import vllm
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.scenarios import random_prompt

POISON = 255
SUFFIX = {"method": "suffix", "num_speculative_tokens": 4}
SOUND = [random_prompt(20 + n, POISON, n) for n in range(3)]


def params(**given):
    return SamplingParams(max_tokens=24, ignore_eos=True, seed=0, **given)


def avoiding():
    return params(allowed_token_ids=list(range(POISON)))


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """One token's embedding is NaN."""
    folder = tmp_path_factory.mktemp("poisoned")
    tiny_checkpoint(folder, "qwen3")
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][POISON] = math.nan
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"speculative_config": SUFFIX, "pipeline_parallel_size": 2, "async_scheduling": False}],
    ids=["plain", "drafts in a pipeline"],
)
def test_a_request_without_a_token_fails_alone(poisoned, arguments):
    with engine(poisoned, num_gpu_blocks_override=20, **arguments) as llm:
        alone = [each.outputs[0].token_ids for each in generate(llm, SOUND, avoiding())]
        prompts = [[*SOUND[0], POISON, *SOUND[1]], [3], [4], *SOUND]
        walled = params(allowed_token_ids=[7], bad_words=["("])
        asked = [avoiding(), params(allowed_token_ids=[POISON]), walled, *[avoiding()] * 3]
        for _ in range(3):  # Until the others have had the blocks that are full of NaN.
            early, late, none, *others = (o.outputs[0] for o in generate(llm, prompts, asked))
            assert [each.token_ids for each in others] == alone
            assert [each.finish_reason for each in (early, late, none)] == ["error"] * 3
            assert [list(each.token_ids) for each in (early, late, none)] == [[], [POISON], []]
            assert "not finite" in early.stop_reason == late.stop_reason
            assert "leave no token" in none.stop_reason
        (counted,) = (m.value for m in llm.get_metrics() if m.name == "vllm:corrupted_requests")
        assert counted == 6

        takes_biases = "speculative_config" not in arguments or vllm.__version__ >= "0.35"
        cause = "finite values" if takes_biases else "with speculative decoding"
        with pytest.raises(VLLMValidationError, match=cause):
            generate(llm, SOUND, params(logit_bias={1: math.nan}))
        with pytest.raises(VLLMValidationError, match="Name each token once"):
            generate(llm, SOUND, params(allowed_token_ids=[1] * 258))


def test_a_failed_request_leaves_no_nan_in_the_cache(poisoned):
    def is_finite(worker):
        planes = (plane for _, planes in worker._rig.pages().values() for plane in planes)
        return all(plane[1:].view(torch.float32).isfinite().all() for plane in planes)

    with engine(poisoned, num_gpu_blocks_override=20, enforce_eager=True) as llm:
        (output,) = generate(llm, [[POISON, *SOUND[0], *SOUND[1]]], avoiding())
        assert output.outputs[0].finish_reason == "error"
        generate(llm, [[3]], avoiding())
        assert llm.collective_rpc(is_finite) == [True]


def test_salts_share_neither_blocks_nor_suffixes(tiny_qwen3):
    def ask(salt):
        before = statistics(llm)["drafts_accepted"]
        prompt = {"prompt_token_ids": random_prompt(40, 256, 0), "cache_salt": salt}
        (output,) = llm.generate(prompt, params(), use_tqdm=False)
        return bool(output.num_cached_tokens), statistics(llm)["drafts_accepted"] - before > 10

    with engine(tiny_qwen3, speculative_config=SUFFIX) as llm:
        shared = [ask(salt) for salt in ("a", "b", None, "a", None)]
    assert shared == [(False, False)] * 3 + [(True, True)] * 2
