"""The definitions and the CPU's kernels, against integer arithmetic."""

import pytest
import torch

from vllm_cairn_cpu._testing import IMPLEMENTATIONS, running_only
from vllm_cairn_w4a8 import ops

# Of the largest output: the rounding of fp32 sums, or else of the result.
SHARES = {torch.float32: 2e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}
# Rows, columns and group: by channel, with a short last group, and with whole ones.
SHAPES = [(1, 2, 2), (70, 70, 70), (129, 576, 128), (33, 200, 32), (64, 512, 256)]


@pytest.fixture(params=IMPLEMENTATIONS, autouse=True)
def implementation(request):
    torch.manual_seed(0)
    with running_only(request.param):
        yield


def weight_and_matrix(codes, group, mixing=1, scales=torch.bfloat16):
    *_, rows, columns = codes.shape
    scales = (torch.randn(*codes.shape[:-1], -(-columns // group)) / 16).to(scales).float()
    matrix = (codes - 8) * scales[..., torch.arange(columns) // group].double()
    stored = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
    plain = ops.Int4Weight(stored, scales, rows, columns, torch.float32, group, mixing)
    return ops.pack_int4(plain), matrix


def product(x, matrix):
    own = x.float().abs().amax(1, keepdim=True) / 127
    return (x.float() / own).round().double() @ matrix.T * own


def assert_close(got, expected):
    assert (got.double() - expected).abs().max() <= SHARES[got.dtype] * expected.abs().max()


@pytest.mark.parametrize("dtype", SHARES, ids=str)
def test_products(dtype):
    for rows, columns, group in SHAPES:
        weight, matrix = weight_and_matrix(torch.randint(16, (rows, columns)), group, scales=dtype)
        x, bias = torch.randn(40, columns + 5).to(dtype)[:, 5:], torch.randn(rows).to(dtype)
        assert_close(ops.int4_linear(x, weight, bias), product(x, matrix) + bias)


@pytest.mark.parametrize(("columns", "mixing"), [(576, 64), (96, 32), (40, 8)])
def test_mixing(columns, mixing):
    weight, matrix = weight_and_matrix(torch.randint(16, (70, columns)), 32, mixing)
    signs = [[(-1) ** (i & j).bit_count() for i in range(mixing)] for j in range(mixing)]
    x = (4 * torch.randn(9, columns)).round()  # Whole numbers are mixed without rounding.
    mixed = (x.view(9, -1, mixing) @ torch.tensor(signs).float() / mixing).flatten(1)
    assert_close(ops.int4_linear(x, weight, None), product(mixed, matrix))


@pytest.mark.parametrize("group", [32, 1024])
def test_the_largest_values_neither_saturate_nor_overflow(group):
    def extremes(low, high):
        """Both everywhere, and in the two ways that an instruction may split a word."""
        column = torch.arange(1024)
        picks = torch.stack([column < 0, column % 2 < 1, column % 8 < 4])
        return torch.where(torch.cat([picks, ~picks]), low, high)

    weight, matrix = weight_and_matrix(extremes(0, 15), group, scales=torch.float8_e5m2)
    for copies in 1, 3:  # Many rows may take another kernel.
        x = extremes(-1.0, 1.0).repeat(copies, 1)
        assert_close(ops.int4_linear(x, weight, None), product(x, matrix))


def test_experts():
    weight, matrices = weight_and_matrix(torch.randint(16, (5, 70, 96)), 64)
    counts, x = [1, 0, 50, 2, 7], torch.randn(63, 96)
    out = ops.int4_grouped_linear(x, weight, torch.tensor(counts))
    assert_close(out[:60], torch.cat(list(map(product, x[:60].split(counts), matrices))))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS[1:], indirect=True)
def test_a_token_does_not_depend_on_its_batch():
    weight, _ = weight_and_matrix(torch.randint(16, (200, 576)), 32, 64)
    x = torch.randn(30, 576)
    x[20], x[21, 5], x[22, 100] = 0, torch.nan, torch.inf
    whole = ops.int4_linear(x, weight, None)
    for count in range(1, 14):
        assert torch.equal(ops.int4_linear(x[:count], weight, None), whole[:count])
    assert not whole[20].any()
    assert not whole[21:23].isfinite().any()
    assert whole[23:].isfinite().all()
