"""Finding the tensors among an operation's arguments, and spoiling them."""

import copy

import attrs
import torch

from vllm_cairn.indexes import RowIndex


def _parts(value):
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    if isinstance(value, RowIndex):
        return {name: part for name, part in vars(value).items() if not name.startswith("_")}
    return {}


def tensors_in(value, path=()):
    """By their paths of positions and attribute names."""
    if isinstance(value, torch.Tensor):
        return {path: value}
    found = (tensors_in(part, (*path, name)) for name, part in _parts(value).items())
    return {at: tensor for each in found for at, tensor in each.items()}


def replaced(value, path, tensor):
    if not path:
        return tensor
    part = replaced(_parts(value)[path[0]], path[1:], tensor)
    if isinstance(value, list | tuple):
        return [part if at == path[0] else each for at, each in enumerate(value)]
    value = copy.copy(value)
    object.__setattr__(value, path[0], part)
    return value


def misfits(x):
    """Fresh tensors that each differ from `x` in one way. A smaller one takes less memory."""

    def like(other):
        """In the order of `x`, so that only the size is wrong."""
        order = sorted(range(x.dim()), key=x.stride, reverse=True)
        return torch.empty_permuted(other.shape, order, dtype=other.dtype).copy_(other)

    for dim, size in enumerate(x.shape):
        if size:
            yield f"shorter in {dim}", like(x.narrow(dim, 0, size - 1))
            yield f"one in {dim}", like(x.narrow(dim, 0, 1))
            yield f"empty in {dim}", like(x.narrow(dim, 0, 0))
            yield f"longer in {dim}", like(torch.cat([x, x.narrow(dim, 0, 1)], dim))
            yield f"broadcast in {dim}", like(x.narrow(dim, 0, 1)).expand(x.shape)
    yield "with gaps", torch.stack([x, x], -1)[..., 1]
    yield "transposed", x.transpose(0, -1).contiguous().transpose(0, -1)
    yield "with another dimension", x[None].clone()
    yield "flat", x.flatten().clone()
    yield "a scalar", x.new_zeros(())
    yield "on another device", x.to("meta")
    for dtype in torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.int16:
        if dtype is not x.dtype:
            yield f"as {dtype}", x.to(dtype)
