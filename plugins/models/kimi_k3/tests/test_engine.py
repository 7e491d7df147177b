"""K3 as published, with MXFP4 experts, against Moonshot's model."""

import pytest

from vllm_cairn_testkit.architectures import check_architecture, check_states, tiny_architecture
from vllm_cairn_testkit.engines import portable_operations


@pytest.fixture(scope="module")
def k3(tmp_path_factory):
    return tiny_architecture(tmp_path_factory.mktemp("k3"), "kimi_k3", mxfp4=True)


def test_it_matches_moonshots_model(k3):
    counters = check_architecture(*k3)
    assert {"grouped_mxfp4", "mix_residuals", "situ", "recur"} <= set(counters["kernels"])
    assert "grouped_linear" not in counters["kernels"]
    assert portable_operations(counters) == []


def test_state_never_leaks(k3):
    check_states(*k3)
