"""The definitions and the CPU's kernels against plain formulas, in fp64."""

import attrs
import pytest
import torch

from vllm_cairn.caches import PagedCache
from vllm_cairn.checks import row_over
from vllm_cairn.step import Batch
from vllm_cairn_cpu._testing import IMPLEMENTATIONS, running_only
from vllm_cairn_sparse import ops
from vllm_cairn_sparse.caches import TokenIndex
from vllm_cairn_sparse.entries import store_entries
from vllm_cairn_testkit.devices import plain_device

BLOCK, BLOCKS_EACH = 24, 100
SPANS = (2200, 2), (0, 19), (61, 1)
TOKENS = 23  # With one of padding.
DTYPES = [(torch.float32, 1e-4), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)]
pytestmark = pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)


@pytest.fixture(params=IMPLEMENTATIONS, autouse=True)
def _implementation(request):
    torch.manual_seed(0)
    with running_only(request.param):
        yield


def written(width, rate, dtype, causal=True):
    """A cache whose other entries are NaN, and the entries that each token may see."""
    pages = torch.full((3 * BLOCKS_EACH + 1, BLOCK // rate, 1, width + 5), torch.nan, dtype=dtype)
    index = TokenIndex(plain_device(3, 4096, BLOCK * BLOCKS_EACH), 0, BLOCK, BLOCK, causal)
    cache = PagedCache(pages[..., :width], pages[..., :0], index)
    blocks = (torch.randperm(3 * BLOCKS_EACH) + 1).view(3, -1).tolist()
    texts = [torch.randn(sum(span), 1, width).to(dtype) for span in SPANS]
    index.update(Batch(tuple(map(row_over, blocks, [0] * 3, map(len, texts)))).padded([2]))
    store_entries(torch.cat([*texts, texts[0][:2]]), cache)
    index.update(Batch(tuple(map(row_over, blocks, *zip(*SPANS, strict=True)))).padded([1]))
    return cache, [
        text[rate - 1 : stop if causal else None : rate, 0].double()
        for text, (start, _) in zip(texts, SPANS, strict=True)
        for stop in range(start + 1, len(text) + 1)
    ]


def scores_of(query, weights, entries):
    return weights.double() @ (query.double() @ entries.T).relu()


def best(scores, count):
    return set(scores.argsort(descending=True)[:count].tolist())


def assert_holds(row, expected):
    assert set(row[: len(expected)].tolist()) == expected
    assert (row[len(expected) :] == -1).all()


@pytest.mark.parametrize(("size", "heads", "count"), [(16, 3, 4), (7, 1, 2), (128, 2, 1)])
def test_each_head_selects_its_own_block_and_the_best(dtype, tolerance, size, heads, count):
    cache, seen = written(40, 1, dtype)
    query = torch.randn(TOKENS, heads, 40).to(dtype)
    out = torch.zeros(heads, TOKENS, count, dtype=torch.int32)
    ops.select_blocks(query, cache, size, out)
    for token, entries in enumerate(seen):
        peaks = torch.stack(
            [(query[token].double() @ run.T).amax(1) for run in entries.split(size)]
        )
        peaks[-1] = torch.inf
        for head, row in enumerate(out[:, token].tolist()):
            assert row == [*sorted(best(peaks[:, head], count)), *[-1] * count][:count]
    assert (out[:, -1] == -1).all()


@pytest.mark.parametrize(("rate", "heads", "count"), [(1, 35, 7), (4, 32, 16), (3, 40, 1)])
def test_selecting(dtype, tolerance, rate, heads, count):
    cache, visible = written(20, rate, dtype)
    query, weights = torch.randn(TOKENS, heads, 20).to(dtype), torch.randn(TOKENS, heads).to(dtype)
    out = torch.empty(TOKENS, count, dtype=torch.int32)
    ops.select_entries(query, weights, cache, None, out)
    for token, entries in enumerate(visible):
        assert_holds(out[token], best(scores_of(query[token], weights[token], entries), count))
    assert_holds(out[-1], set())


def test_a_shortlist_limits_a_later_selection(dtype, tolerance):
    cache, visible = written(16, 2, dtype)
    queries, weights = torch.randn(2, TOKENS, 32, 16).to(dtype), torch.randn(TOKENS, 32).to(dtype)
    first, second = torch.empty(2, TOKENS, 4, dtype=torch.int32)
    shortlist = ops.Shortlist(torch.empty(TOKENS, 2, dtype=torch.int32), 3, made_here=True)
    ops.select_entries(queries[0], weights, cache, shortlist, first)
    ops.select_entries(queries[1], weights, cache, attrs.evolve(shortlist, made_here=False), second)
    for token, entries in enumerate(visible):
        early, late = (scores_of(query[token], weights[token], entries) for query in queries)
        assert_holds(first[token], best(early, 4))
        peaks = torch.tensor([max(early[n : n + 3]) for n in range(0, len(early), 3)])
        peaks[-1:] = torch.inf
        listed = [n for n in range(len(late)) if n // 3 in best(peaks, 2)]
        assert_holds(second[token], {listed[n] for n in best(late[listed], 4)})


@pytest.mark.parametrize("second", ["none", "all", "chosen"])
@pytest.mark.parametrize(("heads", "causal"), [(1, True), (21, True), (4, False)])
def test_attending(dtype, tolerance, heads, causal, second):
    (recent, tokens), (far, entries) = written(32, 1, dtype, causal), written(32, 4, dtype)
    chosen = torch.full((TOKENS, 6), -1, dtype=torch.int32)
    for row, visible in zip(chosen, entries, strict=False):
        row[: len(visible)] = torch.randperm(len(visible))[:6]
    sources = [
        ops.Source(recent, window=17),
        ops.Source(far, chosen if second == "chosen" else None),
    ]
    query, sinks = torch.randn(TOKENS, heads, 32).to(dtype), 2 * torch.randn(heads)
    out = torch.empty_like(query)
    ops.sparse_attention(sources[: 1 + (second != "none")], 0.3, sinks, query, None, out)
    for token, (near, older) in enumerate(zip(tokens, entries, strict=True)):
        numbers = {"none": [], "all": slice(None), "chosen": chosen[token, : len(older)]}[second]
        keys = torch.cat([near[-17:], older[numbers]])
        scores = torch.cat([0.3 * query[token].double() @ keys.T, sinks[:, None]], 1)
        expected = scores.softmax(1)[:, :-1] @ keys
        torch.testing.assert_close(out[token].double(), expected, atol=tolerance, rtol=0)
    assert out[-1].isfinite().all()
