"""4-bit and grouped weights through torch_npu's operators, against the portable definitions."""

from collections import Counter
from functools import partial

import attrs
import pytest
import torch
import torch_npu

from vllm_cairn.kernels import install_kernels, kernel_calls
from vllm_cairn_ascend._capture import AclGraphPool
from vllm_cairn_ascend._kernels import _by_input, int4, mxfp4, shared_mixers, weight_only
from vllm_cairn_ascend_emulator import counters, dry_run
from vllm_cairn_mxfp4 import ops as fp4
from vllm_cairn_w4a8 import ops as w4a8
from vllm_cairn_wna16 import ops as wna16

# Of the largest output: a few roundings in the dtype.
LIMITS = {torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}
OPERATIONS = {
    wna16.GroupWeight: (wna16.pack_wna16, wna16.wna16_linear, wna16.wna16_grouped_linear),
    w4a8.Int4Weight: (w4a8.pack_int4, w4a8.int4_linear, w4a8.int4_grouped_linear),
    fp4.Mxfp4: (fp4.pack_mxfp4, fp4.mxfp4_linear, fp4.grouped_mxfp4),
}
COUNTS = [1, 0, 30, 2, 7]
WEIGHT_ONLY, GROUPED = "npu_weight_quant_batchmatmul", "npu_grouped_matmul"


@pytest.fixture(autouse=True)
def kernels():
    zeros = weight_only.shared_zeros()
    own = *weight_only.kernels(zeros), *int4.kernels(shared_mixers(), zeros), *mxfp4.kernels()
    install_kernels(own)
    torch.manual_seed(0)
    yield
    install_kernels([])


@pytest.fixture(params=LIMITS, ids=str)
def dtype(request):
    return request.param


