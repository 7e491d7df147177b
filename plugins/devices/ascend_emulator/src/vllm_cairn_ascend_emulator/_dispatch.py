"""Running an operator for device tensors: on their host memory, now or in a graph's replay."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from vllm_cairn_ascend_emulator import _costs, _graphs, _recording, _streams
from vllm_cairn_ascend_emulator._memory import (
    NZ,
    allocation_of,
    on_device,
    point_at,
    poison,
    to_device,
    to_host,
    usage,
)
from vllm_cairn_ascend_emulator._nested import mapped, tensors_in

_PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"}
# The positions of the arguments that an operator takes in no other format.
_NEEDS_NZ = {"npu::npu_mla_prolog_v3": (1, 2, 4)}
_READS_NZ = {
    *_PRODUCTS,
    *_NEEDS_NZ,
    *("npu::npu_format_cast", "npu::npu_grouped_matmul", "npu::npu_prefetch"),
    "npu::npu_quant_matmul",
}
_INDEXING = {"aten::index", "aten::_index_put_impl_"}
ALLOCATING = {"aten::empty", "aten::empty_strided"}


def execute(
    operator: Any, compute: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Run `operator` by calling `compute` with host aliases of the device tensors."""
    name = operator._schema.name
    inputs = list(tensors_in([args, list(kwargs.values())]))
    cost, written = checked_cost(operator, args, kwargs), _written(operator, args, kwargs)
    originals: dict[int, torch.Tensor] = {}

    def down(value: Any) -> Any:
        if on_device(value):
            host = to_host(value)
            originals[id(host)] = value
            return host
        if isinstance(value, torch.Tensor) and not value.dim():
            return value.clone()  # A host scalar is passed by value.
        return torch.device("cpu") if isinstance(value, torch.device) else value

    host_args, host_kwargs = mapped(args, down), {k: mapped(v, down) for k, v in kwargs.items()}
    aliases = list(tensors_in([host_args, list(host_kwargs.values())]))
    targets = [x for x in aliases if any(originals.get(id(x)) is t for t in written)]
    tasks = _graphs.recording()
    reads = [allocation_of(tensor) for tensor in inputs if on_device(tensor)]
    writes = [allocation_of(tensor) for tensor in written]
    results: list[Any] = []

    def launch() -> None:
        results[:] = [compute(*host_args, **host_kwargs)]

    def rehearse() -> None:
        """During a capture, an index that a callback is yet to fill counts as zeros."""
        read = (x for x in aliases if not any(x is target for target in targets))
        unset = [alias.zero_() for alias in list(filter(_is_unset_index, read))]
        launch()
        for alias in unset:
            poison(alias)

    if name in ALLOCATING:
        launch()
        return to_device(poison(results[0]))
    if tasks is None:
        _graphs.run(_graphs.Task(name, launch, reads, writes))
        cost.count()
    elif written and all(tensor.numel() for tensor in written) and _returns_no_new(operator):
        # Its outputs exist already, so it need not run to show their shapes.
        count = len(operator._schema.returns)
        results.append(tuple(targets[:count]) if count > 1 else targets[0] if count else None)
        if any(map(_is_new_index, written)) and all(map(_is_new, written)):
            rehearse()  # An operator that runs to show its shapes may index by these.
            for tensor in filter(torch.is_floating_point, written):
                poison(to_host(tensor))
    else:
        # It runs only to show its shapes, so what it writes in place is undone.
        saved = [(alias, alias.clone()) for alias in map(to_host, written) if alias.numel()]
        rehearse()
        for alias, values in saved:
            alias.copy_(values)

    for alias in aliases:
        original = originals.get(id(alias))
        if original is not None and alias.shape != original.shape:  # An `out` that was resized.
            writes.append(allocation_of(point_at(original, alias)))
    host_result = results.pop()
    fresh = [tensor for tensor in tensors_in(host_result) if id(tensor) not in originals]

    def up(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in originals:
            return originals[id(value)]
        tensor = to_device(value)
        writes.append(allocation_of(tensor))
        return tensor

    result = mapped(host_result, up)
    now = _streams.tick()
    if tasks is None:
        for allocation in writes:
            allocation.writer = now
        return result

    known = set(originals)

    def replay() -> None:
        again = (t for t in tensors_in(compute(*host_args, **host_kwargs)) if id(t) not in known)
        for target, value in zip(fresh, again, strict=True):
            target.copy_(value)
        cost.count()

    tasks.append(_graphs.Task(name, replay, reads, writes))
    for tensor in fresh:
        if tensor.is_floating_point():
            poison(tensor)
    return result


executor: Callable[..., Any] = execute
"""A dry run has its own."""


def checked_cost(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _costs.Cost:
    """Hold a call to the rules that all operators share."""
    _check(operator, args, list(tensors_in([args, list(kwargs.values())])))
    if operator.namespace == "aten":
        _recording.record_aten(operator, args, kwargs)
    return _costs.cost_of(operator, args, kwargs, _written(operator, args, kwargs))


def _written(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    schema = operator._schema
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False))
    given.update(kwargs)
    # torch_npu's schemas do not mark `out` as written.
    names = [a.name for a in schema.arguments if a.is_write or a.name == "out"]
    return list(tensors_in([given.get(name) for name in names]))


def _is_new(tensor: torch.Tensor) -> bool:
    return allocation_of(tensor).writer is None


def _is_new_index(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() and _is_new(tensor)


def _is_unset_index(host: torch.Tensor) -> bool:
    is_index = host.dtype in (torch.int32, torch.int64) and host.dim() and host.numel()
    return bool(is_index and (host == torch.iinfo(host.dtype).max).all())


def _returns_no_new(operator: Any) -> bool:
    schema = operator._schema
    return schema.overload_name == "out" or all(each.alias_info for each in schema.returns)


def _check(operator: Any, args: Sequence[Any], inputs: Sequence[torch.Tensor]) -> None:
    name = operator._schema.name
    if any(allocation_of(args[position]).format != NZ for position in _NEEDS_NZ.get(name, ())):
        raise RuntimeError(f"{name} takes its large matrices in the NZ format only.")
    if name == "aten::copy_" and _are_alike_in_nz(inputs):
        return
    for position, tensor in enumerate(inputs):
        if on_device(tensor):
            if allocation_of(tensor).format == NZ and name not in _READS_NZ:
                raise RuntimeError(f"{name} would convert a tensor out of the NZ format.")
        elif name in _INDEXING and position > 0:
            _streams.wait_on_host("indexing with a host tensor")
        elif tensor.dim():
            raise RuntimeError(f"{name} got tensors of both the host and the device.")
    if name in _INDEXING:
        # To read with a mask, torch has called nonzero, which was counted.
        if name != "aten::index" and any(i.dtype is torch.bool for i in tensors_in(args[1])):
            _streams.wait_on_host("indexing with a mask")
    elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
        _streams.wait_on_host(name)


def _are_alike_in_nz(tensors: Sequence[torch.Tensor]) -> bool:
    """Then a copy moves the bytes as they lie (`can_use_memcpy` in torch_npu's CopyKernel.cpp)."""
    whole = (allocation_of(x).format == NZ and allocation_of(x).size == x.nbytes for x in tensors)
    return all(whole) and len({(x.shape, x.stride(), x.dtype) for x in tensors}) == 1


def fallback(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Any of torch's own operators."""
    if not torch._C._should_allow_numbers_as_tensors(operator.overloadpacket.__name__):
        # A number that stood for a tensor reaches Python as a number again.
        args = tuple(
            torch.tensor(value, device="cpu")
            if isinstance(value, int | float) and isinstance(declared.type, torch.TensorType)
            else value
            for value, declared in zip(args, operator._schema.arguments, strict=False)
        )
    if operator._schema.name not in _PRODUCTS:
        return executor(operator, operator, args, kwargs)
    if len({tensor.dtype for tensor in tensors_in(args)}) > 1:
        raise RuntimeError(f"{operator._schema.name} got matrices of different dtypes.")

    def in_fp32(*matrices: torch.Tensor, out: torch.Tensor | None = None, **factors: Any) -> Any:
        """As the card's cube unit sums, and far faster than torch's 16-bit products on a CPU."""
        product = operator.overloadpacket(*(matrix.float() for matrix in matrices), **factors)
        return product.to(matrices[0].dtype) if out is None else out.copy_(product)

    return executor(operator, in_fp32, args, kwargs)


def copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if on_device(source) and on_device(target):
        executor(torch.ops.aten.copy_.default, torch.Tensor.copy_, (target, source), {})
        return target
    if _graphs.recording() is not None:
        raise RuntimeError("A copy between the host and the device cannot be captured.")
    host = target if on_device(source) else source
    plain = source.dtype is target.dtype and source.is_contiguous() and target.is_contiguous()
    queued = non_blocking and plain and is_pinned(host)
    if on_device(target):
        write = _graphs.Task(
            "a copy", lambda: to_host(target).copy_(source), (), [allocation_of(target)]
        )
        _graphs.run(write)
    else:
        _graphs.run(_graphs.Task("a copy to the host", lambda: None, [allocation_of(source)]))
        values = to_host(source).clone()
        poison(target)
        # The stream's result may be awaited outside the inference mode that made the target.
        _streams.deliver_when_awaited(torch.inference_mode()(lambda: target.copy_(values)))
    if not queued:
        _streams.wait_on_host(f"a blocking copy to the {'device' if host is source else 'host'}")
    return target


def pin_memory(tensor: torch.Tensor) -> torch.Tensor:
    pinned = tensor.clone()
    pinned.untyped_storage()._pinned = True  # type: ignore[attr-defined]
    return pinned


def is_pinned(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "_pinned")


def resize(tensor: torch.Tensor, size: Sequence[int], memory_format: object = None) -> torch.Tensor:
    if tuple(size) == tensor.shape:
        return tensor
    where = "meta" if usage.is_dry else "cpu"
    return point_at(tensor, poison(torch.empty(size, dtype=tensor.dtype, device=where)))
