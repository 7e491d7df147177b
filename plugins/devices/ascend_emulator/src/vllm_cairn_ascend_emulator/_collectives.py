"""The backend "hccl", as gloo over the tensors' host memory."""

import warnings
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from vllm_cairn_ascend_emulator import _graphs
from vllm_cairn_ascend_emulator._dispatch import mapped
from vllm_cairn_ascend_emulator._memory import on_device, to_host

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


def register(library: torch.library.Library) -> None:
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["cpu", "npu"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of replacing torch's kernels, which is the point.
        for name in _COLLECTIVES:
            run = partial(_on_host, getattr(torch.ops.c10d, name).default)
            library.impl(name, run, "PrivateUse1", allow_override=True)


def _on_host(operator: Any, *args: Any) -> Any:
    if _graphs.recording() is not None:
        raise RuntimeError("Collectives in a capture are not emulated.")
    originals = {}

    def down(value: Any) -> Any:
        if not on_device(value):
            return value
        host = to_host(value)
        originals[id(host)] = value
        return host

    host_args = mapped(args, down)
    return mapped(operator(*host_args), lambda value: originals.get(id(value), value))
