"""Norms, rotation, rounding to int8, routing, experts, MXFP4 and the products by head."""

from functools import partial

import attrs
import pytest
import torch

from vllm_cairn import ops
from vllm_cairn.caches import PagedCache
from vllm_cairn.kernels import other_kernels
from vllm_cairn_ascend_emulator import _interpreter
from vllm_cairn_ascend_triton._kernels import mxfp4
from vllm_cairn_mla import ops as mla
from vllm_cairn_moe import _examples as moe_examples
from vllm_cairn_moe import ops as moe
from vllm_cairn_moe.placement import PackedProduct
from vllm_cairn_mxfp4 import ops as mx
from vllm_cairn_paged.ops import cache_write
from vllm_cairn_w8a8 import ops as w8a8

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
slow = partial(pytest.param, marks=pytest.mark.slow)


def noise(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def assert_close(ours, expected):
    if expected is not None:
        allowed = 2e-2 * float(expected.abs().max())
        torch.testing.assert_close(ours.cpu(), expected, rtol=0, atol=allowed)


@pytest.mark.parametrize(
    ("tokens", "width", "dtype"),
    [(1, 8, BF16), (65, 100, FP16), (3, 2048, BF16), slow(2, 7168, BF16)],
)
def test_norms(agrees, tokens, width, dtype):
    x, residual = noise(2, tokens, width, dtype=dtype)
    scale = noise(width, dtype=FP32)
    agrees(ops.rms_norm, x, scale, 1e-6)
    agrees(ops.rms_norm, x, None, 0.5)
    agrees(ops.add_rms_norm, x, residual, scale, 1e-6)
    agrees(
        ops.rms_norm,
        noise(tokens + 1, 7, width + 3, dtype=dtype)[:, 1:4, 3:],
        scale.to(dtype),
        1e-6,
    )


@pytest.mark.parametrize(
    ("tokens", "heads", "width", "span", "adjacent", "scale", "by_axes"),
    [
        (1, (3, 1), 16, 16, False, BF16, False),
        (17, (9, 2), 80, 24, False, FP32, True),
        (5, (3, 1), 64, 64, True, None, False),
        (33, (2, 2), 24, 12, True, BF16, False),
        slow(9, (32, 4), 128, 128, False, BF16, False),
        slow(9, (8, 1), 256, 64, False, FP32, True),
        slow(9, (128, 1), 64, 64, True, None, False),
    ],
)
def test_rotation(agrees, tokens, heads, width, span, adjacent, scale, by_axes):
    query, key, _ = noise(tokens, sum(heads) + 1, width + 2)[..., 2:].split([*heads, 1], dim=1)
    angles = noise(50, span, dtype=scale or FP32).clamp(-1, 1)
    axes = torch.randint(3, (span,)) if by_axes else None
    positions = torch.randint(50, (3, tokens) if by_axes else (tokens,))
    norms = [(noise(width, dtype=scale), epsilon) if scale else None for epsilon in (1e-6, 0.3)]
    rotary = ops.Rotary(angles, adjacent, axes)
    assert len(agrees(ops.rope_pair, query, key, positions, rotary, *norms)) == 1
    agrees(ops.rope, query, positions.view(-1)[:tokens], angles, adjacent)


@pytest.mark.parametrize("after", ["inputs", "gate", "norm", "added norm"])
@pytest.mark.parametrize(
    ("tokens", "width", "mixing", "step"),
    [
        (1, 64, 64, None),
        (35, 192, 64, None),
        (70, 100, 1, None),
        (3, 100, 1, 0.02),
        (2, 4100, 1, None),
        slow(3, 7168, 64, None),
    ],
)
def test_rounding(on_card, after, tokens, width, mixing, step):
    weight = w8a8.Int8Weight(None, None, 1, width, FP16, mixing, None, step, -11 * bool(step))
    x, scale = noise(tokens, width * (1 + (after == "gate")), dtype=FP16), noise(width, dtype=FP32)
    if after == "inputs":
        after = after if mixing > 1 else "norm"  # Unmixed inputs are the operator's.
    residual = noise(tokens, width, dtype=FP16) if after == "added norm" else None
    operation, given = w8a8.round_norm, (x, residual, scale, 1e-6, weight)
    if "norm" not in after:
        operation, given = getattr(w8a8, f"round_{after}"), (x, weight, None)
    ours = on_card(operation, *given)[0]
    with other_kernels([]):  # An engine of an earlier test leaves its own.
        floats = operation.portable(*given)
    if "norm" in after:
        assert_close(ours[1], floats[1])
        ours, floats = ours[0], floats[0]
    codes, own = w8a8.codes_of(floats, weight)
    wrong = (ours[0].cpu() - codes).abs()
    assert wrong.max() <= 1
    assert wrong.mean() < 0.05
    assert ours[1] is None if step else torch.allclose(ours[1].cpu(), own[:, 0], rtol=2e-3)


def test_rounding_stops_after_the_experts_rows(on_card):
    weight, x = w8a8.Int8Weight(None, None, 1, 128, BF16, 64), noise(400, 128)
    (codes, _), (report,) = on_card(w8a8.round_inputs, x, weight, torch.tensor([0, 30, 3]))
    assert (codes.cpu() - w8a8.codes_of(x, weight)[0])[:33].abs().max() <= 1
    assert report.distinct_bytes < 34 * (3 * 128 + 4)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "scoring", "renormalize"),
    [
        (1, 3, 1, "softmax", False),
        (37, 60, 6, "softmax", True),
        (5, 8, 8, "sigmoid", False),
        (9, 256, 6, "sqrtsoftplus", True),
        slow(5, 896, 16, "sigmoid", False),
    ],
)
def test_routing(agrees, tokens, experts, top_k, scoring, renormalize):
    logits = 2 * torch.randn(tokens, experts + 1)[:, 1:]
    given = torch.rand(tokens, experts).topk(top_k).indices.int()
    for others in {}, {"bias": torch.randn(experts) / 8}, {"given": given}:
        agrees(moe.route, logits, moe.Routing(top_k, scoring, renormalize, 2.5, **others))


