"""The rounding of float weights, by its definition and by the CPU's kernels."""

import pytest
import torch

from vllm_cairn.kernels import install_kernels, kernel_calls
from vllm_cairn_cpu._kernels import kernels_of
from vllm_cairn_cpu._testing import IMPLEMENTATIONS, load
from vllm_cairn_w4a8 import ops


@pytest.fixture(params=IMPLEMENTATIONS, autouse=True)
def implementation(request):
    torch.manual_seed(0)
    is_native = request.param != "definition"
    install_kernels(kernels_of(load(request.param)) if is_native else [])
    yield
    assert bool(kernel_calls()) == is_native
    install_kernels([])


def test_rounding_passes_each_error_on():
    values, passing = torch.randn(3, 64, 37), (torch.randn(3, 64, 64) / 8).tril(-1)
    values[0, :, 5] = 0
    codes, scales = ops.round_to_int4(values, passing)
    assert torch.equal(codes, codes.round().clamp(-8, 7))
    assert torch.equal(scales, scales.bfloat16().float())
    steps = scales.repeat_interleave(32, 1).double()
    errors = torch.linalg.solve(passing.double() + torch.eye(64), values - codes * steps)
    is_inside = (codes > -8) & (codes < 7)
    assert (errors.abs() <= 0.501 * steps.abs())[is_inside].all()
    assert not codes[0, :, 5].any()


def test_the_scales_beat_that_of_the_peak():
    groups = torch.randn(8, 2, 32, 100)
    codes, scales = ops.round_to_int4(groups.flatten(1, 2), torch.zeros(8, 64, 64))
    found = codes.view_as(groups) * scales[:, :, None]
    step = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
    by_peak = (groups / step).round().clamp(-8, 7) * step
    assert (found - groups).norm() < 0.98 * (by_peak - groups).norm()
