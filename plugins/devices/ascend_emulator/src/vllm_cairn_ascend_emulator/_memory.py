"""Device tensors: ordinary tensors of the device "npu", whose storage points at host memory."""

import functools
import mmap
import os
import weakref
from typing import Any

import attrs
import torch

ND, NZ = 2, 29

_CPU = torch._C.DispatchKey.CPU
_MAP_NORESERVE = 0x4000


@attrs.define(eq=False)
class Allocation:
    size: int
    _host: torch.UntypedStorage | None = None
    format: int = ND
    writer: tuple[Any, int] | None = None
    """The stream that wrote to it last, and that stream's clock then."""

    @property
    def host(self) -> torch.UntypedStorage:
        """In a dry run it is made on demand, of zeros that take no memory until written."""
        if self._host is None and self.size < mmap.PAGESIZE:
            self._host = torch.zeros(self.size, dtype=torch.uint8, device="cpu").untyped_storage()
        elif self._host is None:
            pages = mmap.mmap(-1, self.size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
            self._host = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        return self._host


@attrs.define
class Usage:
    total: int
    now: int = 0
    peak: int = 0
    graphs: int = 0
    """The part of `now` that the pools of graphs hold."""
    pool: "Pool | None" = None
    """What new tensors come from, during a capture."""
    is_dry: bool = False
    """Whether tensors lack data. They may then exceed the card, so that the excess is known."""

    def add(self, size: int) -> None:
        if size > 0 and self.now + size > self.total and not self.is_dry:
            raise torch.OutOfMemoryError(
                f"The emulated card is out of memory: {size} bytes more do not fit into "
                f"{self.total}. CAIRN_EMULATOR_GIB sets its size."
            )
        self.now += size
        self.peak = max(self.peak, self.now)


usage = Usage(int(float(os.environ.get("CAIRN_EMULATOR_GIB", "4")) * 2**30))


class Pool:
    """The memory of graphs. A capture reuses what it has freed, and the pool keeps its peak."""

    def __init__(self) -> None:
        self._live = self._held = 0

    def add(self, size: int) -> None:
        if (growth := self._live + size - self._held) > 0:
            usage.add(growth)
            usage.graphs += growth
            self._held += growth
            weakref.finalize(self, _shrink_pools, growth).atexit = False
        self._live += size


def _shrink_pools(size: int) -> None:
    usage.add(-size)
    usage.graphs -= size


class _Lease:
    """Charges for a storage while a tensor has it. A graph keeps only the `Allocation`."""

    __slots__ = "_account", "_size"

    def __init__(self, size: int) -> None:
        self._account, self._size = usage.pool or usage, 0
        self._account.add(size)
        self._size = size

    def __del__(self) -> None:
        self._account.add(-self._size)


def on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def allocation_of(tensor: torch.Tensor) -> Allocation:
    allocation: Allocation = tensor.untyped_storage()._allocation  # type: ignore[attr-defined]
    return allocation


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes as a CPU tensor."""
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
        allocation_of(tensor).host, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def to_device(host: torch.Tensor) -> torch.Tensor:
    """A device tensor that takes over the memory of `host`, or has the form of a meta tensor."""
    if host.dtype in (torch.float64, torch.complex128):
        raise TypeError(f"Ascend has no {host.dtype}.")
    return point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


_next_address = 1 << 48  # For storages without data. Nothing reads there, but they must differ.


def point_at(tensor: torch.Tensor, host: torch.Tensor) -> torch.Tensor:
    global _next_address
    memory = host.untyped_storage()
    size = memory.nbytes()
    if host.is_meta:
        address, allocation = _next_address, Allocation(size)
        _next_address += size + 512 - size % 512
    else:
        address, allocation = memory.data_ptr(), Allocation(size, memory)
    return _view(tensor, host, address, allocation, _Lease(size))


def weak_alias(tensor: torch.Tensor, /) -> torch.Tensor:
    """The same elements, without holding on to the card's memory."""
    alias = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _view(alias, tensor, tensor.untyped_storage().data_ptr(), allocation_of(tensor), None)


_NPU = functools.cache(lambda: torch.device("npu", 0))
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset._op_dk


def _view(
    tensor: torch.Tensor, form: torch.Tensor, address: int, allocation: Allocation, lease: object
) -> torch.Tensor:
    storage: Any = torch._C._construct_storage_from_data_pointer(address, _NPU(), allocation.size)
    storage._allocation, storage._lease = allocation, lease
    _set_storage(_CPU, tensor, storage, form.storage_offset(), form.shape, form.stride())
    return tensor


def poison(host: torch.Tensor) -> torch.Tensor:
    """Fill memory that holds no value yet with one that shows when it is used."""
    if usage.is_dry:
        return host
    if host.is_floating_point() or host.is_complex():
        return host.fill_(torch.nan)
    return host.fill_(True if host.dtype is torch.bool else torch.iinfo(host.dtype).max)