def test_a_token_of_nan_gets_experts_that_exist_and_differ(on_card):
    logits = torch.full((2, 5), torch.nan)
    (_, chosen), _ = on_card(moe.route, logits, moe.Routing(5, "softmax", True))
    assert chosen.cpu().sort().values.tolist() == [list(range(5))] * 2


@pytest.mark.parametrize(("tokens", "top_k", "width"), [(1, 1, 5), (45, 3, 100), (2, 8, 4100)])
def test_combining(agrees, tokens, top_k, width):
    given = (
        noise(tokens * top_k, width),
        torch.randperm(tokens * top_k).int(),
        torch.rand(tokens, top_k),
    )
    agrees(moe.combine, *given, None)
    agrees(moe.combine, *given, noise(tokens, width))


@pytest.mark.parametrize(("counts", "width"), [([1], 5), ([0, 9, 0, 8, 1], 1100)])
def test_biases(agrees, counts, width):
    agrees(
        moe.add_by_expert,
        noise(sum(counts), width),
        noise(len(counts), width),
        torch.tensor(counts),
    )


def test_the_experts_that_a_rank_holds(passes):
    (example,) = (each for each in moe_examples.EXAMPLES if each.operation == "answer_held")
    passes(attrs.evolve(example, dtype=BF16))


@attrs.frozen
class Slots:
    slots: torch.Tensor
    block_size = 4


