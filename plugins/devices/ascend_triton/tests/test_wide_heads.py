"""Paged attention for wide heads, and sinks."""

from functools import partial

import pytest
import torch

from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import PagedCache
from vllm_cairn.checks import noise, row_over, sized
from vllm_cairn.indexes import PageIndex
from vllm_cairn.step import Batch
from vllm_cairn_ascend_emulator import counters
from vllm_cairn_paged.ops import paged_attention
from vllm_cairn_variants.ops import add_sinks, attention_with_sinks

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
slow = partial(pytest.param, marks=pytest.mark.slow)
# A decoding row, one with drafts across a block's end, a prompt's start, and a later chunk.
SPANS = (200, 1), (126, 4), (0, 19), (100, 9)


def attending(device, heads, widths, block=128, window=None, cap=None, sinks=False):
    """The cache holds NaN outside each row's length and window."""
    count = -(-256 // block)
    owned = (torch.randperm(len(SPANS) * count) + 1).view(len(SPANS), -1)
    planes = [torch.full((owned.numel() + 1, block, heads[1], n), torch.nan) for n in widths]
    for blocks, (start, size) in zip(owned, SPANS, strict=True):
        held = torch.arange(max(0, start + 1 - window) if window else 0, start + size)
        for plane in planes:
            plane[blocks[held // block], held % block] = torch.randn(len(held), *plane.shape[2:])
    index, dtype = PageIndex(device, 0, block, block), device.settings.dtype
    index.update(Batch(tuple(row_over([1], 0, 1) for _ in range(8))))  # It leaves stale rows.
    rows = map(row_over, owned.tolist(), *zip(*SPANS, strict=True))
    index.update(view := Batch(tuple(rows)).padded([2]))
    cache = PagedCache(*(plane.to(dtype).to(device.torch_device) for plane in planes), index)
    shape = AttentionShape(*heads, *widths, 2 * widths[0] ** -0.5, dtype, window, cap)
    query = noise(device, view.size, heads[0] + 1, widths[0])[:, 1:]
    scores = 3 * noise(device, heads[0])

    def run():
        out = query.new_empty(view.size, heads[0], widths[1])
        if sinks:
            attention_with_sinks(cache, shape, query, out, scores)
        else:
            paged_attention(cache, shape, query, out, None)
        return out

    return run


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (F32, {"heads": (6, 2), "widths": (144, 48), "block": 48, "window": 21, "sinks": True}),
        (F16, {"heads": (1, 1), "widths": (256, 256), "cap": 1.5}),
        (F16, {"heads": (35, 1), "widths": (192, 160), "window": 1, "sinks": True}),
        slow(BF16, {"heads": (16, 2), "widths": (192, 128), "window": 128, "sinks": True}),
        slow(BF16, {"heads": (16, 1), "widths": (192, 128)}),
        slow(BF16, {"heads": (8, 1), "widths": (256, 256), "sinks": True}),
        slow(BF16, {"heads": (8, 4), "widths": (256, 256), "cap": 50.0, "window": 64}),
        slow(BF16, {"heads": (16, 2), "widths": (512, 512), "sinks": True}),
    ],
)
def test_attention(passes, dtype, sizes):
    names = [each.name for each in passes(sized("", attending, dtype, **sizes))]
    assert names == ["wide_attention", "add_sinks"][: 1 + sizes.get("sinks", False)]


def test_asking_for_the_sums_later_compiles_nothing(passes):
    """Layers with bidirectional spans do so only in steps with prompts."""
    example = partial(sized, "", attending, F16, heads=(2, 1), widths=(144, 16), window=3)
    passes(example())
    compiled = counters()["compilations"]["wide_attention"]
    passes(example(sinks=True))
    assert counters()["compilations"]["wide_attention"] == compiled


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 1, 7), F32), ((45, 6, 64), F16), ((3, 64, 64), BF16), ((3, 35, 256), BF16)],
)
def test_sinks(agrees, shape, dtype):
    lse = 30 * torch.randn(shape[:2])
    lse[1:2], lse[2:3, 1:] = torch.nan, torch.inf  # Padding.
    agrees(add_sinks, torch.randn(shape).to(dtype), lse, torch.randn(shape[1]).to(dtype))
