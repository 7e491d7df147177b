"""Every kind of draft on a target whose hidden states ModelSlim has rotated."""

import functools
import logging
from functools import partial

import attrs
import pytest
import torch

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.drafts import (
    check_draft_model,
    recorded_drafting,
    tiny_draft,
    worst_logit_error,
)
from vllm_cairn_testkit.engines import engine, generate, refusal
from vllm_cairn_testkit.int8_checkpoints import DESCRIPTION, modelslim_copy
from vllm_cairn_testkit.int8_oracle import typical_error
from vllm_cairn_testkit.int8_preparation import declare_rotation, rotated_copy
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.transcripts import check_drafts, plain_transcript


@pytest.fixture(scope="module")
def draft(tmp_path_factory, tiny_qwen3):
    """Each is trained on the model before its rotation."""

    @functools.cache
    def make(kind):
        model = tiny_qwen3, Reference(tiny_qwen3)
        if kind == "mtp":
            model = tiny_architecture(tmp_path_factory.mktemp("deepseek"), "deepseek_v3")
        return tiny_draft(tmp_path_factory.mktemp(kind), kind, *model)

    return make


def rotated(draft, folder, final_norm=False):
    return attrs.evolve(draft, target=rotated_copy(draft.target, folder, final_norm))


@pytest.mark.parametrize(
    ("kind", "final_norm"),
    [
        ("eagle3", False),
        ("dflash", False),
        ("dspark", False),
        ("draft_model", False),
        # These borrow the head, into which that norm went.
        ("dflash_zlab", True),
        ("dspark_deepspec", True),
    ],
)
def test_the_logits_are_those_on_the_original_model(draft, tmp_path, kind, final_norm):
    check_draft_model(rotated(draft(kind), tmp_path, final_norm))


def test_an_undeclared_rotation_would_be_seen(draft, tmp_path):
    tiny = rotated(draft("eagle3"), tmp_path)
    (tmp_path / DESCRIPTION).unlink()
    with pytest.raises(AssertionError):
        check_draft_model(tiny)


def test_a_borrowed_head_without_the_final_norm(draft, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    tiny = draft("dflash_zlab")
    before = check_drafts(tiny.target, tiny.spec)["drafts_accepted"]
    after = check_drafts(rotated(tiny, tmp_path).target, tiny.spec)["drafts_accepted"]
    assert "borrows the model's head" in caplog.text
    assert after > 0.7 * before


def test_the_first_draft_of_mtp_is_exact(draft, tmp_path):
    """Its own last norm went into its head, so the state that it passes on lacks those weights."""
    tiny = rotated(draft("mtp"), tmp_path, final_norm=True)
    plain_transcript(tiny.target)
    with recorded_drafting() as records:
        check_drafts(tiny.target, tiny.spec)
    firsts = [(text, drafts[:1], rows[:1]) for text, drafts, rows in records[::6]]
    assert worst_logit_error(tiny, firsts) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "layout", "final_norm"),
    [
        ("eagle3", "PP2+TP2", False),
        ("dflash_zlab", "PP2+TP2", True),
        ("dspark", "TP2+SP", False),
        ("mtp", "PP2+TP2", True),
        ("mtp", "TP1", False),
    ],
)
def test_as_many_drafts_stand_in_a_layout(draft, tmp_path, kind, layout, final_norm):
    tiny = draft(kind)
    before = check_drafts(tiny.target, tiny.spec)["drafts_accepted"]
    target, arguments = rotated(tiny, tmp_path, final_norm).target, arguments_for(layout)
    after = check_drafts(target, tiny.spec, **arguments)["drafts_accepted"]
    assert after >= (0.7 if kind == "mtp" else 0.9) * before


def test_the_rotated_model_is_the_same_model(tiny_qwen3, tmp_path):
    with engine(rotated_copy(tiny_qwen3, tmp_path), enforce_eager=True) as llm:
        assert typical_error(partial(generate, llm), Reference(tiny_qwen3)) < TOLERANCE


def test_a_draft_with_another_rotation_is_refused(draft, tmp_path):
    tiny = rotated(draft("eagle3"), tmp_path / "target")
    other = modelslim_copy(tiny.spec["model"], tmp_path / "draft", lambda _: "FLOAT")
    declare_rotation(tmp_path / "draft", torch.eye(64))
    message = refusal(tiny.target, speculative_config=tiny.spec | {"model": other})
    assert all(part in message for part in (other, tiny.target, "not like")), message
