"""Fused infer attention in the TND layout, from Huawei's documentation."""

from itertools import pairwise
from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn_ascend_emulator._int8_attention import Int8Call
from vllm_cairn_ascend_emulator._operators import HALVES, operator, require

_UNLIMITED = 2147483647
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? atten_mask=None,"
    " SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None,"
    " Tensor? key_antiquant_scale=None, Tensor? key_antiquant_offset=None,"
    " Tensor? value_antiquant_scale=None, Tensor? value_antiquant_offset=None,"
    " Tensor? block_table=None, Tensor? query_rope=None, Tensor? key_rope=None,"
    " int num_heads=1, float scale=1.0,"
    f" int pre_tokens={_UNLIMITED}, int next_tokens={_UNLIMITED}, str input_layout='BSH',"
    " int num_key_value_heads=0, int sparse_mode=0, int block_size=0,"
    " int key_antiquant_mode=0, int value_antiquant_mode=0, bool softmax_lse_flag=False"
)
# For the second version's arguments.
_FIRST_NAMES = {
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
    "num_query_heads": "num_heads",
    "softmax_scale": "scale",
    "return_softmax_lse": "softmax_lse_flag",
}
_SECOND_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? atten_mask=None,"
    " SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_kvlen=None, Tensor? block_table=None,"
    " Tensor? learnable_sink=None, int num_query_heads=1, int num_key_value_heads=0,"
    f" float softmax_scale=1.0, int pre_tokens={_UNLIMITED}, int next_tokens={_UNLIMITED},"
    " str input_layout='BSH', int sparse_mode=0, int block_size=0, bool return_softmax_lse=False"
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
    query_rope: Any = None
    key_rope: Any = None
    num_heads: int = 1
    scale: float = 1.0
    pre_tokens: int = _UNLIMITED
    next_tokens: int = _UNLIMITED
    input_layout: str = "BSH"
    num_key_value_heads: int = 0
    sparse_mode: int = 0
    block_size: int = 0
    softmax_lse_flag: bool = False
    learnable_sink: Any = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_heads

    @property
    def key_counts(self) -> list[int]:
        """They are given for each sequence if the cache is paged, and else cumulatively."""
        given: list[int] = self.actual_seq_lengths_kv
        if self.block_table is not None:
            return given
        return [end - start for start, end in pairwise([0, *given])]

    def __attrs_post_init__(self) -> None:
        query, key, value = self.query, self.key, self.value
        require(self.input_layout == "TND", "only TND is emulated")
        require(query.dtype in HALVES, "the query must be fp16 or bf16")
        require(query.dtype is key.dtype is value.dtype, "query and cache must have one dtype")
        require(all(x.is_contiguous() for x in (query, key, value)), "not contiguous")
        require(query.dim() == 3 and query.shape[1] == self.num_heads, "the query is not [T,N,D]")

        ends, lengths = self.actual_seq_lengths, self.actual_seq_lengths_kv
        require(ends and lengths, "TND needs both lists of lengths")
        require(len(ends) == len(lengths) <= 4096, "one entry for each sequence")
        require(ends[-1] == len(query), "query lengths must be cumulative, and end at T")
        for (start, end), length in zip(pairwise([0, *ends]), self.key_counts, strict=True):
            require(start <= end, "query lengths must be cumulative")
            enough = length == 0 or length >= end - start or self.sparse_mode == 0
            require(enough, "a sequence has fewer keys than queries")

        if self.query_rope is None and self.key_rope is None:
            # The manual has only 128 and 192. vllm-ascend serves the others on CANN 9.1.
            require(query.shape[2] in (64, 128, 192, 256), "the head size must be 64 to 256, by 64")
            group, rest = divmod(self.num_heads, self.kv_heads)
            require(not rest and group <= 64, "there must be 1 to 64 query heads for each KV head")
        else:
            self._check_latents()
        if self.block_table is None:
            self._check_unpaged()
        else:
            self._check_pages()
        self._check_mask()
        if (sinks := self.learnable_sink) is not None:
            require(query.shape[2] <= 128, "with sinks, a value is at most 128 wide")
            fits = (sinks.dtype, sinks.shape) == (torch.bfloat16, (self.num_heads,))
            require(fits, "the sinks must be bf16 [N]")

    def _check_latents(self) -> None:
        query, ropes = self.query, (self.query_rope, self.key_rope)
        require(all(rope is not None for rope in ropes), "give both ropes or neither")
        require(self.block_table is not None, "ropes are emulated only with a paged cache")
        require(query.shape[2] == 512 and self.kv_heads == 1, "MLA has one KV head of size 512")
        require(self.num_heads in (1, 2, 4, 8, 16, 32, 64, 128), "MLA's N must be a power of two")
        shapes = (*query.shape[:2], 64), (*self.key.shape[:2], 64)
        require(tuple(rope.shape for rope in ropes) == shapes, "a rope must have size 64")
        require(all(x.dtype is query.dtype and x.is_contiguous() for x in ropes), "a bad rope")
        longest = max(end - start for start, end in pairwise([0, *self.actual_seq_lengths]))
        require(longest <= 16, "MLA takes at most 16 queries for each sequence")
        require(self.sparse_mode == 3 or longest == 1, "MLA needs mode 3 for several queries")

    def _check_unpaged(self) -> None:
        keys, width = (self.actual_seq_lengths_kv[-1], self.kv_heads), self.query.shape[2]
        require(self.key.shape == (*keys, width), "the key is not [T,N,D]")
        widths = (width, 128) if width == 192 else (width,)
        require(self.value.shape in [(*keys, each) for each in widths], "the value is not [T,N,D]")

    def _check_pages(self) -> None:
        key, table = self.key, self.block_table
        require(self.block_size in (128, 256, 384, 512), "block_size must be 128 to 512, by 128")
        page = self.block_size, self.kv_heads * self.query.shape[2]
        fits = key.shape[1:] == page and key.shape == self.value.shape
        require(fits, "a cache is not [blocks,B,N*D]")
        require(page[1] <= 65535, "N * D must be at most 65535")
        require(table.is_contiguous(), "not contiguous")
        require(table.dtype is torch.int32 and table.dim() == 2, "block_table must be 2-D int32")
        require(len(table) == len(self.key_counts), "one entry for each sequence")
        room = table.shape[1] * self.block_size
        require(max(self.key_counts) <= room, "block_table is too narrow")

    def _check_mask(self) -> None:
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

    def result(self) -> tuple[Tensor, Tensor]:
        paged = self.block_table is not None
        out = self.query.new_zeros(
            *self.query.shape[:2], (self.query if paged else self.value).shape[2]
        )
        lse = out.new_full((*out.shape[:2], 1), torch.inf, dtype=torch.float32)
        if out.is_meta:
            return out, lse
        if self.sparse_mode:
            require(torch.equal(self.atten_mask.view(torch.int8), _MASK), "the mask is not causal")
        for sequence, (start, end) in enumerate(pairwise([0, *self.actual_seq_lengths])):
            if (length := self.key_counts[sequence]) and end > start:
                for first in range(start, end, 512):  # Or the scores could outgrow the host.
                    own = slice(first, min(first + 512, end))
                    out[own], lse[own] = self._attend(own, sequence, length - (end - first))
        return out, lse

    def _by_query_head(self, source: Tensor, sequence: int) -> Tensor:
        length = self.key_counts[sequence]
        if self.block_table is None:
            tokens = source[: self.actual_seq_lengths_kv[sequence]][-length:]
        else:
            blocks = self.block_table[sequence, : -(-length // self.block_size)]
            # A card does not check this, and reads whatever is there.
            require(((blocks >= 0) & (blocks < len(source))).all(), "a block id is out of range")
            tokens = source[blocks].flatten(0, 1)[:length].unflatten(1, (self.kv_heads, -1))
        return tokens.float().repeat_interleave(self.num_heads // self.kv_heads, 1).transpose(0, 1)

    def _attend(self, own: slice, sequence: int, corner: int) -> tuple[Tensor, Tensor]:
        """Both sparse modes align at the bottom right: the first query is at key `corner`."""

        def products(query: Tensor, key: Tensor) -> Tensor:
            return query[own].float().transpose(0, 1) @ self._by_query_head(key, sequence).mT

        scores = products(self.query, self.key)
        if self.query_rope is not None:
            scores += products(self.query_rope, self.key_rope)
        seen = torch.ones(scores.shape[1:], dtype=torch.bool, device="cpu")
        if self.sparse_mode == 3:
            seen = seen.tril(corner)
        elif self.sparse_mode == 4:
            seen = seen.tril(corner + self.next_tokens).triu(corner - self.pre_tokens)
        scores = (scores * self.scale).masked_fill(~seen, -torch.inf)
        values = self._by_query_head(self.value, sequence)
        if self.learnable_sink is not None:
            sinks = self.learnable_sink.float()[:, None, None].expand(*scores.shape[:2], 1)
            scores = torch.cat([scores, sinks], dim=-1)
        out = scores.softmax(-1)[..., : values.shape[1]] @ values
        return out.transpose(0, 1), scores.logsumexp(-1, keepdim=True).transpose(0, 1)


def _call(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> _Call | Int8Call:
    given = {_FIRST_NAMES.get(name, name): each for name, each in given.items()}
    return (Int8Call if key.dtype is torch.int8 else _Call)(query, key, value, **given)


@operator(f"npu_fused_infer_attention_score_v2({_SECOND_ARGUMENTS}) -> (Tensor, Tensor)")
@operator(f"npu_fused_infer_attention_score({_ARGUMENTS}) -> (Tensor, Tensor)")
def attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    call = _call(*args, **kwargs)
    out, lse = call.result()
    return out, lse if call.softmax_lse_flag else lse.new_empty(0)


@operator(
    f"npu_fused_infer_attention_score_v2.out({_SECOND_ARGUMENTS}, Tensor? workspace=None,"
    " Tensor[] out) -> (Tensor, Tensor)"
)
@operator(
    f"npu_fused_infer_attention_score.out({_ARGUMENTS}, Tensor? workspace=None, Tensor[] out)"
    " -> (Tensor, Tensor)"
)
def attention_into(
    *args: Any, out: list[Tensor], workspace: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, ...]:
    call = _call(*args, **kwargs)
    require(workspace is None or workspace.nbytes >= call.workspace_bytes(), "workspace too small")
    fits = (out[0].shape, out[0].dtype) == (call.query.shape, call.query.dtype)
    require(len(out) == 2 and fits and out[0].is_contiguous(), "out must be [like the query, lse]")
    result, lse = call.result()
    out[0].copy_(result)
    if call.softmax_lse_flag:
        fits = (out[1].shape, out[1].dtype) == (lse.shape, lse.dtype)
        require(fits and out[1].is_contiguous(), "the lse must be fp32 [T,N,1] or [B,N,1,1]")
        out[1].copy_(lse)
    return tuple(out)


@operator(f"_npu_fused_infer_attention_score_v2_get_max_workspace({_SECOND_ARGUMENTS}) -> Tensor")
@operator(f"_npu_fused_infer_attention_score_get_max_workspace({_ARGUMENTS}) -> Tensor")
def attention_workspace(*args: Any, **kwargs: Any) -> Tensor:
    return torch.empty(_call(*args, **kwargs).workspace_bytes(), dtype=torch.uint8, device="cpu")


@operator(
    "npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type) -> (Tensor, Tensor)"
)
def attention_update(
    lse: list[Tensor], local_out: list[Tensor], update_type: int
) -> tuple[Tensor, Tensor]:
    require(update_type == 0, "only the type without an lse is emulated")
    require(1 <= len(lse) == len(local_out) <= 16, "there must be 1 to 16 parts of each")
    for each, out in zip(lse, local_out, strict=True):
        require(out.dim() == 2 and each.shape == out.shape[:1], "the parts must be [N] and [N,D]")
        require(each.dtype is torch.float32, "an lse must be fp32")
        require(out.shape[1] <= 512 and out.shape[1] % 8 == 0, "D must be 8 to 512, by 8")
    total = torch.stack(lse).double().logsumexp(0)
    terms = [out * (each - total).exp()[:, None] for each, out in zip(lse, local_out, strict=True)]
    return torch.stack(terms).sum(0).to(local_out[0].dtype), torch.full_like(lse[0], torch.nan)
