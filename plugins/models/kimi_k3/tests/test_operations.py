"""The definitions and the CPU's kernels against plain formulas, in fp64."""

import pytest
import torch

from vllm_cairn_cpu._testing import IMPLEMENTATIONS, running_only
from vllm_cairn_kimi_k3 import ops

pytestmark = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)]
)


@pytest.fixture(params=IMPLEMENTATIONS, autouse=True)
def _implementation(request):
    torch.manual_seed(0)
    with running_only(request.param):
        yield


def close(actual, expected, tolerance):
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


def test_situ(dtype, tolerance):
    x = (5 * torch.randn(9, 2 * 37)).to(dtype)
    x[0, :3] = torch.tensor([300.0, -300.0, 1e-3])
    control, value = x.double().chunk(2, -1)
    opening = 4 * (control / 4).tanh() * control.sigmoid()
    close(ops.situ(x, 4, None), opening * value, tolerance)
    close(ops.situ(x, 4, 25), opening * 25 * (value / 25).tanh(), tolerance)


@pytest.mark.parametrize("entries", [0, 1, 8])
@pytest.mark.parametrize("updated", [False, True])
def test_mix_residuals(dtype, tolerance, entries, updated):
    bank, (running, update) = torch.randn(entries, 5, 37).to(dtype), torch.randn(2, 5, 37).to(dtype)
    probe = 0.3 * torch.randn(37)
    mixed, total = ops.mix_residuals(bank, running, update if updated else None, probe, 1e-3)
    assert torch.equal(total, running + update if updated else running)
    sums = torch.cat([bank, total[None]]).double()
    shares = (torch.rms_norm(sums, (37,), eps=1e-3) @ probe.double()).softmax(0)
    close(mixed, torch.einsum("et,etw->tw", shares, sums), tolerance)
