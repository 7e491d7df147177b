"""Device tensors: ordinary tensors of the device "npu", whose storage points at host memory."""

import os
import weakref
from typing import Any

import attrs
import torch

ND, NZ = 2, 29

_CPU = torch._C.DispatchKey.CPU


@attrs.define(eq=False)
class Allocation:
    host: torch.UntypedStorage
    format: int = ND
    writer: tuple[Any, int] | None = None
    """The stream that wrote to it last, and that stream's clock then."""


@attrs.define
class Usage:
    total: int
    now: int = 0
    peak: int = 0

    def add(self, size: int) -> None:
        if size > 0 and self.now + size > self.total:
            raise torch.OutOfMemoryError(
                f"The emulated card is out of memory: {size} bytes more do not fit into "
                f"{self.total}. CAIRN_EMULATOR_GIB sets its size."
            )
        self.now += size
        self.peak = max(self.peak, self.now)


usage = Usage(int(float(os.environ.get("CAIRN_EMULATOR_GIB", "4")) * 2**30))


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
    """A device tensor that takes over the memory of `host`."""
    if host.dtype in (torch.float64, torch.complex128):
        raise TypeError(f"Ascend has no {host.dtype}.")
    return point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def point_at(tensor: torch.Tensor, host: torch.Tensor) -> torch.Tensor:
    memory = host.untyped_storage()
    storage: Any = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device("npu", 0), memory.nbytes()
    )
    usage.add(memory.nbytes())
    storage._allocation = Allocation(memory)
    weakref.finalize(storage._allocation, usage.add, -memory.nbytes()).atexit = False
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    set_storage._op_dk(_CPU, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


def poison(host: torch.Tensor) -> torch.Tensor:
    """Fill memory that holds no value yet with one that shows when it is used."""
    if host.is_floating_point():
        return host.fill_(torch.nan)
    return host.fill_(True if host.dtype is torch.bool else torch.iinfo(host.dtype).max)
