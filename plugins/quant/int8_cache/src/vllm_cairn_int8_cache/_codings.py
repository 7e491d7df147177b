"""What a layer with an int8 cache declares, and what it makes of the memory that it gets."""

from collections.abc import Hashable
from typing import Any

import attrs
import torch

from vllm_cairn.caches import CacheShape
from vllm_cairn_int8_cache._kind import Int8Shape, WholeEntries
from vllm_cairn_int8_cache.caches import Calibration, EntryForm, Int8Entries, Int8Heads
from vllm_cairn_paged.coding import Coding, Content


@attrs.define
class Int8Coding(Coding):
    is_calibrated: bool
    calibrations: tuple[Calibration, ...] = attrs.field(default=(), init=False)
    """For keys and for values, or for latents. They are set as the weights load."""


@attrs.define
class HeadsCoding(Int8Coding):
    dtype: torch.dtype

    def spec(self, shape: CacheShape) -> Hashable:
        return Int8Shape(attrs.evolve(shape, dtype=torch.int8), not self.is_calibrated)

    def over(self, cache: Any) -> Int8Heads:
        scales = self.calibrations or (cache.key_scales, cache.value_scales)
        return Int8Heads(cache.keys, cache.values, cache.index, *scales, dtype=self.dtype)


@attrs.define
class EntriesCoding(Int8Coding):
    form: EntryForm

    def spec(self, shape: CacheShape) -> Hashable:
        keys, values = self.form.bytes
        if shape.contiguous_entries:  # Its own kind knows how to pack and index it.
            return attrs.evolve(shape, key_width=keys, value_width=values, dtype=torch.int8)
        return Int8Shape(WholeEntries(1, keys, values, torch.int8, causal=shape.causal), False)

    def over(self, cache: Any) -> Int8Entries:
        return Int8Entries(cache.keys, cache.values, cache.index, self.form, *self.calibrations)


def coding_for(content: Content, shape: CacheShape, is_calibrated: bool) -> Int8Coding:
    if content == "heads":
        return HeadsCoding(is_calibrated, shape.dtype)
    form = EntryForm(shape.key_width, shape.value_width, shape.dtype, content == "latents")
    return EntriesCoding(is_calibrated, form)
