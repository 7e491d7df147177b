"""The kernels of DeepSeek V4's streams, routing and entries, and of sparse attention."""

from functools import partial
from unittest import mock

import attrs
import numpy as np
import pytest
import torch

from vllm_cairn.caches import PagedCache
from vllm_cairn.checks import Example, noise, row_over, sized
from vllm_cairn.kernels import kernel_calls
from vllm_cairn.ops import Weight
from vllm_cairn.step import Batch
from vllm_cairn_ascend_triton._kernels import kernels_of, sparse_attention
from vllm_cairn_check.running import prepared
from vllm_cairn_deepseek_v4 import _examples as v4
from vllm_cairn_deepseek_v4 import ops
from vllm_cairn_moe.ops import Routing, route
from vllm_cairn_sparse import _examples as sparse
from vllm_cairn_sparse import ops as sparse_ops
from vllm_cairn_sparse.caches import TokenIndex
from vllm_cairn_sparse.entries import store_entries
from vllm_cairn_testkit.devices import plain_device

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("tokens", "count", "width", "dtype"),
    [
        (1, 4, 64, F32),
        (33, 2, 200, F16),
        (70, 4, 300, F32),
        slow(3, 4, 4096, BF16),
        slow(45, 4, 7168, BF16),
        slow(2, 4, 7168, F16),
    ],
)
def test_the_streams(agrees, tokens, count, width, dtype):
    streams, size = torch.randn(tokens, count, width).to(dtype), count * width
    for rows in count, count * (2 + count):
        matrix = Weight(torch.randn(rows, size) / size**0.5, rows, size, F32)
        mixing = ops.Mixing(torch.randn(rows), torch.randn(rows), 20, 1e-6, 1e-3)
        agrees(ops.weigh_streams, 3 * streams, matrix, mixing)
    weights, (scale, bias) = torch.randn(tokens, rows), torch.randn(2, width).to(dtype)
    agrees(ops.read_streams, streams, weights[:, :count])
    agrees(ops.enter_streams, streams, weights, ops.Norm(scale, 1e-2))
    agrees(ops.enter_streams, streams, weights, ops.Norm(scale, 1e-2, bias))
    agrees(ops.write_streams, streams, torch.randn(tokens, width + 8).to(dtype)[:, 8:], weights)


@pytest.mark.parametrize(
    ("tokens", "experts", "top"), [(1, 3, 3), (70, 9, 1), (9, 256, 6), (5, 384, 6)]
)
@pytest.mark.parametrize("renormalize", [False, True])
def test_routing(agrees, tokens, experts, top, renormalize):
    logits = 4 * torch.randn(tokens, experts + 8)[:, 8:]
    routing = Routing(top, "sqrtsoftplus", renormalize, 1.5)
    agrees(route, logits, attrs.evolve(routing, bias=torch.randn(experts)))
    given = torch.rand(tokens, experts).topk(top).indices.int()
    agrees(route, logits / 2 - 20, attrs.evolve(routing, given=given))  # Tiny scores count too.


FLASH = {"width": 512, "span": 64}
EDGES = [
    (v4._turn, F32, {"heads": (3, 48), "span": 16, "earlier": 3}),
    (v4._turn, F16, {"heads": (70, 112), "span": 48, "undo": True}),
    (v4._heads, F32, {"heads": (5, 80), "span": 32, "biased": True}),
    (v4._keep, F32, {"width": 48, "rate": 4, "span": 48, "biased": True}),
    (v4._pool, F32, {"width": 100, "rate": 4, "overlaps": True}),
    (v4._pool, F16, {"width": 7, "rate": 3, "overlaps": False}),
    (v4._compress, F32, {"width": 48, "span": 16, "rate": 4, "overlaps": True, "biased": True}),
    (v4._compress, F32, {"width": 16, "span": 16, "rate": 32, "overlaps": False}),
    (sparse._store, F32, {"width": 21, "rate": 4}),
    (sparse._keep, F32, {"width": 64, "span": 32, "adjacent": False}),
    (sparse._keep, F32, {"width": 32, "span": 32, "adjacent": True}),
]
PUBLISHED = [
    *((v4._heads, {"heads": (heads, 512)}) for heads in (4, 8, 64, 128)),
    *((v4._turn, {"heads": (heads, 512), "undo": True}) for heads in (4, 8, 16, 32, 128)),
    (v4._turn, {"heads": (64, 128)}),
    (v4._keep, FLASH),
    (v4._pool, {"width": 512, "rate": 4, "overlaps": True}),
    (v4._compress, FLASH | {"rate": 4, "overlaps": True}),
    (v4._compress, FLASH | {"rate": 128, "overlaps": False}),
    (v4._compress, {"width": 128, "rate": 4, "overlaps": True}),
    *((sparse._store, {"width": width, "rate": 1}) for width in (512, 1024, 2048)),
    *((sparse._keep, {"adjacent": adjacent}) for adjacent in (False, True)),
]


