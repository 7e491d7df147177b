"""The portable definition against torch's own attention, and the CPU's kernels against both."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import PagedCache
from vllm_cairn.checks import row_over
from vllm_cairn.indexes import PageIndex
from vllm_cairn.step import Batch
from vllm_cairn_cpu._testing import IMPLEMENTATIONS, running_only
from vllm_cairn_paged import ops
from vllm_cairn_paged._layer import PagedAttention
from vllm_cairn_testkit.devices import plain_device

SCHEDULER_BLOCK, BLOCKS_PER_TEXT, TEXTS = 32, 72, 3


@pytest.fixture(params=IMPLEMENTATIONS)
def implementation(request):
    with running_only(request.param):
        yield


def layer_with_poisoned_cache(shape):
    """Anything read that was not written shows as NaN."""
    index = PageIndex(plain_device(4, 2304, 2304), 0, SCHEDULER_BLOCK, 16)
    size = 2 * (1 + TEXTS * BLOCKS_PER_TEXT), shape.kv_heads
    keys = torch.full((*size, shape.key_width, 16), torch.nan, dtype=shape.dtype)
    values = torch.full((*size, 16, shape.value_width), torch.nan, dtype=shape.dtype)
    layer = PagedAttention(shape)
    layer.cache = PagedCache(keys.permute(0, 3, 1, 2), values.permute(0, 2, 1, 3), index)
    return layer


def make_text(shape, length):
    sizes = (
        (shape.heads, shape.key_width),
        (shape.kv_heads, shape.key_width),
        (shape.kv_heads, shape.value_width),
    )
    return [torch.randn(length, *size).to(shape.dtype) for size in sizes]


def run(shape, texts, steps):
    """Each step has a token count for each text. Returns the output for each whole text."""
    layer = layer_with_poisoned_cache(shape)
    free = random.Random(0).sample(range(1, 1 + TEXTS * BLOCKS_PER_TEXT), TEXTS * BLOCKS_PER_TEXT)
    tables = [free[number::TEXTS] for number in range(len(texts))]
    done, outputs = [0] * len(texts), [[] for _ in texts]
    for counts in steps:
        live = [number for number, count in enumerate(counts) if count]
        if shape.window:  # The scheduler takes back the blocks that have left the window.
            for number in live:
                gone = max(0, done[number] + 1 - shape.window) // SCHEDULER_BLOCK
                tables[number][:gone] = [0] * gone
        view = Batch(tuple(row_over(tables[n], done[n], counts[n]) for n in live)).padded([2])
        layer.cache.index.update(view)
        pieces = [[part[done[n] : done[n] + counts[n]] for part in texts[n]] for n in live]
        inputs = [torch.cat(parts) for parts in zip(*pieces, make_text(shape, 2), strict=True)]
        out = torch.full((view.size, shape.heads, shape.value_width), torch.nan, dtype=shape.dtype)
        layer.attend(*inputs, out)
        *results, padding = out.split([row.count for row in view.rows])
        assert not padding.any()
        for number, result in zip(live, results, strict=True):
            outputs[number].append(result)
            done[number] += counts[number]
    return [torch.cat(parts) for parts in outputs]


def expected(shape, query, key, value):
    query, key, value = (x.double().transpose(0, 1) for x in (query, key, value))
    distance = torch.arange(query.shape[1])[:, None] - torch.arange(query.shape[1])
    visible = (distance >= 0) & (distance < (shape.window or 10**6))
    bias = torch.where(visible, 0.0, -torch.inf).double()
    if shape.chunk:
        runs = torch.arange(query.shape[1]) // shape.chunk
        bias = bias.masked_fill(runs[:, None] != runs, -torch.inf)
    if shape.alibi_slopes:
        bias = bias - torch.tensor(shape.alibi_slopes).double()[:, None, None] * distance
    if cap := shape.soft_cap:
        scores = query @ key.repeat_interleave(shape.heads // shape.kv_heads, 0).mT * shape.scale
        bias = bias + cap * torch.tanh(scores / cap) - scores
    out = scaled_dot_product_attention(query, key, value, bias, scale=shape.scale, enable_gqa=True)
    return out.transpose(0, 1).to(shape.dtype)


@pytest.mark.usefixtures("implementation")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "widths", "window", "soft_cap"),
    [
        pytest.param(4, 4, (64, 64), None, None, id="mha"),
        pytest.param(9, 3, (32, 32), None, None, id="gqa"),
        pytest.param(50, 1, (16, 16), None, None, id="mqa"),
        pytest.param(2, 1, (48, 16), None, None, id="narrow values"),
        pytest.param(4, 2, (16, 16), 37, None, id="window"),
        pytest.param(2, 2, (16, 16), 1, None, id="window of one"),
        pytest.param(4, 2, (16, 16), 150, 2.0, id="window and soft cap"),
    ],
)
def test_attention(dtype, heads, kv_heads, widths, window, soft_cap):
    torch.manual_seed(0)
    shape = AttentionShape(heads, kv_heads, *widths, 0.3, dtype, window, soft_cap)
    steps = [(300, 1, 0), (1, 15, 17), (1, 1, 112), (27, 1, 1), (1, 1, 1)]
    texts = [make_text(shape, sum(counts)) for counts in zip(*steps, strict=True)]
    for text, out in zip(texts, run(shape, texts, steps), strict=True):
        torch.testing.assert_close(out, expected(shape, *text))


@pytest.mark.usefixtures("implementation")
@pytest.mark.parametrize(
    "variant",
    [
        {"alibi_slopes": (0.5, 0.125, 0.01, 0.0)},
        {"chunk": 37, "window": 37},
        {"chunk": 1100},
        {"alibi_slopes": (0.25, 0.5, 0.002, 0.03), "chunk": 130, "soft_cap": 2.0},
    ],
    ids=str,
)
def test_slopes_and_chunks(variant):
    torch.manual_seed(0)
    shape = AttentionShape(4, 2, 16, 16, 0.3, torch.float32, **variant)
    steps = [(1090, 1, 0), (1, 15, 17), (30, 1, 112), (27, 1, 1), (1, 1, 1)]
    texts = [make_text(shape, sum(counts)) for counts in zip(*steps, strict=True)]
    for text, out in zip(texts, run(shape, texts, steps), strict=True):
        torch.testing.assert_close(out, expected(shape, *text))


@pytest.mark.parametrize("window", [None, 37])
def test_the_portable_scores_of_a_long_prompt_are_bounded(monkeypatch, window):
    monkeypatch.setattr(ops, "_ELEMENTS_AT_ONCE", 20_000)
    sizes, softmax = [], torch.Tensor.softmax
    monkeypatch.setattr(
        torch.Tensor, "softmax", lambda x, dim: sizes.append(x.numel()) or softmax(x, dim)
    )
    shape = AttentionShape(4, 2, 16, 16, 0.3, torch.float32, window)
    texts = [make_text(shape, 700)]
    with running_only(IMPLEMENTATIONS[0]):
        (out,) = run(shape, texts, [(400,), (299,), (1,)])
    assert 10_000 < max(sizes) <= 20_000
    torch.testing.assert_close(out, expected(shape, *texts[0]))


@pytest.mark.usefixtures("implementation")
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS[1:], indirect=True)
@pytest.mark.parametrize("window", [None, 70])
def test_the_kernel_gives_the_same_bits_however_a_text_is_chunked(window):
    shape = AttentionShape(6, 2, 32, 32, 0.3, torch.float32, window)
    texts = [make_text(shape, 200)]
    (whole,) = run(shape, texts, [(200,)])
    assert torch.equal(run(shape, texts, [(1,)] * 200)[0], whole)
    assert torch.equal(run(shape, texts, [(125,), (7,), (68,)])[0], whole)


@pytest.mark.usefixtures("implementation")
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS[1:], indirect=True)
@pytest.mark.parametrize("window", [None, 5, 1100])
def test_threads_that_share_a_long_context_give_the_same_bits_as_one(window):
    shape = AttentionShape(4, 2, 16, 16, 0.3, torch.float32, window)
    texts = [make_text(shape, 2100)]
    (whole,) = run(shape, texts, [(2100,)])
    torch.testing.assert_close(whole, expected(shape, *texts[0]))
    steps = [(count,) for count in (1020, 9, 1, 1017, 1, 1, 1, 50)]
    assert torch.equal(run(shape, texts, steps)[0], whole)


def test_a_portable_span_repeats_no_keys_and_bounds_its_scores(monkeypatch):
    monkeypatch.setattr(ops, "_ELEMENTS_AT_ONCE", 20_000)
    query, (key, value), sizes = torch.randn(30, 16, 8), torch.randn(2, 300, 2, 8), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            sizes.append(result.numel())
            return result

    with Watch():
        out, _ = ops.attention_with_lse.portable(query, key, value, 0.3, True)
    assert max(sizes) <= 20_000
    by_head = (x.transpose(0, 1) for x in (query, key, value))
    mask = torch.ones(30, 300, dtype=torch.bool).tril(270)
    right = scaled_dot_product_attention(*by_head, mask, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(out, right.transpose(0, 1))
