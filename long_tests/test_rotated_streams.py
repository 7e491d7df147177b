"""DeepSeek V4 and V4.1, whose several residual streams ModelSlim has rotated."""

import json
from functools import partial

import attrs
import pytest

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.drafts import check_draft_model, tiny_draft
from vllm_cairn_testkit.engines import engine, generate, refusal
from vllm_cairn_testkit.int8_checkpoints import DESCRIPTION
from vllm_cairn_testkit.int8_oracle import typical_error
from vllm_cairn_testkit.int8_preparation import rotated_streams_copy
from vllm_cairn_testkit.reference import TOLERANCE

ENGRAM = {
    "value_projection_rotated": True,
    "value_basis": "quarot_global",
    "key_and_gate_basis": "original",
    "runtime_delta_rotation": False,
}


@pytest.fixture(scope="module")
def v41(tmp_path_factory):
    return tiny_architecture(tmp_path_factory.mktemp("v41"), "deepseek_v41")


def with_engram(source, folder, declared):
    path = rotated_streams_copy(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"engram_rotation_config": declared}))
    return path


def test_every_draft_of_mtp_is_exact(tmp_path):
    model = tiny_architecture(tmp_path / "v4", "deepseek_v4")
    draft = tiny_draft(tmp_path / "mtp", "mtp", *model)
    target = rotated_streams_copy(draft.target, tmp_path / "rotated")
    check_draft_model(attrs.evolve(draft, target=target))


def test_engram_matches_its_keys_in_the_original_basis(v41, tmp_path):
    with engine(with_engram(v41[0], tmp_path, ENGRAM), tokenizer_mode="hf") as llm:
        assert typical_error(partial(generate, llm), v41[1]) < TOLERANCE


@pytest.mark.parametrize("declared", [None, ENGRAM | {"key_and_gate_basis": "quarot_global"}])
def test_another_basis_of_engram_is_refused(v41, tmp_path, declared):
    message = refusal(with_engram(v41[0], tmp_path, declared), tokenizer_mode="hf")
    assert "engram_rotation_config" in message


def test_engram_needs_the_matrix(v41, tmp_path):
    path = with_engram(v41[0], tmp_path, ENGRAM)
    (tmp_path / DESCRIPTION).unlink()
    assert "names the matrix" in refusal(path, tokenizer_mode="hf")
