"""The two forms of an int8 cache, and the arithmetic of both.

A number is stored as `round(x / scale + offset)`, with ties to even, within -128 and 127. A scale
that is not calibrated is a 127th of the largest magnitude that shares it, and has no offset.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn.caches import contiguous_pieces
from vllm_cairn_int8_cache import ops
from vllm_cairn_paged.coding import CodedCache

__all__ = ["Calibration", "EntryForm", "Int8Entries", "Int8Heads"]

_TILE = 128


@attrs.frozen
class Calibration:
    """A checkpoint's scales for one plane of a cache. Each tensor is [heads, width]."""

    scales: Tensor
    """fp32."""
    offsets: Tensor
    """int32."""
    for_reading: tuple[Tensor, Tensor | None]
    """In the model's dtype: the scales, and the negated offsets unless all are zero."""

    @classmethod
    def of(
        cls, scales: Tensor, offsets: Tensor, dtype: torch.dtype, device: torch.device
    ) -> Calibration:
        """From tensors on the host."""
        shifts = (-offsets).to(dtype).contiguous().to(device) if offsets.any() else None
        wide, whole, narrow = (
            each.contiguous().to(device)
            for each in (scales.float(), offsets.int(), scales.to(dtype))
        )
        return cls(wide, whole, (narrow, shifts))

    def encode(self, x: Tensor) -> Tensor:
        return _codes(x.float() / self.scales + self.offsets)

    def decode(self, codes: Tensor) -> Tensor:
        return (codes.float() - self.offsets) * self.scales


