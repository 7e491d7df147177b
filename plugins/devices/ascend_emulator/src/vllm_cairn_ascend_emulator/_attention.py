"""Fused infer attention in the paged TND form, from Huawei's documentation."""

from itertools import pairwise
from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn_ascend_emulator._operators import operator, require

_UNLIMITED = 2147483647
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? atten_mask=None,"
    " SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None,"
    " Tensor? block_table=None, int num_heads=1, float scale=1.0,"
    f" int pre_tokens={_UNLIMITED}, int next_tokens={_UNLIMITED}, str input_layout='BSH',"
    " int num_key_value_heads=0, int sparse_mode=0, int block_size=0"
)
_MASK = torch.ones(2048, 2048, dtype=torch.int8, device="cpu").triu(1)


@attrs.frozen
class _Call:
    query: Tensor
    key: Tensor
    value: Tensor
    atten_mask: Any = None
    actual_seq_lengths: Any = None
    actual_seq_lengths_kv: Any = None
    block_table: Any = None
    num_heads: int = 1
    scale: float = 1.0
    pre_tokens: int = _UNLIMITED
    next_tokens: int = _UNLIMITED
    input_layout: str = "BSH"
    num_key_value_heads: int = 0
    sparse_mode: int = 0
    block_size: int = 0

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_heads

    def __attrs_post_init__(self) -> None:
        query, key, value, table = self.query, self.key, self.value, self.block_table
        require(self.input_layout == "TND" and table is not None, "only paged TND is emulated")
        require(query.dtype in (torch.float16, torch.bfloat16), "the query must be fp16 or bf16")
        require(query.dtype is key.dtype is value.dtype, "query and cache must have one dtype")
        require(all(x.is_contiguous() for x in (query, key, value, table)), "not contiguous")
        require(query.dim() == 3 and query.shape[1] == self.num_heads, "the query is not [T,N,D]")
        require(query.shape[2] in (64, 128, 192), "the head size must be 64, 128 or 192")
        group, rest = divmod(self.num_heads, self.kv_heads)
        require(not rest and group <= 64, "there must be 1 to 64 query heads for each KV head")
        require(self.block_size in (128, 256, 384, 512), "block_size must be 128 to 512, by 128")
        page = self.block_size, self.kv_heads * query.shape[2]
        require(key.shape[1:] == page and key.shape == value.shape, "a cache is not [blocks,B,N*D]")
        require(page[1] <= 65535, "N * D must be at most 65535")
        require(table.dtype is torch.int32 and table.dim() == 2, "block_table must be 2-D int32")

        ends, lengths = self.actual_seq_lengths, self.actual_seq_lengths_kv
        require(ends and lengths, "TND needs both lists of lengths")
        require(len(ends) == len(lengths) == len(table) <= 4096, "one entry for each sequence")
        require(ends[-1] == len(query), "query lengths must be cumulative, and end at T")
        for (start, end), length in zip(pairwise([0, *ends]), lengths, strict=True):
            require(start <= end, "query lengths must be cumulative")
            require(length == 0 or length >= end - start, "a sequence has fewer keys than queries")
            require(length <= table.shape[1] * self.block_size, "block_table is too narrow")

        require(self.sparse_mode in (0, 3, 4), "only the sparse modes 0, 3 and 4 are emulated")
        mask = self.atten_mask
        if self.sparse_mode == 0:
            require(mask is None, "a full mask is not emulated")
        else:
            kinds = torch.bool, torch.int8, torch.uint8
            require(mask is not None and mask.dtype in kinds, "the mask must be bool or 8-bit")
            require(mask.shape == _MASK.shape, "the mask must be 2048 by 2048")

    def workspace_bytes(self) -> int:
        """No figure is documented. This one grows with the query, so a stale size shows."""
        return 4096 + 4 * self.query.numel()

    def result(self) -> Tensor:
        if self.sparse_mode:
            require(torch.equal(self.atten_mask.view(torch.int8), _MASK), "the mask is not causal")
        out = torch.zeros_like(self.query)
        for sequence, (start, end) in enumerate(pairwise([0, *self.actual_seq_lengths])):
            if (length := self.actual_seq_lengths_kv[sequence]) and end > start:
                for first in range(start, end, 512):  # Or the scores could outgrow the host.
                    last = min(first + 512, end)
                    query = self.query[first:last]
                    out[first:last] = self._attend(query, sequence, length, length - (end - first))
        return out

    def _attend(self, query: Tensor, sequence: int, length: int, corner: int) -> Tensor:
        """Both sparse modes align at the bottom right: the first query is at key `corner`."""
        blocks = self.block_table[sequence, : -(-length // self.block_size)]
        # A card does not check this, and reads whatever is there.
        require(((blocks >= 0) & (blocks < len(self.key))).all(), "a block id is out of range")

        def by_query_head(cache: Tensor) -> Tensor:
            tokens = cache[blocks].view(-1, self.kv_heads, query.shape[2])[:length].float()
            return tokens.repeat_interleave(self.num_heads // self.kv_heads, 1).transpose(0, 1)

        scores = query.float().transpose(0, 1) @ by_query_head(self.key).mT * self.scale
        seen = torch.ones(len(query), length, dtype=torch.bool, device="cpu")
        if self.sparse_mode == 3:
            seen = seen.tril(corner)
        elif self.sparse_mode == 4:
            seen = seen.tril(corner + self.next_tokens).triu(corner - self.pre_tokens)
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        return (weights @ by_query_head(self.value)).transpose(0, 1)


@operator(f"npu_fused_infer_attention_score({_ARGUMENTS}) -> (Tensor, Tensor)")
def attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return _Call(*args, **kwargs).result(), torch.empty(0, dtype=torch.float32, device="cpu")


@operator(
    f"npu_fused_infer_attention_score.out({_ARGUMENTS}, Tensor? workspace=None, Tensor[] out)"
    " -> (Tensor, Tensor)"
)
def attention_into(
    *args: Any, out: list[Tensor], workspace: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, ...]:
    call = _Call(*args, **kwargs)
    require(workspace is None or workspace.nbytes >= call.workspace_bytes(), "workspace too small")
    fits = (out[0].shape, out[0].dtype) == (call.query.shape, call.query.dtype)
    require(len(out) == 2 and fits and out[0].is_contiguous(), "out must be [like the query, lse]")
    out[0].copy_(call.result())
    return tuple(out)


@operator(f"_npu_fused_infer_attention_score_get_max_workspace({_ARGUMENTS}) -> Tensor")
def attention_workspace(*args: Any, **kwargs: Any) -> Tensor:
    return torch.empty(_Call(*args, **kwargs).workspace_bytes(), dtype=torch.uint8, device="cpu")
