"""The definitions and the CPU's kernels against plain formulas, in fp64."""

import pytest
import torch

from vllm_cairn_cpu._testing import IMPLEMENTATIONS, running_only
from vllm_cairn_kimi_k3 import ops

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()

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


@pytest.mark.parametrize(("rows", "columns"), [(1, 32), (70, 160)])
def test_mxfp4_experts(dtype, tolerance, rows, columns):
    codes, scales = (
        torch.randint(16, (4, rows, columns)),
        torch.randint(119, 124, (4, rows, columns // 32)),
    )
    matrices = E2M1[codes] * 2.0 ** (scales.repeat_interleave(32, -1) - 127)
    stored = ops.Mxfp4(
        (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), scales.byte(), rows, columns
    )
    counts = [1, 0, 40, 2]
    x = torch.randn(sum(counts), columns).to(dtype)
    expected = [part.double() @ m.T for part, m in zip(x.split(counts), matrices, strict=True)]
    result = ops.grouped_mxfp4(x, ops.pack_mxfp4(stored), torch.tensor(counts))
    close(result, torch.cat(expected), tolerance)
