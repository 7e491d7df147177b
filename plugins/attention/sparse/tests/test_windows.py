"""The index of a window lists only the latest blocks."""

import torch

from vllm_cairn.caches import PagedCache
from vllm_cairn.checks import row_over
from vllm_cairn.step import Batch
from vllm_cairn_sparse.caches import TokenIndex
from vllm_cairn_sparse.ops import Source, sparse_attention
from vllm_cairn_testkit.devices import plain_device

BLOCK, WINDOW, LONGEST = 8, 12, 4096


def test_it_finds_what_an_index_of_all_blocks_does():
    torch.manual_seed(0)
    pages, device = (
        torch.randn(2 * LONGEST // BLOCK + 1, BLOCK, 1, 16),
        plain_device(2, 40, LONGEST),
    )
    owned = (torch.randperm(len(pages) - 1) + 1).view(2, -1).tolist()
    whole, latest = (TokenIndex(device, 0, BLOCK, BLOCK, window=each) for each in (None, WINDOW))
    assert (whole.blocks.shape[1], latest.blocks.shape[1]) == (512, 10)
    query = torch.randn(40, 2, 16)
    for start in *range(60), LONGEST - 38:
        rows = row_over(owned[0], start, 38), row_over(owned[1], 4000 + start % 60, 1)
        results = torch.empty(2, *query.shape)
        for index, out in zip((whole, latest), results, strict=True):
            index.update(Batch(rows).padded([1]))
            source = Source(PagedCache(pages, pages[..., :0], index), window=WINDOW)
            sparse_attention.portable([source], 1.0, None, query, None, out)
        assert results[0].equal(results[1])
        assert whole.slots.equal(latest.slots)
        assert not ((whole.seen - latest.seen) % WINDOW).any()  # A compressor's runs stay.
