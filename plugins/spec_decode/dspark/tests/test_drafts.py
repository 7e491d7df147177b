"""Each format of draft, against speculators."""

import json

import pytest

from vllm_cairn_testkit.drafts import check_draft_model, tiny_draft
from vllm_cairn_testkit.engines import refusal
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.transcripts import check_drafts

OTHERS = "dspark_deepspec", "dspark_mla", "dflash", "dflash_zlab"


@pytest.fixture(scope="module")
def dspark(tmp_path_factory, tiny_qwen3):
    return tiny_draft(tmp_path_factory.mktemp("draft"), "dspark", tiny_qwen3, Reference(tiny_qwen3))


def test_the_answers_and_the_draft_logits(dspark):
    check_draft_model(dspark)


@pytest.mark.slow
@pytest.mark.parametrize("kind", OTHERS)
def test_another_format(tmp_path, tiny_qwen3, kind):
    check_draft_model(tiny_draft(tmp_path, kind, tiny_qwen3, Reference(tiny_qwen3)))


def test_adaptive_verification_runs_fewer_drafts_and_more_of_them_stand(dspark, monkeypatch):
    # A fixed cost and as much again for eight tokens, in place of the measured curve.
    monkeypatch.setattr("vllm_cairn_verify._budget._time_step", lambda parts, size: 8.0 + size)
    every = check_drafts(dspark.target, dspark.spec)
    chosen = check_drafts(dspark.target, dspark.spec | {"enable_adaptive_verification": True})
    assert chosen["drafts_verified"] < every["drafts_verified"]
    rates = [each["drafts_accepted"] / each["drafts_verified"] for each in (every, chosen)]
    assert rates[1] > rates[0]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"aux_hidden_state_layer_ids": [1, 9]}, "[1, 9]"),
        ({"markov_head_type": "rnn"}, "rnn Markov head"),
        ({"markov_rank": 8}, "confidence_head.proj.weight"),
    ],
)
def test_a_draft_that_does_not_fit(dspark, tmp_path, change, named):
    source = dspark.spec["model"]
    (tmp_path / "model.safetensors").symlink_to(f"{source}/model.safetensors")
    config = json.loads((tmp_path / source / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    assert named in refusal(
        dspark.target, speculative_config=dspark.spec | {"model": str(tmp_path)}
    )