@pytest.mark.parametrize(("heads", "widths"), [(1, (5, 3)), (3, (16, 24)), (4, (128, 128))])
def test_writing_the_cache(on_card, heads, widths):
    parts = noise(5, heads * sum(widths)).split([heads * width for width in widths], dim=1)
    key, value = (each.unflatten(1, (heads, -1)) for each in parts)
    slots = torch.tensor([11, -1, 4, 5, -1, 0], dtype=torch.int32)
    cache = PagedCache(*(noise(3, 4, heads, width) for width in widths), Slots(slots))

    def write(key, value, cache):
        cache_write(key, value, cache)
        return cache.keys, cache.values

    written, _ = on_card(write, key, value, cache)
    for ours, old, new in zip(written, (cache.keys, cache.values), (key, value), strict=True):
        old.flatten(0, 1)[[11, 4, 5]] = new[[0, 2, 3]]
        assert torch.equal(ours.cpu(), old)


@pytest.mark.parametrize(
    ("tokens", "heads", "inputs", "outputs"),
    [
        (1, 1, 16, 16),
        (65, 3, 144, 48),
        slow(5, 16, 128, 512),
        slow(5, 8, 512, 256),
        slow(5, 8, 192, 512),
    ],
)
def test_products_by_head(on_card, tokens, heads, inputs, outputs):
    x, stack = noise(tokens, heads, inputs + 8)[..., :inputs], noise(heads, outputs, inputs)
    expected = noise(tokens, heads, outputs)
    mla.per_head.portable(x, mla.pack_heads.portable(stack), expected)

    def run(x, weight, out):
        mla.per_head(x, weight, out)
        return out

    weight = ops.Weight(stack.mT.contiguous(), outputs, inputs, BF16, "by_input")
    assert_close(on_card(run, x, weight, torch.zeros_like(expected))[0], expected)


def mxfp4_weight(*shape, dtype=BF16):
    *stack, rows, columns = shape
    codes = torch.randint(256, (*stack, rows, columns // 2), dtype=torch.uint8)
    scales = torch.randint(120, 131, (*stack, rows, columns // 32), dtype=torch.uint8)
    return mx.Mxfp4(codes, scales, rows, columns, dtype)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_mxfp4_weight_is_exact(on_card, dtype):
    weight = mxfp4_weight(260, 160, dtype=dtype)
    run = lambda x, weight: mx.mxfp4_linear(x, mx.pack_mxfp4(weight), None)  # noqa: E731
    ours, _ = on_card(run, torch.eye(160, dtype=dtype), weight)
    assert torch.equal(ours.cpu().T.float(), mx.floats(weight.codes, weight.scales))


def biased_experts(x, weight, biases, counts):
    product = PackedProduct(mx.grouped_mxfp4, mx.pack_mxfp4(weight))
    return torch.stack([product(x, counts), moe.biased_product(x, product, biases, counts)])


@pytest.mark.parametrize(
    ("counts", "rows", "columns"),
    [
        ([1], 4, 32),
        ([0, 65, 0, 1, 3, 0], 264, 160),
        slow([0, 2], 256, 7168),
        slow([2, 0], 2880, 1440),
    ],
)
def test_mxfp4_experts(on_card, counts, rows, columns):
    weight, live = mxfp4_weight(len(counts), rows, columns), sum(counts)
    given = noise(live + 2, columns), weight, 300 * noise(len(counts), rows), torch.tensor(counts)
    ours, reports = on_card(biased_experts, *given)
    with other_kernels([]):
        assert_close(ours[:, :live], biased_experts(*given)[:, :live])
    read = sum(map(bool, counts)) * rows * columns * 17 // 32 + 2 * live * (rows + columns)
    assert [each.distinct_bytes - read for each in reports[:1]] == [8 * len(counts)]


def test_a_fault_in_a_kernel_is_seen(on_card, monkeypatch):
    right = mxfp4._add_quarter

    def without_signs(sums, inputs, top, *others):
        return right(sums, inputs, top & 0x7FFF, *others)

    names = _interpreter._interpreted(mxfp4.mxfp4_product.fn).__globals__
    monkeypatch.setitem(names, "_add_quarter", without_signs)
    with pytest.raises(AssertionError, match="not close"):
        test_mxfp4_experts(on_card, [1], 4, 32)