def some_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def in_groups(dtype, *shape, group, bits=4, zeros=False, inputs=None):
    *stack, rows, columns = shape
    by_group = *stack, rows, -(-columns // group)
    scales = (torch.randn(by_group) / 2**bits).to(dtype).float()
    points = some_bytes(*by_group, high=2**bits) if zeros else None
    order = torch.randint(inputs, (*stack, columns), dtype=torch.int32) if inputs else None
    codes = some_bytes(*stack, rows, columns * bits // 8)
    return wna16.GroupWeight(codes, scales, points, rows, columns, dtype, bits, group, order)


def for_int8(dtype, *shape, group, mixing=1):
    like = in_groups(dtype, *shape, group=group)
    return w4a8.Int4Weight(like.codes, like.scales, *shape[-2:], dtype, group, mixing)


def in_fp4(dtype, *shape):
    *rest, columns = shape
    scales = some_bytes(*rest, columns // 32, low=119, high=124)
    return fp4.Mxfp4(some_bytes(*rest, columns // 2), scales, *shape[-2:], dtype)


def moved(value):
    return value.to("npu") if isinstance(value, torch.Tensor) else value


def packed(plain):
    fields = map(moved, attrs.astuple(plain, recurse=False))
    return OPERATIONS[type(plain)][0](type(plain)(*fields))


def inputs_for(plain, tokens, width=None):
    """Whole numbers, which are mixed without rounding."""
    return (4 * torch.randn(tokens, width or plain.columns)).round().to(plain.dtype)


def assert_close(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    error = (result.cpu().float() - expected.float()).abs().max()
    assert error <= LIMITS[expected.dtype] * expected.abs().max()


def operators_of(plain, width=None, counts=COUNTS):
    """It holds the product to its definition, and to not leaving the card's fast cores."""
    weight, stacked = packed(plain), plain.codes.dim() == 3
    operation, x = OPERATIONS[type(plain)][1 + stacked], inputs_for(plain, sum(counts) + 1, width)
    last = torch.tensor(counts) if stacked else torch.randn(plain.rows).to(plain.dtype)
    arguments = moved(x), weight, moved(last)
    before = counters()
    result = operation(*arguments)
    spent = {kind: Counter(now) - Counter(before[kind]) for kind, now in counters().items()}
    assert not spent["waits"] + spent["aicpu"] + spent["fallbacks"]
    assert list(kernel_calls()[operation.name]) == ["ascend"]
    assert_close(result[:-1], operation.portable(x, plain, last)[:-1])
    return set(spent["calls"])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(("rows", "columns", "group"), [(64, 128, 32), (13, 200, 128), (1, 70, 70)])
def test_float_inputs(dtype, bits, zeros, rows, columns, group):
    make = partial(in_groups, dtype, group=group, bits=bits, zeros=zeros)
    assert operators_of(make(rows, columns)) == {WEIGHT_ONLY}
    assert operators_of(make(5, rows, columns)) == {GROUPED}


@pytest.mark.parametrize("stack", [(), (5,)])
def test_an_order_with_more_columns_than_inputs(dtype, stack):
    assert operators_of(in_groups(dtype, *stack, 24, 128, group=32, inputs=75), width=75)


@pytest.mark.parametrize(
    ("columns", "group", "operator"),
    [
        (512, 512, "npu_quant_matmul"),
        (768, 512, "npu_quant_matmul"),
        (512, 32, WEIGHT_ONLY),
        (576, 576, WEIGHT_ONLY),
        (29696, 256, WEIGHT_ONLY),
    ],
)
def test_int8_inputs(dtype, columns, group, operator):
    plain = for_int8(dtype, 13, columns, group=group, mixing=4)
    assert operators_of(plain) == {"npu_dynamic_quant", operator}


@pytest.mark.parametrize(
    ("columns", "group", "in_int8"),
    [(192, 192, True), (512, 256, True), (96, 96, False), (200, 32, False), (18496, 18496, False)],
)
def test_int8_inputs_of_experts(dtype, monkeypatch, columns, group, in_int8):
    inputs, multiply = [], torch_npu.npu_grouped_matmul

    def watched(x, *args, **kwargs):
        inputs.append(x[0].dtype)
        return multiply(x, *args, **kwargs)

    monkeypatch.setattr(torch_npu, GROUPED, watched)
    assert operators_of(for_int8(dtype, 5, 13, columns, group=group, mixing=4))
    assert inputs == [torch.int8 if in_int8 else dtype]


def test_a_matrix_that_is_wider_than_the_operators_take():
    assert operators_of(in_groups(torch.float16, 65601, 64, group=32, zeros=True), counts=[2])
    assert operators_of(for_int8(torch.float16, 65601, 256, group=256), counts=[2])


def test_packing_in_slices(monkeypatch):
    monkeypatch.setattr(_by_input, "BYTES_AT_ONCE", 500)
    assert operators_of(in_groups(torch.float16, 5, 24, 200, group=64))
    assert operators_of(in_groups(torch.float16, 24, 200, group=64, bits=8))


@pytest.mark.parametrize("counts", [COUNTS, [0, 0, 2, 0, 1], [0, 0, 0, 0, 1]])
def test_mxfp4_in_slices(dtype, monkeypatch, counts):
    monkeypatch.setattr(mxfp4, "_WEIGHTS_AT_ONCE", 4096)
    assert operators_of(in_fp4(dtype, 5, 70, 96), counts=counts) == {GROUPED}
    assert operators_of(in_fp4(dtype, 70, 96), counts=counts) == set()


@pytest.mark.parametrize(
    "make",
    [
        partial(in_groups, group=32, zeros=True, inputs=128),
        partial(for_int8, group=128),
        partial(for_int8, group=32, mixing=4),
        in_fp4,
    ],
)
def test_experts_are_part_of_a_graph(make):
    plain = make(torch.float16, 5, 24, 128)
    operation, weight = OPERATIONS[type(plain)][2], packed(plain)
    x, counts = moved(inputs_for(plain, 3)), moved(torch.tensor([3, 0, 0, 0, 0]))
    graph = AclGraphPool(host_waits=False).record(lambda: operation(x, weight, counts))
    assert graph.callbacks == 0
    for sizes in [0, 1, 0, 0, 2], [1, 0, 1, 1, 0]:
        x.copy_(fresh := inputs_for(plain, 3))
        counts.copy_(torch.tensor(sizes))
        assert_close(graph.replay(), operation.portable(fresh, plain, torch.tensor(sizes)))


@pytest.mark.parametrize("stack", [(), (32,)])
@pytest.mark.parametrize(
    "make",
    [partial(in_groups, group=32, zeros=True), partial(for_int8, group=32), in_fp4],
)
def test_four_bits_take_at_most_35_percent_of_bf16(make, stack):
    plain, before = make(torch.bfloat16, *stack, 128, 256), dry_run.memory().now
    weight = packed(plain)
    assert weight.format == "ascend"
    assert dry_run.memory().now - before <= 0.35 * 4 * plain.codes.numel()


def test_what_a_flag_keeps_from_the_operators_is_explained(monkeypatch):
    warnings = []
    monkeypatch.setattr("vllm_cairn.kernels._log.warning", lambda *said: warnings.append(said[-1]))
    plain = in_groups(torch.float32, 8, 64, group=32)
    wna16.wna16_linear(moved(inputs_for(plain, 2)), packed(plain), None)
    plain = for_int8(torch.float16, 1, 8, 64, group=32)
    w4a8.int4_grouped_linear(moved(inputs_for(plain, 2)), packed(plain), moved(torch.tensor([2])))
    by_dtype, by_experts = warnings
    assert "--dtype" in by_dtype
    assert "--data-parallel-size" in by_experts


def on_card(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype).to("npu")


@pytest.mark.parametrize(("depth", "group"), [(64, 16), (64, 64), (65536, 0)])
def test_the_weight_only_operator_has_its_limits(depth, group):
    x, weight = on_card(1, depth), on_card(depth, 1, dtype=torch.int32)
    scale = on_card(depth // (group or depth), 8)
    with pytest.raises(RuntimeError, match="multiple of 32 below K" if group else "65536"):
        torch_npu.npu_weight_quant_batchmatmul(x, weight, scale, antiquant_group_size=group)


def test_the_grouped_operator_has_its_limits():
    def multiply(x, stored, **scaling):
        counts = moved(torch.tensor([len(x), 0]))
        stack = on_card(2, x.shape[1], 8 // stored.itemsize**2 or 1, dtype=stored)
        by_rows = {"split_item": 2, "group_type": 0, "group_list_type": 1}
        return torch_npu.npu_grouped_matmul([x], [stack], group_list=counts, **by_rows, **scaling)

    def in_int8(tokens, depth, groups, bits=1, **tuning):
        x, scale = on_card(tokens, depth, dtype=torch.int8), on_card(2, groups, 8, dtype=torch.long)
        bias, own = on_card(2, 8).float(), on_card(tokens).float()
        scaling = {"scale": [scale * bits], "bias": [bias], "per_token_scale": [own]}
        multiply(x, torch.int32, output_dtype=torch.float16, **scaling, **tuning)
        return x

    by_group = {"antiquant_scale": [on_card(2, 2, 8)], "antiquant_offset": [on_card(2, 2, 8)]}
    for rule, call in {
        "no groups": partial(multiply, on_card(1, 64), torch.int8, **by_group),
        "must divide K": partial(multiply, on_card(1, 65), torch.int32, **by_group),
        "other than zero": partial(multiply, on_card(1, 64), torch.int32, **by_group),
        "both be given": partial(multiply, on_card(1, 64), torch.int32),
        "multiple of 64": partial(in_int8, 1, 96, 1),
        "of 256": partial(in_int8, 1, 256, 2),
        "zeros above": partial(in_int8, 1, 64, 1, bits=-1),
        "more rows than x": partial(in_int8, 1, 64, 1, tuning_config=[2]),
        "expands the whole stack": partial(in_int8, 4, 64, 1),
    }.items():
        with pytest.raises(RuntimeError, match=rule):
            call()
    assert (in_int8(1, 64, 1).cpu() != 1).all()