class _Int8Cache(CodedCache):
    dtype: torch.dtype

    def held(self, row: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
        size = self.index.block_size
        seen = torch.arange(start, stop, device=self.keys.device)
        keys, values = self.at(self.index.blocks[row][seen // size].long(), seen % size)
        return keys.to(self.dtype), values.to(self.dtype)


@attrs.frozen
class Int8Heads(_Int8Cache):
    """Keys and values as int8 [blocks, tokens, heads, width].

    Their scales are calibrated, or else fp32 [blocks, tokens, heads, 1], with tokens innermost.
    """

    key_scales: Tensor | Calibration
    value_scales: Tensor | Calibration
    dtype: torch.dtype = attrs.field(kw_only=True)
    """The model's."""

    @property
    def planes(self) -> tuple[tuple[Tensor, Tensor | Calibration], ...]:
        return (self.keys, self.key_scales), (self.values, self.value_scales)

    def operation_for(self, name: str) -> Callable[..., Any]:
        own: dict[str, Callable[..., Any]] = {
            "cache_write": ops.int8_cache_write,
            "paged_attention": ops.int8_paged_attention,
        }
        return own[name]

    def store(self, key: Tensor, value: Tensor, blocks: Tensor, offsets: Tensor) -> None:
        for x, (codes, scales) in zip((key, value), self.planes, strict=True):
            if isinstance(scales, Calibration):
                codes[blocks, offsets] = scales.encode(x)
            else:
                codes[blocks, offsets], own = _by_peak(x)
                pieces, numbers = _scale_pieces(scales, blocks, offsets)
                pieces[numbers] = own[..., None]

    def at(self, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        def read(codes: Tensor, scales: Tensor | Calibration) -> Tensor:
            if isinstance(scales, Calibration):
                return scales.decode(codes[blocks, offsets])
            pieces, numbers = _scale_pieces(scales, blocks, offsets)
            return codes[blocks, offsets].float() * pieces[numbers][..., 0]

        return read(self.keys, self.key_scales), read(self.values, self.value_scales)

    def rounded(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        def there_and_back(x: Tensor, scales: Tensor | Calibration) -> Tensor:
            if isinstance(scales, Calibration):
                return scales.decode(scales.encode(x)).to(x.dtype)
            codes, own = _by_peak(x)
            return (codes.float() * own).to(x.dtype)

        return there_and_back(key, self.key_scales), there_and_back(value, self.value_scales)


@attrs.frozen
class EntryForm:
    """How a vector of `width` lies in the bytes of a cache with one head.

    If it `is_packed`, the keys hold its codes, a rotary key of `rotary_width` in `dtype`, and an
    fp32 scale for each tile. Otherwise they hold its codes, and the values its one fp16 scale.
    These are the forms that Ascend's operators read.
    """

    width: int
    rotary_width: int
    dtype: torch.dtype
    is_packed: bool

    @property
    def tiles(self) -> int:
        return self.width // _TILE if self.is_packed and self.width % _TILE == 0 else 1

    @property
    def bytes(self) -> tuple[int, int]:
        """Of an entry in the keys, and in the values."""
        if not self.is_packed:
            return self.width, 2
        return self.width + self.rotary_width * self.dtype.itemsize + 4 * self.tiles, 0

    def joined(self, codes: Tensor, scales: Tensor, rotary: Tensor) -> list[Tensor]:
        """The bytes for the keys and, if it has any there, for the values."""
        if not self.is_packed:
            return [codes, scales.half().view(torch.int8)]
        floats = (each.contiguous().view(torch.int8) for each in (rotary, scales) if each.shape[-1])
        return [torch.cat([codes, *floats], dim=-1)]

    def decode(self, keys: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The fp32 vectors and rotary keys in such bytes."""
        codes, end = keys[..., : self.width].float(), self.bytes[0] - 4 * self.tiles
        if values is not None:
            return codes * _as(values, torch.float16), codes[..., :0]
        scales = _as(keys[..., end:], torch.float32)[..., None]
        vectors = (codes.unflatten(-1, (self.tiles, -1)) * scales).flatten(-2)
        if not self.rotary_width:
            return vectors, vectors[..., :0]
        return vectors, _as(keys[..., self.width : end], self.dtype)


@attrs.frozen
class Int8Entries(_Int8Cache):
    """Vectors that all heads share. The keys and values are int8 [blocks, entries, 1, bytes]."""

    form: EntryForm
    calibration: Calibration | None = None
    """One scale for all channels, and no offset. Each tile gets a copy of it."""

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.form.dtype

    @property
    def planes(self) -> list[Tensor]:
        return [self.keys] if self.form.is_packed else [self.keys, self.values]

    def operation_for(self, name: str) -> Callable[..., Any]:
        own: dict[str, Callable[..., Any]] = {
            "cache_write": ops.int8_store_entries,
            "store_entries": lambda x, cache: ops.int8_store_entries(x, x[..., :0], cache),
            "latent_attention": ops.int8_latent_attention,
            "select_entries": ops.int8_select_entries,
            "sparse_attention": ops.int8_sparse_attention,
        }
        return own[name]

    def encode(self, x: Tensor, rotary: Tensor) -> list[Tensor]:
        tiles = self.form.tiles
        if self.calibration:
            scales = self.calibration.scales[:, :tiles].expand(len(x), 1, tiles)
            return self.form.joined(self.calibration.encode(x), scales, rotary)
        codes, scales = _by_peak(x.unflatten(2, (tiles, -1)))
        return self.form.joined(codes.flatten(2), scales.flatten(2), rotary)

    def put(self, encoded: list[Tensor]) -> None:
        """Store those of the step's tokens that complete an entry. Others go to block 0."""
        each = self.keys.shape[1]
        rate, slots = self.index.block_size // each, self.index.slots[: len(encoded[0])].long()
        if rate > 1:
            slots = slots // rate * (slots % rate == rate - 1)
        places = slots.clamp(min=0)
        for plane, new in zip(self.planes, encoded, strict=True):
            pieces, numbers = contiguous_pieces(plane, places // each, places % each)
            pieces[numbers] = new.reshape(*numbers.shape, -1)

    def at(self, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        found = (contiguous_pieces(plane, blocks, offsets) for plane in self.planes)
        return self.form.decode(*(rows[n].flatten(-2).unsqueeze(-2) for rows, n in found))

    def rounded(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.form.decode(*self.encode(key, value))[0].to(key.dtype), value


def _codes(steps: Tensor) -> Tensor:
    return steps.nan_to_num(0.0).round().clamp(-128, 127).to(torch.int8)


def _by_peak(x: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and one scale for the last dimension."""
    scales = x.float().abs().amax(-1, keepdim=True) / 127
    return _codes(x.float() / scales), scales


def _scale_pieces(scales: Tensor, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    heads = torch.arange(scales.shape[2], device=scales.device)
    return contiguous_pieces(scales, blocks[:, None], offsets[:, None], heads)


def _as(raw: Tensor, dtype: torch.dtype) -> Tensor:
    return raw.clone(memory_format=torch.contiguous_format).view(dtype).float()
