"""The definitions and the CPU's kernels, against integer arithmetic."""

import pytest
import torch

from vllm_cairn_cpu._testing import IMPLEMENTATIONS, running_only
from vllm_cairn_w8a8 import ops


@pytest.fixture(params=IMPLEMENTATIONS, autouse=True)
def implementation(request):
    torch.manual_seed(0)
    with running_only(request.param):
        yield


def packed(codes, scales=None, dtype=torch.float32, **more):
    scales = torch.ones(codes.shape[:-1]) if scales is None else scales
    return ops.pack_int8(ops.Int8Weight(codes, scales, *codes.shape[-2:], dtype, **more), True)


def random_codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def dynamic_product(x, codes, scales):
    own = x.float().abs().amax(1, keepdim=True) / 127
    return ((x.float() / own).round().long() @ codes.long().T).double() * own * scales


def assert_close(got, expected, share):
    assert (got.double() - expected).abs().max() <= share * expected.abs().max()


@pytest.mark.parametrize("tokens", [1, 2, 3, 13, 200])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (70, 67), (257, 576)])
def test_dynamic(tokens, rows, columns):
    codes, scales, bias = random_codes(rows, columns), torch.rand(rows), torch.randn(rows)
    x = torch.randn(tokens, columns + 5)[:, 5:]
    out = ops.int8_linear(x, packed(codes, scales), bias, torch.float32)
    assert_close(out, dynamic_product(x, codes, scales) + bias, 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_static_in_16_bits(dtype):
    codes, scales, x = random_codes(70, 67), torch.rand(70) / 99, torch.randn(2, 9, 67).to(dtype)
    offsets = torch.randint(-50000, 50000, (70,), dtype=torch.int32)
    weight = packed(codes, scales, dtype, offsets=offsets, input_scale=0.01, input_offset=23)
    inputs = (x.float() / 0.01 + 23).round().clamp(-128, 127).long()
    assert {-128, 127} <= set(inputs.flatten().tolist())
    expected = (inputs @ codes.long().T + offsets).double() * scales
    assert_close(ops.int8_linear(x, weight, None, torch.float32), expected, 1e-6)
    assert ops.int8_linear(x, weight, None, dtype).dtype is dtype


@pytest.mark.parametrize("tokens", [1, 8, 15])
@pytest.mark.parametrize("value", [-128, 127])
def test_the_largest_values_neither_saturate_nor_overflow(tokens, value):
    columns = 65536
    codes = torch.tensor([[-128], [127]], dtype=torch.int8).expand(2, columns).contiguous()
    offsets = torch.tensor([2**31 - 1, -(2**31)], dtype=torch.int32)
    weight = packed(codes, offsets=offsets, input_scale=1.0)
    out = ops.int8_linear(torch.full((tokens, columns), float(value)), weight, None, torch.float32)
    assert_close(out, value * columns * codes[:, 0].double() + offsets, 1e-4)


@pytest.mark.parametrize("columns", [576, 96, 48, 40, 12, 6])
def test_mixing_undoes_itself_and_tames_an_outlier(columns):
    matrix, x = torch.randn(70, columns), torch.randn(50, columns)
    x[:, 3] *= 100
    matrix[:, 3] = 0

    def error(mixing):
        weight = packed(*ops.quantized(matrix, mixing), mixing=mixing)
        assert_close(ops.int8_embed(torch.tensor([69, 0]), weight), matrix[[69, 0]].double(), 0.02)
        return (ops.int8_linear(x, weight, None, torch.float32) - x @ matrix.T).norm()

    mixing = ops.mixing_for(columns)
    assert error(mixing) < (0.3 if mixing == 64 else 1.5) * error(1)


def test_a_token_is_not_disturbed_by_the_others():
    weight, x = packed(random_codes(70, 128), mixing=64), torch.randn(20, 128)
    x[1], x[2, 5], x[3, 100] = 0, torch.nan, torch.inf
    out = ops.int8_linear(x, weight, None, torch.float32)
    assert not out[1].any()
    assert not out[2:4].isfinite().any()
    assert torch.equal(out[7:8], ops.int8_linear(x[7:8], weight, None, torch.float32))


def test_experts():
    counts = torch.tensor([1, 0, 50, 2, 7])
    codes, scales, x = random_codes(5, 70, 67), torch.rand(5, 70), torch.randn(63, 67)
    out = ops.int8_grouped_linear(x, packed(codes, scales), counts)
    expected = map(dynamic_product, x[:60].split(counts.tolist()), codes, scales)
    assert_close(out[:60], torch.cat(list(expected)), 1e-6)
