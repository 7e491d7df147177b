"""The lightning indexer and sparse attention, from Huawei's documentation: TND over pages.

Attention sums in fp64. In fp32 the host's order of sums, and so a last bit, would vary with the
number of heads, and a later layer's close selection would tip.
"""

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
            x.flatten(0, 2)[slots[numbers[numbers < len(slots)]]].double()
            for x in (key, value, key_rope)
        )
        scores = query[token].double() @ keys.T + query_rope[token].double() @ ropes.T
        out[token] = (scale * scores).softmax(-1) @ values
    return out, torch.empty(0), torch.empty(0)


@operator(
    "npu_quant_lightning_indexer(Tensor query, Tensor key, Tensor weights,"
    " Tensor query_dequant_scale, Tensor key_dequant_scale, int query_quant_mode,"
    " int key_quant_mode, *, Tensor? actual_seq_lengths_query=None,"
    " Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, str layout_query='BSND',"
    " str layout_key='BSND', int sparse_count=2048, int sparse_mode=3) -> Tensor"
)
def quant_lightning_indexer(query: Tensor, key: Tensor, *others: Any, **given: Any) -> Tensor:
    """From op-plugin's page of this name. Only A3 is said to take keys with gaps."""
    weights, query_scale, key_scale, *modes = others
    count, layouts = given.get("sparse_count", 2048), (given["layout_query"], given["layout_key"])
    require(layouts == ("TND", "PA_BSND"), "only TND with PA_BSND is emulated")
    require(modes == [0, 0], "both modes must be 0, by token and head")
    require(query.dtype is key.dtype is torch.int8, "the query and the keys must be int8")
    require(weights.dtype is torch.float16, "the weights and the scales must be fp16")
    _require_halves(weights, query_scale, key_scale)
    require(query.is_contiguous() and key.is_contiguous(), "all must be contiguous")
    require(query.shape[1] <= 64, "N must be at most 64")
    require(query.shape[2] == key.shape[3] == 128, "D must be 128")
    require(weights.shape == query_scale.shape == query.shape[:2], "these must be [T,N]")
    require(key_scale.shape == key.shape[:3], "key_dequant_scale must be [blocks, block, 1]")
    require(0 < count <= 2048, "sparse_count must be 1 to 2048")
    lengths = given["actual_seq_lengths_query"], given["actual_seq_lengths_key"]
    chosen, mode = torch.full((len(query), 1, count), -1), given.get("sparse_mode", 3)
    for token, slots in _tokens(len(query), key, given["block_table"], *lengths, mode):
        factors = weights[token] * query_scale[token]
        require(not factors.isinf().any(), "weights times the query's scales must fit fp16")
        sums = key.flatten(0, 2)[slots].double() @ query[token].double().T
        scores = (sums * key_scale.flatten()[slots, None]).clamp(min=0) @ factors.double()
        best = scores.argsort(descending=True)[:count]
        chosen[token, 0, : len(best)] = best
    return chosen.int()


@operator(
    "npu_kv_quant_sparse_flash_attention(Tensor query, Tensor key, Tensor value,"
    " Tensor sparse_indices, float scale_value, int key_quant_mode, int value_quant_mode, *,"
    " Tensor? block_table=None, Tensor? actual_seq_lengths_query=None,"
    " Tensor? actual_seq_lengths_kv=None, int sparse_block_size=1, str layout_query='BSND',"
    " str layout_kv='BSND', int sparse_mode=3, int attention_mode=0) -> Tensor"
)
def kv_quant_sparse_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, indices: Tensor, *others: Any, **given: Any
) -> Tensor:
    """From op-plugin's page of this name. Its source leaves the rope out of the result's shape."""
    (scale, *modes), run = others, given.get("sparse_block_size", 1)
    form = given["layout_query"], given["layout_kv"], given.get("attention_mode")
    require(form == ("TND", "PA_BSND", 2), "only the absorbed form, TND with PA_BSND, is emulated")
    require(modes == [2, 2], "both modes must be 2, by tile")
    _require_halves(query)
    require(query.dim() == 3 and query.shape[2] == 576, "the query must be [T,N,512+64]")
    require(query.shape[1] in (1, 2, 4, 8, 16, 32, 64, 128), "N must be a power of two, up to 128")
    require(key.dtype is value.dtype is torch.int8, "the keys and the values must be int8")
    require(key.shape[-1] == 656, "an entry must have 512 codes, a rope of 64, and 4 fp32 scales")
    require(key.is_contiguous(), "A2 and A3 take only contiguous keys")
    require(key.data_ptr() == value.data_ptr(), "the keys and the values must be one tensor")
    require(run in (1, 2, 4, 8, 16), "sparse_block_size must be a power of two, up to 16")
    require(indices.dtype is torch.int32 and indices.is_contiguous(), "indices must be whole int32")
    require(indices.shape[:2] == (len(query), 1), "sparse_indices must be [T,1,K]")
    lengths = given["actual_seq_lengths_query"], given["actual_seq_lengths_kv"]
    out, mode = query.new_empty(*query.shape[:2], 512), given.get("sparse_mode", 3)
    for token, slots in _tokens(len(query), key, given["block_table"], *lengths, mode):
        valid = indices[token, 0] >= 0
        require(valid[0] and (valid[1:] <= valid[:-1]).all(), "the valid indices must come first")
        numbers = (indices[token, 0, valid, None].long() * run + torch.arange(run)).flatten()
        entries = key.flatten(0, 2)[slots[numbers[numbers < len(slots)]]]
        codes, rope, scales = (x.contiguous() for x in entries.split([512, 128, 16], dim=1))
        latents = codes.double() * scales.view(torch.float32).repeat_interleave(128, dim=1)
        keys = torch.cat([latents, rope.view(query.dtype).double()], dim=1)
        out[token] = (scale * query[token].double() @ keys.T).softmax(-1) @ latents
    return out
