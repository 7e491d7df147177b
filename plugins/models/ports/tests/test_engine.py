"""The classes of this package against transformers."""

import pytest

from vllm_cairn_testkit.architectures import check_architecture
from vllm_cairn_testkit.mechanisms import tiny_mechanism


@pytest.mark.parametrize(
    ("model", "evidence"), [("zaya", "causal_conv1d"), ("ergo", "add_by_expert")]
)
def test_a_model(tmp_path, model, evidence):
    assert check_architecture(*tiny_mechanism(tmp_path, model))["kernels"][evidence]
