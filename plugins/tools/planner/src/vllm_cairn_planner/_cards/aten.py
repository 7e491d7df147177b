"""The work of torch's own operators, on any card."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from vllm_cairn_planner._meter import Work

# The position of the left matrix.
_PRODUCTS = {"mm": 0, "bmm": 0, "linear": 0, "matmul": 0, "addmm": 1, "baddbmm": 1}
# These reach only a part of their first argument.
_READING = {"embedding", "gather", "index", "index_select"}
_WRITING = {"_index_put_impl", "index_add", "index_copy", "index_fill", "index_put", "scatter"}


def work_of(name: str, args: Sequence[Any], result: Any) -> Work:
    name = name.removeprefix("aten::").removesuffix("_")
    if name in _READING:
        return Work(2 * bytes_in(result))
    if name in _WRITING:
        return Work(2 * bytes_in(args[1:]))
    sums = 2 * result.numel() * args[_PRODUCTS[name]].shape[-1] if name in _PRODUCTS else 0
    return Work(bytes_in(args, result), sums)


def bytes_in(*values: Any) -> int:
    """Of the tensors among them, each once. A broadcast one counts at its size in memory."""
    tensors = {id(each): each for each in tree_leaves(values) if isinstance(each, Tensor)}
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors.values())


def attended(ends: Iterable[int], lengths: Iterable[int], most: float) -> tuple[float, float]:
    """The keys that causal attention reads, and its pairs of a query and a key.

    Rows end at `ends` among the queries, and have `lengths` keys, of which a query sees `most`.
    """
    keys = pairs = start = 0.0
    for end, length in zip(ends, lengths, strict=False):
        count, start = end - start, end
        if length and count > 0:
            keys += min(length, most + count)
            pairs += count * min(length - (count - 1) / 2, most)
    return keys, pairs
