"""Fused infer attention of one query for each sequence, over an int8 cache in pages.

The limits are those of op-plugin's page for npu_fused_infer_attention_score, in its sections on
paged attention and on Q_S = 1. The shapes of the scales are from the page of its second version.
The page also wants as many blocks in the cache as all rows name together. Rows that share a prefix
break that with any dtype, so it is not enforced.
"""

from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn_ascend_emulator._operators import HALVES, require

_BY_CHANNEL, _BY_PAGED_TOKEN_AND_HEAD = 0, 5


@attrs.frozen
class Int8Call:
    query: Tensor
    key: Tensor
    value: Tensor
    input_layout: str = "BSH"
    atten_mask: Any = None
    actual_seq_lengths_kv: Any = None
    key_antiquant_scale: Any = None
    key_antiquant_offset: Any = None
    value_antiquant_scale: Any = None
    value_antiquant_offset: Any = None
    block_table: Any = None
    num_heads: int = 1
    scale: float = 1.0
    num_key_value_heads: int = 0
    block_size: int = 0
    key_antiquant_mode: int = 0
    value_antiquant_mode: int = 0
    softmax_lse_flag: bool = False

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_heads

    def __attrs_post_init__(self) -> None:
        query, key, table = self.query, self.key, self.block_table
        require(self.input_layout == "BSND", "TND takes no int8 cache, and only BSND is emulated")
        require(query.dtype in HALVES, "the query must be fp16 or bf16")
        require(key.dtype is self.value.dtype is torch.int8, "both caches must be int8")
        require(query.dim() == 4 and query.shape[2] == self.num_heads, "the query is not [B,S,N,D]")
        rows, count, heads, width = query.shape
        require(count == 1, "a paged int8 cache takes one query for each sequence")
        require(rows <= 65536 and heads <= 256, "B must be at most 65536, and N at most 256")
        require(width <= 512 and width % 32 == 0, "with int8, D must be 32 to 512, by 32")
        group, rest = divmod(heads, self.kv_heads)
        require(not rest and group <= 64, "there must be 1 to 64 query heads for each KV head")
        require(self.block_size in range(32, 513, 32), "with int8, block_size is 32 to 512, by 32")
        page = self.block_size, self.kv_heads * width
        require(key.shape[1:] == page and key.shape == self.value.shape, "not [blocks,B,N*D]")
        require(page[1] <= 65535, "N * D must be at most 65535")
        require(table is not None and table.dtype is torch.int32, "block_table must be int32")
        lengths, room = self.actual_seq_lengths_kv, table.shape[1] * self.block_size
        require(lengths and len(lengths) == len(table) == rows, "one entry for each sequence")
        require(max(lengths) <= room, "block_table is too narrow")
        require(max(lengths) <= 262144, "one query takes at most 262144 keys")
        if (mask := self.atten_mask) is not None:
            require(mask.dtype in (torch.bool, torch.int8, torch.uint8), "the mask is not 8-bit")
            fits = mask.shape[:3] == (rows, 1, 1) and mask.shape[3] >= room
            require(fits, "the mask must be [B,1,1,S], and as wide as the block table's blocks")
        tensors = (x for x in attrs.astuple(self, recurse=False) if isinstance(x, Tensor))
        require(all(x.is_contiguous() for x in tensors), "not contiguous")
        self._check_scales()

    def _check_scales(self) -> None:
        mode, offsets = self.key_antiquant_mode, self._offsets
        require(mode == self.value_antiquant_mode, "keys and values must have one mode")
        require(mode in (_BY_CHANNEL, _BY_PAGED_TOKEN_AND_HEAD), "only modes 0 and 5 are emulated")
        require(all(x is not None for x in self._scales), "an int8 cache needs both scales")
        require((offsets[0] is None) == (offsets[1] is None), "give both offsets or neither")
        form = (len(self.key), self.kv_heads, self.block_size), torch.float32
        if mode == _BY_CHANNEL:
            form = (1, self.kv_heads, self.query.shape[3]), self.query.dtype
        given = (x for x in (*self._scales, *offsets) if x is not None)
        require(all((x.shape, x.dtype) == form for x in given), f"scales must be {form}")

    @property
    def _scales(self) -> tuple[Any, Any]:
        return self.key_antiquant_scale, self.value_antiquant_scale

    @property
    def _offsets(self) -> tuple[Any, Any]:
        return self.key_antiquant_offset, self.value_antiquant_offset

    def workspace_bytes(self) -> int:
        """No figure is documented. This one grows with the query, so a stale size shows."""
        return 4096 + 4 * self.query.numel()

    def result(self) -> tuple[Tensor, Tensor]:
        out = torch.zeros_like(self.query)
        lse = out.new_full((len(out), self.num_heads, 1, 1), torch.inf, dtype=torch.float32)
        for row, length in enumerate([] if out.is_meta else self.actual_seq_lengths_kv):
            if not length:
                continue
            keys, values = (self._expanded(side, row, length) for side in (0, 1))
            scores = self.scale * torch.einsum("nd,snd->ns", self.query[row, 0].float(), keys)
            if self.atten_mask is not None:
                scores = scores.masked_fill(self.atten_mask[row, 0, :, :length].bool(), -torch.inf)
            out[row, 0] = torch.einsum("ns,snd->nd", scores.softmax(-1), values)
            lse[row, :, 0, 0] = scores.logsumexp(-1)
        return out, lse

    def _expanded(self, side: int, row: int, length: int) -> Tensor:
        """[S,N,D]. The offset is added, and the sum then scaled, as in CANN's other operators."""
        cache, scale, offset = (self.key, self.value)[side], self._scales[side], self._offsets[side]
        blocks = self.block_table[row, : -(-length // self.block_size)].long()
        require(((blocks >= 0) & (blocks < len(cache))).all(), "a block id is out of range")

        def spread(x: Tensor) -> Tensor:
            return x if self.key_antiquant_mode == _BY_CHANNEL else x[blocks].mT[..., None]

        numbers: Tensor = cache[blocks].unflatten(2, (self.kv_heads, -1)).float()
        numbers = (numbers if offset is None else numbers + spread(offset)) * spread(scale)
        return numbers.flatten(0, 1)[:length].repeat_interleave(self.num_heads // self.kv_heads, 1)
