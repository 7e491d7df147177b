"""The definitions and the CPU's kernels, against the format's table of values."""

import pytest
import torch

from vllm_cairn_cpu._testing import IMPLEMENTATIONS, running_only
from vllm_cairn_mxfp4 import ops

MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
# Of the largest output: the rounding of fp32 sums, or else of the result.
SHARES = {torch.float32: 2e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}


@pytest.fixture(params=IMPLEMENTATIONS, autouse=True)
def implementation(request):
    torch.manual_seed(0)
    with running_only(request.param):
        yield


@pytest.fixture(params=SHARES, ids=str)
def dtype(request):
    return request.param


def weight_and_matrix(dtype, *shape):
    codes, scales = (
        torch.randint(16, shape),
        torch.randint(119, 124, (*shape[:-1], shape[-1] // 32)),
    )
    values = torch.cat([MAGNITUDES, -MAGNITUDES])[codes]
    stored = (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), scales.byte()
    weight = ops.pack_mxfp4(ops.Mxfp4(*stored, *shape[-2:], dtype))
    return weight, values * 2.0 ** (scales.repeat_interleave(32, -1) - 127)


def assert_close(got, expected):
    assert (got.double() - expected).abs().max() <= SHARES[got.dtype] * expected.abs().max()


@pytest.mark.parametrize(("rows", "columns"), [(1, 32), (129, 576)])
def test_products(dtype, rows, columns):
    weight, matrix = weight_and_matrix(dtype, rows, columns)
    x, bias = torch.randn(2, 20, columns).to(dtype), torch.randn(rows).to(dtype)
    assert_close(ops.mxfp4_linear(x, weight, bias), x.double() @ matrix.T + bias)


def test_experts(dtype):
    weight, matrices = weight_and_matrix(dtype, 4, 70, 160)
    counts, x = [1, 0, 40, 2], torch.randn(45, 160).to(dtype)
    expected = [rows.double() @ m.T for rows, m in zip(x[:43].split(counts), matrices, strict=True)]
    assert_close(ops.grouped_mxfp4(x, weight, torch.tensor(counts))[:43], torch.cat(expected))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS[1:], indirect=True)
def test_a_token_does_not_depend_on_its_batch(dtype):
    weight, _ = weight_and_matrix(dtype, 200, 576)
    x = torch.randn(30, 576).to(dtype)
    whole = ops.mxfp4_linear(x, weight, None)
    for count in range(1, 14):
        assert torch.equal(ops.mxfp4_linear(x[:count], weight, None), whole[:count])
