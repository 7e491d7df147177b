"""The lightning indexer and sparse attention, from Huawei's documentation: TND over pages."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_cairn_ascend_emulator._operators import HALVES, operator, require


def _tokens(
    count: int, key: Tensor, table: Tensor, ends: Tensor, lengths: Tensor, mode: int
) -> Iterator[tuple[int, Tensor]]:
    """Each query, and the slots of the keys that its mask leaves."""
    size = key.shape[1]
    require(key.dim() == 4 and key.shape[2] == 1, "the keys must be [blocks, block, 1, D]")
    require(size % 16 == 0 and size <= 1024, "a block must be a multiple of 16, up to 1024")
    require(mode in (0, 3), "sparse_mode must be 0 or 3")
    require(all(x.dtype is torch.int32 for x in (table, ends, lengths)), "indexes must be int32")
    require(table.dim() == 2 and len(table) == len(ends) == len(lengths), "B must agree")
    # CANN would copy the whole of a strided one, at every call.
    require(all(x.is_contiguous() for x in (table, ends, lengths)), "indexes must be contiguous")
    require(ends[-1] == count, "the query lengths must add up to T")
    if key.is_meta:
        return
    start = 0
    for blocks, stop, length in zip(table, ends.tolist(), lengths.tolist(), strict=True):
        require(stop >= start, "the query lengths must be running totals")
        require(0 <= length <= len(blocks) * size, "the block table is too narrow")
        used = blocks[: -(-length // size)].long()
        require(((used >= 0) & (used < len(key))).all(), "a block is out of range")
        slots = (used[:, None] * size + torch.arange(size)).flatten()[:length]
        for token in range(start, stop):
            seen = length - (stop - 1 - token if mode == 3 else 0)
            require(seen > 0, "a query without keys is not documented")
            yield token, slots[:seen]
        start = stop


def _require_halves(*tensors: Tensor) -> None:
    require(tensors[0].dtype in HALVES, "the inputs must be fp16 or bf16")
    require(all(x.dtype is tensors[0].dtype for x in tensors), "all must have one dtype")
    require(all(x.is_contiguous() for x in tensors), "all must be contiguous")


@operator(
    "npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *,"
    " Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None,"
    " Tensor? block_table=None, str layout_query='BSND', str layout_key='BSND',"
    " int sparse_count=2048, int sparse_mode=3) -> (Tensor, Tensor)"
)
def lightning_indexer(
    query: Tensor, key: Tensor, weights: Tensor, **given: Any
) -> tuple[Tensor, Tensor]:
    count, layouts = given.get("sparse_count", 2048), (given["layout_query"], given["layout_key"])
    require(layouts == ("TND", "PA_BSND"), "only TND with PA_BSND is emulated")
    _require_halves(query, key, weights)
    require(query.shape[1] <= 64, "N must be at most 64")
    require(query.shape[2] == key.shape[3] == 128, "D must be 128")
    require(weights.shape == query.shape[:2], "weights must be [T,N]")
    require(0 < count <= 2048 or count in range(3072, 8193, 1024), "sparse_count is not supported")
    lengths = given["actual_seq_lengths_query"], given["actual_seq_lengths_key"]
    chosen, mode = torch.full((len(query), 1, count), -1), given.get("sparse_mode", 3)
    for token, slots in _tokens(len(query), key, given["block_table"], *lengths, mode):
        products = key.flatten(0, 2)[slots].float() @ query[token].float().T
        best = (products.clamp(min=0) @ weights[token].float()).argsort(descending=True)[:count]
        chosen[token, 0, : len(best)] = best
    return chosen.int(), query.new_empty(0)


@operator(
    "npu_sparse_flash_attention(Tensor query, Tensor key, Tensor? value, Tensor sparse_indices,"
    " float scale_value, *, Tensor? block_table=None, Tensor? actual_seq_lengths_query=None,"
    " Tensor? actual_seq_lengths_kv=None, Tensor? query_rope=None, Tensor? key_rope=None,"
    " int sparse_block_size=1, str layout_query='BSND', str layout_kv='BSND', int sparse_mode=3,"
    " int attention_mode=0) -> (Tensor, Tensor, Tensor)"
)
def sparse_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, indices: Tensor, scale: float, **given: Any
) -> tuple[Tensor, ...]:
    query_rope, key_rope = given["query_rope"], given["key_rope"]
    form = given["layout_query"], given["layout_kv"], given.get("attention_mode")
    require(form == ("TND", "PA_BSND", 2), "only the absorbed form, TND with PA_BSND, is emulated")
    require(given.get("sparse_block_size", 1) == 1, "only single tokens are emulated")
    _require_halves(query, key, value, query_rope, key_rope)
    widths = [x.shape[-1] for x in (query, key, value, query_rope, key_rope)]
    require(widths == [512, 512, 512, 64, 64], "D must be 512, with ropes of 64")
    require(key.data_ptr() == value.data_ptr(), "the keys and the values must be one tensor")
    require(query.shape[1] in (1, 2, 4, 8, 16, 32, 64, 128), "N must be a power of two, up to 128")
    require(indices.dtype is torch.int32 and indices.is_contiguous(), "indices must be whole int32")
    require(indices.shape[:2] == (len(query), 1), "sparse_indices must be [T,1,K]")
    lengths = given["actual_seq_lengths_query"], given["actual_seq_lengths_kv"]
    out, mode = torch.empty_like(query), given.get("sparse_mode", 3)
    for token, slots in _tokens(len(query), key, given["block_table"], *lengths, mode):
        valid = indices[token, 0] >= 0
        require(valid[0] and (valid[1:] <= valid[:-1]).all(), "the valid indices must come first")
        numbers = indices[token, 0, valid].long()
        keys, values, ropes = (
            x.flatten(0, 2)[slots[numbers[numbers < len(slots)]]].float()
            for x in (key, value, key_rope)
        )
        scores = query[token].float() @ keys.T + query_rope[token].float() @ ropes.T
        out[token] = (scale * scores).softmax(-1) @ values
    return out, torch.empty(0), torch.empty(0)
