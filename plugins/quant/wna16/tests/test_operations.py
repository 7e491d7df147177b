"""The definitions and the CPU's kernels, against the format's formula in fp64."""

import pytest
import torch

from vllm_cairn_cpu._testing import IMPLEMENTATIONS, running_only
from vllm_cairn_wna16 import ops

# Of the largest output: the rounding of fp32 sums, or else of the result.
SHARES = {torch.float32: 2e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}
# Rows, columns and group: by channel, with a short last group, and with whole ones.
SHAPES = [(1, 2, 2), (70, 70, 70), (129, 576, 128), (33, 200, 32), (64, 512, 256)]


@pytest.fixture(params=IMPLEMENTATIONS, autouse=True)
def implementation(request):
    torch.manual_seed(0)
    with running_only(request.param):
        yield request.param


def weight_and_matrix(*shape, group, bits=4, zeros=True, scales=torch.float16, inputs=None):
    *stack, rows, columns = shape
    codes, of_column = torch.randint(2**bits, shape), torch.arange(columns) // group
    by_group = *stack, rows, -(-columns // group)
    scales = (torch.randn(by_group) / 2**bits).to(scales).float()
    points = torch.randint(2**bits, by_group) if zeros else torch.full(by_group, 2 ** (bits - 1))
    matrix = (codes - points[..., of_column]) * scales[..., of_column].double()
    order = torch.randint(inputs, (*stack, columns)) if inputs else None
    if inputs:
        matrix = matrix @ torch.eye(inputs).double()[order]
    stored = codes[..., ::2] + 16 * codes[..., 1::2] if bits == 4 else codes
    tensors = stored.byte(), scales, points.byte() if zeros else None
    sizes = rows, columns, torch.float32, bits, group
    return ops.pack_wna16(
        ops.GroupWeight(*tensors, *sizes, order.int() if inputs else None)
    ), matrix


def assert_close(got, expected):
    assert (got.double() - expected).abs().max() <= SHARES[got.dtype] * expected.abs().max()


@pytest.mark.parametrize("dtype", SHARES, ids=str)
@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_products(bits, zeros, dtype):
    for rows, columns, group in SHAPES:
        weight, matrix = weight_and_matrix(rows, columns, group=group, bits=bits, zeros=zeros)
        x, bias = torch.randn(40, columns + 5).to(dtype)[:, 5:], torch.randn(rows).to(dtype)
        assert_close(ops.wna16_linear(x, weight, bias), x.double() @ matrix.T + bias)


@pytest.mark.parametrize("scales", SHARES, ids=str)
def test_scales_keep_their_values_in_the_fewest_bytes(implementation, scales):
    weight, matrix = weight_and_matrix(64, 256, group=32, scales=scales)
    x = torch.randn(2, 3, 256)
    assert_close(ops.wna16_linear(x, weight, None), x.double() @ matrix.T)
    if implementation != "definition":
        assert weight.codes.nbytes == 64 * (128 + 8 * (scales.itemsize + 1))


@pytest.mark.parametrize("inputs", [75, 128])
def test_an_order(inputs):
    weight, matrix = weight_and_matrix(70, 128, group=32, inputs=inputs)
    x = torch.randn(5, inputs)
    assert_close(ops.wna16_linear(x, weight, None), x.double() @ matrix.T)


@pytest.mark.parametrize("inputs", [None, 75])
def test_experts(inputs):
    weight, matrices = weight_and_matrix(5, 70, 96, group=64, inputs=inputs)
    counts, x = [1, 0, 30, 2, 7], torch.randn(43, inputs or 96)
    expected = [rows.double() @ m.T for rows, m in zip(x[:40].split(counts), matrices, strict=True)]
    out = ops.wna16_grouped_linear(x, weight, torch.tensor(counts))
    assert_close(out[:40], torch.cat(expected))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS[1:], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bits", [4, 8])
def test_a_token_does_not_depend_on_its_batch(bits, dtype):
    weight, _ = weight_and_matrix(200, 576, group=128, bits=bits)
    x = torch.randn(30, 576).to(dtype)
    x[20, 5] = torch.nan
    whole = ops.wna16_linear(x, weight, None)
    for count in range(1, 14):
        assert torch.equal(ops.wna16_linear(x[:count], weight, None), whole[:count])
    assert whole.isnan().all(1).tolist() == [row == 20 for row in range(30)]
