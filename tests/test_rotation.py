"""A target whose hidden states ModelSlim has rotated. The long tests have every kind of draft."""

import json
from pathlib import Path

import attrs
import pytest
import torch
from safetensors.torch import save_file

from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.drafts import check_draft_model, tiny_draft
from vllm_cairn_testkit.engines import refusal
from vllm_cairn_testkit.int8_checkpoints import DESCRIPTION
from vllm_cairn_testkit.int8_preparation import ROTATION, rotated_copy
from vllm_cairn_testkit.reference import Reference


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    """It reads the last hidden state, and borrows both tables."""
    target = tiny_checkpoint(tmp_path_factory.mktemp("target"), "llama")
    return tiny_draft(tmp_path_factory.mktemp("draft"), "eagle", target, Reference(target))


def test_a_draft_gives_the_logits_that_it_gave_before(draft, tmp_path):
    target = rotated_copy(draft.target, tmp_path, final_norm=True)
    check_draft_model(attrs.evolve(draft, target=target))


@pytest.mark.parametrize(
    ("arguments", "what"),
    [
        ({"enable_lora": True}, "--enable-lora"),
        ({"enable_prompt_embeds": True}, "--enable-prompt-embeds"),
        ({"runner": "pooling", "convert": "embed"}, "Pooling"),
    ],
)
def test_what_cannot_follow_is_refused(draft, tmp_path, arguments, what):
    message = refusal(rotated_copy(draft.target, tmp_path), **arguments)
    assert all(part in message for part in (what, "QuaRot", DESCRIPTION)), message


def without_its_entry(folder: Path):
    entries = json.loads((folder / DESCRIPTION).read_text())
    (folder / DESCRIPTION).write_text(json.dumps(entries | {"optional": {}}))


def with_matrix(matrix):
    return lambda folder: save_file({"global_rotation": matrix}, folder / ROTATION)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / ROTATION).unlink(), "cannot be read"),
        (lambda folder: (folder / "rot.safetensors").unlink(), "no weights file has rot.weight"),
        (with_matrix(torch.eye(32)), "64 channels"),
        (with_matrix(2 * torch.eye(64)), "is no rotation"),
        (without_its_entry, "lacks the matrix"),
    ],
)
def test_a_draft_needs_the_whole_rotation(draft, tmp_path, damage, cause):
    target = rotated_copy(draft.target, tmp_path, final_norm=True)
    damage(tmp_path)
    message = refusal(target, speculative_config=dict(draft.spec))
    assert all(part in message for part in (target, cause)), message
