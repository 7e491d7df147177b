"""The less common experts and recurrent layers beside the other features, on the device in use."""

import functools
import os
from unittest import mock

import pytest
import torch

if EMULATED := os.environ.get("CAIRN_DEVICE") == "ascend-emulator":
    import vllm_cairn_ascend_emulator

    vllm_cairn_ascend_emulator.install()  # Before anything imports vLLM.

from vllm_cairn_mamba import ops as mamba
from vllm_cairn_mla.attention import LatentAttention
from vllm_cairn_moe import _vllm as experts
from vllm_cairn_moe import ops as moe
from vllm_cairn_ports import _beam, _ergo, _zaya
from vllm_cairn_testkit.architectures import check_architecture
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.mechanisms import MECHANISMS, tiny_mechanism
from vllm_cairn_testkit.scripted import script
from vllm_cairn_testkit.transcripts import check_drafts, plain_transcript


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: tiny_mechanism(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("name", MECHANISMS)
def test_chunks_prefix_hits_and_preemption(model, name):
    assert check_architecture(*model(name))["graph_replays"]


@pytest.mark.parametrize("name", MECHANISMS)
def test_drafts_on_several_ranks(model, name, scripted):
    path, _ = model(name)
    layout = "TP2+PP2+EP" if name in ("qwen2_moe", "longcat_flash") else "TP2+PP2"
    check_drafts(path, script(plain_transcript(path), 3), **arguments_for(layout))


def changed(owner, name, change):
    """`change` gets the arguments as a list."""
    proper = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *given: proper(*change(list(given))))


FAULTS = {
    "qwen2_moe": lambda: changed(moe, "combine", lambda x: [*x[:3], None]),  # No shared expert.
    "nemotron_h": lambda: mock.patch.dict(experts._UNGATED, relu2_no_mul=lambda x: x.relu()),
    "longcat_flash": lambda: mock.patch.object(experts, "_PASSING", "none"),
    "lfm2": lambda: changed(mamba, "causal_conv1d", lambda x: [*x[:3], 0 * x[3], *x[4:]]),
    "olmo_hybrid": lambda: changed(mamba, "gates", lambda x: [*x[:3], 1.0]),
    # No rotated part of the key.
    "youtu": lambda: changed(LatentAttention, "forward", lambda x: [*x[:4], 0 * x[4]]),
    # The router forgets the layer before.
    "zaya": lambda: changed(
        _zaya._Router, "forward", lambda x: [*x[:2], {"router": torch.zeros(1)}]
    ),
    "ergo": lambda: mock.patch.object(_ergo._NormedExperts, "afterwards", lambda _, rows, __: rows),
    "beam": lambda: mock.patch.object(_beam, "_add_bias", lambda *given: given[-1]),
}


@pytest.mark.host
@pytest.mark.parametrize("name", MECHANISMS)
def test_a_planted_fault_fails(model, name):
    with FAULTS[name](), pytest.raises(AssertionError, match="alone"):
        check_architecture(*model(name), enforce_eager=True)
