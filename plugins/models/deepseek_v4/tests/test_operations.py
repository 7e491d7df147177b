"""Each build of the kernels against the definitions. `cairn check` has the same examples."""

from types import SimpleNamespace

import pytest
import torch

from vllm_cairn_cpu._testing import IMPLEMENTATIONS, running_only
from vllm_cairn_deepseek_v4 import cairn_examples
from vllm_cairn_testkit.devices import plain_device


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3), (torch.bfloat16, 2e-2)]
)
@pytest.mark.parametrize("example", cairn_examples(), ids=lambda e: f"{e.operation}, {e.case}")
def test_a_kernel(example, dtype, tolerance):
    device = plain_device(8, 512, 512)
    device.settings.vllm_config.model_config = SimpleNamespace(dtype=dtype, max_model_len=512)
    results = []
    for implementation in IMPLEMENTATIONS:
        torch.manual_seed(0)
        with running_only(implementation):
            results.append(example.prepare(device)().double())
    for result in results[1:]:
        assert (result - results[0]).abs().max() < tolerance * results[0].abs().max()
