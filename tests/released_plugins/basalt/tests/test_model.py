"""Real engines against the plain model, at every generated position."""

import pytest
from vllm_cairn_testkit.engines import engine
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import CRAMPED, errors_by_scenario
from vllm_cairn_testkit.transcripts import check_transcript

from plain_model import save_tiny


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return str(folder), Reference(save_tiny(folder))


def test_the_plugins_class_matches_the_plain_model(tiny):
    checkpoint, reference = tiny
    with engine(checkpoint, **CRAMPED) as llm:
        errors = errors_by_scenario(llm, reference)
        built_from = llm.apply_model(lambda model: type(model).__module__)
    assert all(error < TOLERANCE for error in errors.values()), errors
    assert built_from == ["vllm_cairn_basalt._model"]


@pytest.mark.parametrize("layout", ["PP2", "TP2"])
def test_two_ranks_answer_as_one_does(tiny, layout):
    checkpoint, _ = tiny
    workers = check_transcript(checkpoint, **arguments_for(layout))
    assert len(workers) == 2
