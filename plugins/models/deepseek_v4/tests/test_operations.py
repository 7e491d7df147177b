"""Each build of the kernels against the definitions. `cairn check` has the same examples."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from vllm_cairn_cpu._testing import IMPLEMENTATIONS, running_only
from vllm_cairn_deepseek_v4 import cairn_examples, ops
from vllm_cairn_moe import ops as moe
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


def test_the_gate_makes_no_wider_copy_of_its_input():
    x = torch.linspace(-20, 20, 64).bfloat16().view(2, 32)
    with mock.patch.object(moe, "act_and_mul", wraps=moe.act_and_mul) as activate:
        gated = ops.limited_gate(x, 10.0)
    assert activate.call_args.args[0].dtype is torch.bfloat16
    control, value = x.float().chunk(2, dim=1)
    expected = torch.nn.functional.silu(control.clamp(max=10)) * value.clamp(-10, 10)
    torch.testing.assert_close(gated, expected.bfloat16())