@pytest.mark.parametrize(
    ("prepare", "dtype", "sizes"), [*EDGES, *(slow(own, BF16, sizes) for own, sizes in PUBLISHED)]
)
def test_queries_and_entries(passes, prepare, dtype, sizes):
    assert len(passes(sized("", prepare, dtype, **sizes))) == 1


def test_an_entry_too_wide_for_the_buffer_is_made_in_steps(card):
    example = sized("", v4._compress, F16, width=1024, rate=4, overlaps=True)
    with prepared(example, card, kernels_of(card)) as run:
        run()
        calls = {name: list(kernels) for name, kernels in kernel_calls().items()}
    assert not {"compress_entries", "keep_entries"} & set(calls)
    assert calls["pool_states"] == calls["turn_ends"] == calls["store_entries"] == ["triton"]


# A row with drafts deep in its context, a prompt's start, a single token, and then padding.
SPANS = (697, 4), (0, 6), (127, 1)
TOKENS = 13


def scattered(device, width, rate=1, block=8, spans=SPANS, causal=True, turned=0):
    """A cache of small shuffled blocks, with others between them, and NaN where nothing lies."""
    longest = max(map(sum, spans))
    roomy, count = plain_device(3, 3 * longest + 2, longest), -(-longest // block)
    roomy.torch_device, roomy.upload = device.torch_device, device.upload
    size = block // rate * (width + turned)
    pages = noise(device, 3 * count + 1, size + 32).fill_(torch.nan)[:, 32:]
    keys, values = pages.tensor_split([block // rate * width], dim=1)
    keys = keys.unflatten(1, (-1, 1, width))
    values = values.unflatten(1, (-1, 1, turned)) if turned else keys[..., :0]
    index = TokenIndex(roomy, 0, block, block, causal)
    owned = (torch.randperm(3 * count) + 1).view(3, -1).tolist()
    index.update(whole := Batch(tuple(map(row_over, owned, [0] * 3, map(sum, spans)))))
    for plane in (keys, values)[: 1 + bool(turned)]:
        x = noise(device, whole.size, 1, plane.shape[3])
        store_entries.portable(x, PagedCache(plane, values, index))
    index.update(Batch(tuple(map(row_over, owned, *zip(*spans, strict=True)))).padded([2]))
    return PagedCache(keys, values, index)


def choice(device, count, rate, spans=SPANS, gaps=False):
    chosen = torch.full((TOKENS, count), -1, dtype=torch.int32)
    seen = [(n + 1) // rate for start, size in spans for n in range(start, start + size)]
    for row, visible in zip(chosen, seen, strict=False):
        row[: min(visible, count)] = torch.randperm(visible)[:count]
    return (chosen[:, torch.randperm(count)] if gaps else chosen).to(device.torch_device)


def attending(device, heads, width, window=0, rate=0, count=0, spans=SPANS, causal=True, turned=0):
    """With a rotary key it is V3.2's form under decode context parallelism."""
    sources = []
    if window:
        recent = scattered(device, width, spans=spans, causal=causal)
        sources.append(sparse_ops.Source(recent, window=window))
    if rate:
        cache = scattered(device, width, rate, max(rate, 32), spans, turned=turned)
        chosen = choice(device, count, rate, spans, bool(turned)) if count else None
        sources.append(sparse_ops.Source(cache, chosen))
    query, rotary = noise(device, TOKENS, heads, width + turned).tensor_split([width], dim=2)
    rotary, sinks = (rotary, None) if turned else (None, 3 * noise(device, heads).float())

    def run():
        out = query.new_empty(query.shape)
        lse = out.new_empty(out.shape[:2], dtype=F32) if turned else None
        sparse_ops.sparse_attention(sources, 2 * width**-0.5, sinks, query, rotary, out, lse)
        if lse is None:
            return out
        assert lse.cpu().isfinite().all()
        return torch.cat([out.float(), lse[..., None].clamp(min=-9) / 4], dim=2)

    return run


LONG = (4400, 4), (0, 6), (127, 1)
V4 = {"width": 512, "window": 128, "spans": LONG}


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (F32, {"heads": 1, "width": 32, "window": 129}),
        (F32, {"heads": 3, "width": 64, "window": 12, "causal": False}),
        (F32, {"heads": 35, "width": 32, "window": 5, "rate": 4, "count": 130}),
        (F16, {"heads": 16, "width": 64, "window": 128, "rate": 2}),
        (F32, {"heads": 5, "width": 64, "rate": 1, "count": 140, "turned": 32}),
        *(slow(BF16, V4 | {"heads": heads}) for heads in (8, 64)),
        *(slow(BF16, V4 | {"heads": heads, "rate": 128}) for heads in (8, 128)),
        slow(BF16, V4 | {"heads": 16, "rate": 4, "count": 512}),
        slow(F16, V4 | {"heads": 32, "rate": 4, "count": 1024}),
        slow(BF16, {"heads": 16, "width": 512, "rate": 1, "count": 2048, "turned": 64}),
    ],
)
def test_sparse_attention(passes, dtype, sizes):
    assert len(passes(sized("", attending, dtype, **sizes))) == 1


def attending_and_turning(device, heads, width, rate, count=0, spans=SPANS):
    recent, far = scattered(device, width, spans=spans), scattered(device, width, rate, 128, spans)
    tokens = far.index.view.size
    chosen = choice(device, count, rate, spans)[:tokens] if count else None
    sources = sparse_ops.Source(recent, window=128), sparse_ops.Source(far, chosen)
    query, sinks = noise(device, tokens, heads, width), 3 * noise(device, heads).float()
    turn = device.upload(np.arange(tokens)[::-1].copy()), noise(device, tokens, 64).float() / 2

    def run():
        out = torch.empty_like(query)
        ops.attend_entries(sources, 2 * width**-0.5, sinks, query, *turn, out)
        return out

    return run


FEW = (1290, 1), (0, 1), (127, 1)


@pytest.mark.parametrize(
    ("dtype", "sizes", "second"),
    [
        (F32, {"heads": 3, "width": 64, "rate": 2, "spans": FEW}, "join_parts"),
        (F32, {"heads": 17, "width": 128, "rate": 4, "count": 300, "spans": FEW}, "join_parts"),
        (F16, {"heads": 3, "width": 64, "rate": 4, "count": 9}, "turn_heads"),
        slow(BF16, {"heads": 8, "width": 512, "rate": 4, "count": 512, "spans": FEW}, "join_parts"),
        slow(BF16, {"heads": 16, "width": 512, "rate": 128, "spans": FEW}, "join_parts"),
        slow(BF16, {"heads": 64, "width": 512, "rate": 128}, "turn_heads"),
    ],
)
def test_few_tokens_share_their_entries_out_among_the_cores(passes, dtype, sizes, second):
    reports = passes(sized("", attending_and_turning, dtype, **sizes))
    assert [each.name for each in reports] == ["sparse_attention", second]
    assert reports[0].programs > 12  # There are only 5 tokens among the few.


def test_a_window_that_is_one_entry_short_would_be_seen(passes):
    def short(source, tokens, right=sparse_attention._source):
        return right(attrs.evolve(source, window=source.window - 1), tokens)

    example = Example("", "", partial(attending, heads=2, width=32, window=99), dtype=F16)
    passes(example)
    with mock.patch.object(sparse_attention, "_source", short), pytest.raises(AssertionError):
        passes(example)
