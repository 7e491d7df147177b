"""A request without a token to draw fails alone, and salts keep requests apart."""

import math
import os
import pickle
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams, envs
from vllm.exceptions import VLLMValidationError
from vllm.platforms import current_platform
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from vllm_cairn._adapter.platform import CairnPlatform
from vllm_cairn._adapter.scheduler import _mixed, around
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, refusal, statistics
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

        with pytest.raises(VLLMValidationError, match="finite values"):
            generate(llm, SOUND, params(logit_bias={1: math.nan}))
        with pytest.raises(VLLMValidationError, match="Name each token once"):
            generate(llm, SOUND, params(allowed_token_ids=[1] * 10**6))


def test_a_failed_request_leaves_no_nan_in_the_cache(poisoned):
    def is_finite(worker):
        planes = (plane for _, planes in worker._state.pages().values() for plane in planes)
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


class OwnScheduler(AsyncScheduler):
    def add_request(self, request):
        request.max_tokens = min(request.max_tokens, 5)  # To show that it is in use.
        super().add_request(request)


@pytest.mark.parametrize(
    ("scheduler", "length"), [(OwnScheduler, 5), ("vllm.v1.core.sched.scheduler.Scheduler", 24)]
)
def test_a_request_fails_alone_under_any_scheduler(poisoned, scheduler, length):
    with engine(poisoned, enforce_eager=True, scheduler_cls=scheduler) as llm:
        (alone,) = generate(llm, SOUND[:1], avoiding())
        beside, failed = generate(llm, [SOUND[0], [POISON]], avoiding())
    assert failed.outputs[0].finish_reason == "error"
    assert beside.outputs[0].token_ids == alone.outputs[0].token_ids
    assert len(alone.outputs[0].token_ids) == length


def test_a_mixed_scheduler_reaches_a_process_that_is_not_a_fork():
    mixed = around(
        "vllm.v1.core.sched.async_scheduler.AsyncScheduler",
        ["vllm_cairn_verify._scheduler:HoldingDrafts"],
    )
    _mixed.cache_clear()
    again = pickle.loads(b"cvllm_cairn._adapter.scheduler\n" + mixed.__name__.encode() + b"\n.")
    assert again.__bases__ == mixed.__bases__
    assert pickle.loads(pickle.dumps(again)) is again


@pytest.mark.parametrize(
    ("scheduler", "cause"),
    [("builtins.dict", "is not a subclass"), ("no.Such", "failed to import")],
)
def test_a_scheduler_that_could_not_end_a_request_is_refused(poisoned, scheduler, cause):
    assert f"--scheduler-cls {scheduler} {cause}" in refusal(poisoned, scheduler_cls=scheduler)


def test_a_filter_that_raises_fails_only_its_request(tiny_qwen3, install_plugin):
    install_plugin(
        "boost",
        """
        @hookimpl
        def cairn_logits_filters():
            from vllm_cairn.sampling import LogitsFilter

            class Boost(LogitsFilter):
                order = 250

                def wanted_by(self, params):
                    return params.extra_args["boost"] >= 0

                def apply(self, logits, draws, tokens):
                    for draw in draws:
                        logits[draw.index, draw.request.params.extra_args["boost"]] += 1

            return [Boost()]
        """,
    )
    asked = [
        params(extra_args={"boost": token}, logprob_token_ids=[7]) for token in (7, 999, "a", 7)
    ]
    with engine(tiny_qwen3, enforce_eager=True, logprobs_mode="processed_logits") as llm:
        (alone,) = generate(llm, SOUND[:1], asked[0])
        for faulty, error in zip(asked[1:3], ("IndexError", "TypeError"), strict=True):
            answers = generate(llm, SOUND[:1] * 3, [asked[0], faulty, asked[3]])
            before, failed, after = (each.outputs[0] for each in answers)
            assert (failed.finish_reason, error in failed.stop_reason) == ("error", True)
            for each in before, after:  # Boosted once, though the filter saw the first twice.
                expected = alone.outputs[0].logprobs[0][7].logprob
                assert each.logprobs[0][7].logprob == pytest.approx(expected, abs=1e-3)
                assert each.token_ids == alone.outputs[0].token_ids


@pytest.mark.parametrize(("given", "sent"), [({}, False), ({"VLLM_NO_USAGE_STATS": "0"}, True)])
def test_usage_statistics_are_only_for_those_who_ask(given, sent):
    with mock.patch.dict(os.environ):
        del os.environ["VLLM_NO_USAGE_STATS"]
        os.environ.update(given)
        CairnPlatform()
        assert envs.environment_variables["VLLM_NO_USAGE_STATS"]() is not sent


def test_no_request_reaches_past_a_table(tiny_qwen3, monkeypatch):
    """The server's own check goes by the largest vocabulary that its process has seen."""
    monkeypatch.setattr(type(current_platform), "_vocabulary", 10**6)
    beyond = [{"allowed_token_ids": [300]}, {"logit_bias": {300: 1}}, {"logprob_token_ids": [300]}]
    beyond += [{"allowed_token_ids": [-1]}, {"logit_bias": {-1: 1}}, {"logprob_token_ids": [-1]}]
    beyond += [{"prompt_logprob_token_ids": [[300]]}]
    with engine(tiny_qwen3, enforce_eager=True, skip_tokenizer_init=True) as llm:
        [alone] = generate(llm, SOUND[:1], params())
        for asked in beyond:
            with pytest.raises(VLLMValidationError):
                generate(llm, [[4, 5]], params(**asked))
        monkeypatch.setattr(llm.llm_engine.input_processor, "_validate_model_inputs", lambda *_: 0)
        large, negative, beside = generate(llm, [[4, 300], [-2, 4], SOUND[0]], params())
    assert "the token 300, which the model has no embedding for" in large.outputs[0].stop_reason
    assert "the token -2" in negative.outputs[0].stop_reason
    assert beside.outputs[0].token_ids == alone.outputs[0].token_ids
