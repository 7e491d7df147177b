"""The backend "hccl", as gloo over the tensors' host memory."""

import os
import warnings
from functools import partial
from typing import Any

import attrs
import torch
import torch.distributed as dist

from vllm_cairn_ascend_emulator import _graphs
from vllm_cairn_ascend_emulator._memory import allocation_of, on_device, to_host, usage
from vllm_cairn_ascend_emulator._nested import mapped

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

MIB = 1 << 20


def buffer_variable() -> int:
    """HCCL_BUFFSIZE, in bytes."""
    return int(os.environ.get("HCCL_BUFFSIZE") or 200) * MIB


@attrs.define
class Communicator:
    """HCCL makes it at a group's first exchange, with the options that the group has then."""

    backend: Any
    buffer: int
    users: set[str] = attrs.Factory(set)

    def used_by(self, user: str) -> Any:
        self.users.add(user)
        if "MC2" in self.users and len(self.users) > 1:
            raise RuntimeError("MC2's communicator may serve no other operator.")
        return self.backend


communicators: dict[str, Communicator] = {}
"""By the names that operators take."""

_configs: dict[Any, dict[str, Any]] = {}


def name_of(backend: Any, rank: int | None = None) -> str:
    if (name := f"communicator {id(backend)}") not in communicators:
        own = backend.options.hccl_config.get("hccl_buffer_size")
        communicators[name] = Communicator(backend, own * MIB if own else buffer_variable())
        usage.add(communicators[name].buffer)
    return name


def use(backend: Any) -> None:
    if backend.size() > 1:
        communicators[name_of(backend)].used_by("a collective")


def register(library: torch.library.Library) -> None:
    gloo: Any = dist.ProcessGroupGloo
    dist.Backend.register_backend("hccl", gloo, devices=["cpu", "npu"])
    gloo.get_hccl_comm_name = name_of
    gloo._Options.hccl_config = property(
        lambda options: dict(_configs.get(options, {})),
        lambda options, config: _configs.update({options: config}),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of replacing torch's kernels, which is the point.
        for name in _COLLECTIVES:
            run = partial(_on_host, getattr(torch.ops.c10d, name).default)
            library.impl(name, run, "PrivateUse1", allow_override=True)


def _on_host(operator: Any, *args: Any) -> Any:
    originals = {}
    boxed = next(each for each in args if isinstance(each, torch.ScriptObject))
    backend = dist.ProcessGroup.unbox(boxed)._get_backend(torch.device("npu"))
    use(backend)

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
