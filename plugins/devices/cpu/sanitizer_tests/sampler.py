"""Seeded sizes, tensors and indexes. Each tensor ends where its allocation does."""

import random

import torch

from vllm_cairn.caches import PagedCache
from vllm_cairn.checks import row_over
from vllm_cairn.indexes import PageIndex
from vllm_cairn.step import Batch
from vllm_cairn_int8_cache.caches import Calibration, EntryForm, Int8Entries, Int8Heads
from vllm_cairn_mamba.states import StateIndex
from vllm_cairn_sparse.caches import TokenIndex
from vllm_cairn_testkit.devices import plain_device

_TOKENS = 5, 0, 1, 2, 17, 3, 37


def _codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def _scales(*shape):
    return (0.5 + torch.rand(shape)) / 80


class Sampler:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self._random = random.Random(seed)
        self.dtype = (torch.float32, torch.bfloat16, torch.float16)[seed % 3]
        self.tokens = _TOKENS[seed % len(_TOKENS)]

    def pick(self, *options):
        return self._random.choice(options)

    def flag(self):
        return self.pick(False, True)

    def maybe(self, value):
        return self.pick(None, value)

    def few(self):
        return self.pick(1, 2, 3, 5)

    def width(self):
        return self.pick(1, 3, 7, 8, 15, 16, 17, 33, 64, 65, 130)

    def strips(self):
        return self.pick(16, 32, 48)

    def dense(self, *shape):
        return torch.randn(shape).to(self.dtype)

    def strided(self, *shape):
        """Often with gaps between its rows, and so at an odd address."""
        gap = self.pick(0, 1, 5)
        return self.dense(*shape[:-1], gap + shape[-1])[..., gap:]

    def matrices(self, *shape):
        return self.dense(*shape) / shape[-1] ** 0.5

    def counts(self, parts):
        """How the tokens fall into so many parts."""
        return torch.randint(parts, (self.tokens,)).bincount(minlength=parts)

    def paged(self, heads, key_width, value_width):
        index, blocks = self._index(PageIndex, 16)
        keys = self.dense(blocks, heads, key_width, 16).permute(0, 3, 1, 2)
        values = self.dense(blocks, heads, 16, value_width).permute(0, 2, 1, 3)
        return PagedCache(keys, values, index)

    def gathered(self, width, value_width=0, rate=1):
        index, blocks = self._index(TokenIndex, 12)
        parts = (self.strided(blocks, 12 // rate, 1, each) for each in (width, value_width))
        return PagedCache(*parts, index)

    def int8_heads(self, heads, key_width, value_width):
        index, blocks = self._index(PageIndex, 16)
        keys = _codes(blocks, heads, key_width, 16).permute(0, 3, 1, 2)
        values = _codes(blocks, heads, 16, value_width).permute(0, 2, 1, 3)
        if self.flag():
            scales = [_scales(blocks, heads, 16, 1).permute(0, 2, 1, 3) for _ in range(2)]
        else:
            sizes = (heads, key_width), (heads, value_width)
            scales = [self._calibration(_scales(*s), torch.randint(-9, 9, s)) for s in sizes]
        return Int8Heads(keys, values, index, *scales, dtype=self.dtype)

    def int8_entries(self, width, turned=0, is_packed=False, rate=1, kind=TokenIndex):
        index, blocks = self._index(kind, 12)
        form, places = EntryForm(width, turned, self.dtype, is_packed), (blocks, 12 // rate, 1)
        stored = _codes(*places, width), _scales(*places, form.tiles), self.dense(*places, turned)
        keys, values, *_ = *form.joined(*stored), _codes(*places, 0)
        one_scale = self._calibration(torch.full((1, width), 0.02), torch.zeros(1, width))
        return Int8Entries(keys, values, index, form, self.maybe(one_scale) if is_packed else None)

    def _calibration(self, scales, offsets):
        return Calibration.of(scales, offsets, self.dtype, torch.device("cpu"))

    def states(self):
        """An index, and how many blocks it needs."""
        counts = self._row_counts()
        index = StateIndex(plain_device(len(counts), sum(counts), 64), 0, 64, [])
        index.update(Batch(tuple(row_over([1 + n], 5, count) for n, count in enumerate(counts))))
        return index, 1 + len(counts)

    def _row_counts(self):
        return [count for count in self.counts(self.few()).tolist() if count] or [1]

    def _index(self, kind, block):
        spans = [(self.pick(0, 0, 1, 15, 16, 130, 1030), count) for count in self._row_counts()]
        needs = [-(-sum(span) // block) for span in spans]
        owned = (1 + torch.randperm(sum(needs))).split(needs)
        view = Batch(tuple(row_over(b.tolist(), *s) for b, s in zip(owned, spans, strict=True)))
        index = kind(plain_device(len(spans), view.size, max(map(sum, spans))), 0, block, block)
        index.update(view)
        return index, 1 + sum(needs)
