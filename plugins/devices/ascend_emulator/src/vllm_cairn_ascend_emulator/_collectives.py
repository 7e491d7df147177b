"""The backend "hccl", as gloo over the tensors' host memory."""

import warnings
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from vllm_cairn_ascend_emulator import _graphs
from vllm_cairn_ascend_emulator._dispatch import mapped
from vllm_cairn_ascend_emulator._memory import allocation_of, on_device, to_host

_COLLECTIVES = (
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_",
    "allreduce_",
    "alltoall_base_",
    "barrier",
    "broadcast_",
    "recv_",
    "reduce_",
    "send",
)

communicators: dict[str, Any] = {}
"""By the names that operators take."""


def _name_of(backend: Any, rank: int) -> str:
    communicators[name := f"communicator {id(backend)}"] = backend
    return name


def register(library: torch.library.Library) -> None:
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["cpu", "npu"])
    dist.ProcessGroupGloo.get_hccl_comm_name = _name_of  # type: ignore[attr-defined]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of replacing torch's kernels, which is the point.
        for name in _COLLECTIVES:
            run = partial(_on_host, getattr(torch.ops.c10d, name).default)
            library.impl(name, run, "PrivateUse1", allow_override=True)


def _on_host(operator: Any, *args: Any) -> Any:
    originals = {}

    def down(value: Any) -> Any:
        if not on_device(value):
            return value
        host = to_host(value)
        originals[id(host)] = value
        return host

    host_args = mapped(args, down)
    reads = [allocation_of(tensor) for tensor in originals.values()]

    def finish() -> None:
        result = operator(*host_args)
        (result[-1] if isinstance(result, tuple) else result).wait()

    if (tasks := _graphs.recording()) is None:
        _graphs.run(_graphs.Task(str(operator), lambda: None, reads))
    else:  # It runs now as well, on values that mean nothing: torch wants its handle.
        tasks.append(_graphs.Task(str(operator), finish, reads))
    return mapped(operator(*host_args), lambda value: originals.get(id(value), value))
