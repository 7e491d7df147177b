"""Putting the emulator in torch_npu's place."""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from vllm_cairn import StartupError
from vllm_cairn_ascend_emulator import (  # noqa: F401  (Some only add operators to the table.)
    _attention,
    _card,
    _collectives,
    _delta_rule,
    _dispatch,
    _exchanges,
    _experts,
    _graphs,
    _mooncake,
    _projections,
    _quantized,
    _recording,
    _runtime,
    _sparse,
    _streams,
    triton_ascend,
)
from vllm_cairn_ascend_emulator._clock import emulated
from vllm_cairn_ascend_emulator._generator import Generator
from vllm_cairn_ascend_emulator._memory import NZ, allocation_of, weak_alias
from vllm_cairn_ascend_emulator._operators import OPERATORS

_NPU_NAMES = {
    _card: "get_device_name",
    _streams: "Event Stream current_stream stream synchronize",
    _graphs: "ExternalEvent NPUGraph graph_pool_handle graph_task_group_begin graph_task_group_end"
    " graph_task_update_begin graph_task_update_end",
    _runtime: "_is_in_bad_fork config current_device device_count empty_cache"
    " get_amp_supported_dtype is_available is_initialized manual_seed_all max_memory_reserved"
    " mem_get_info memory_reserved reset_peak_memory_stats set_device",
}
# These only make another view of a storage, and the CPU's kernels do that for any device.
_VIEWS = (
    "_reshape_alias as_strided set_.source_Storage_storage_offset set_.source_Tensor unfold view"
    " view_as_real"
)
# torch would compose these of copies into views, but torch_npu has kernels of its own for them.
_WHOLE = "constant_pad_nd convolution repeat"

_libraries: list[torch.library.Library] = []  # Registrations last only as long as these do.


@functools.cache
def install_once() -> None:
    if sys.modules.get("torch_npu"):
        raise StartupError(
            "The emulator cannot share a process with the real torch_npu, which is loaded.",
            "Set TORCH_DEVICE_BACKEND_AUTOLOAD=0.",
        )
    names = {n: getattr(home, n) for home, listed in _NPU_NAMES.items() for n in listed.split()}
    npu = _module("torch_npu.npu", **names)
    _setup_privateuseone_for_python_backend("npu", npu)
    _register_torchs_operators()
    _collectives.register(_library("c10d", "IMPL"))
    _mooncake.install()
    if find_spec("triton"):
        triton_ascend.install()

    module = _module(
        "torch_npu",
        __version__="emulated",
        npu=npu,
        get_npu_format=lambda tensor, /: allocation_of(tensor).format,
        npu_fusion_attention=_not_emulated,  # transformers imports it wherever it finds a card.
        _C=SimpleNamespace(_weak_ref_tensor=weak_alias),
        profiler=SimpleNamespace(
            ProfilerActivity=SimpleNamespace(CPU="CPU", NPU="NPU"),
            profile=_runtime.profile,
            tensorboard_trace_handler=_runtime.tensorboard_trace_handler,
        ),
        **_register_npu_operators(),
    )
    _recording.record_names(module)

    # torch has no pinned memory, and no accelerator calls, for a device written in Python.
    tensor: Any = torch.Tensor
    tensor.pin_memory, tensor.is_pinned = _dispatch.pin_memory, _dispatch.is_pinned
    vars(torch)["Generator"] = Generator
    torch.accelerator.synchronize = _streams.synchronize
    torch.accelerator.get_memory_info = _runtime.mem_get_info
    torch.accelerator.empty_cache = _runtime.empty_cache
    torch.accelerator.empty_host_cache = _runtime.empty_cache  # Its own would crash at exit.


def _not_emulated() -> None:
    raise NotImplementedError("The emulator does not have this operator.")


def _module(name: str, **members: Any) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None))
    return module


def _library(namespace: str, kind: str) -> torch.library.Library:
    _libraries.append(torch.library.Library(namespace, kind))
    return _libraries[-1]


def _find(namespace: Any, name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(namespace, packet), overload or "default")


def _register_torchs_operators() -> None:
    _library("_", "IMPL").fallback(emulated(_dispatch.fallback), "PrivateUse1")
    aten = _library("aten", "IMPL")
    aten.impl("_copy_from", emulated(_dispatch.copy), "PrivateUse1")
    aten.impl("resize_", emulated(_dispatch.resize), "PrivateUse1")
    for name in _VIEWS.split():
        view = functools.partial(_find(torch.ops.aten, name)._op_dk, torch._C.DispatchKey.CPU)
        aten.impl(name, view, "PrivateUse1")
    for name in _WHOLE.split():
        whole = functools.partial(_dispatch.fallback, _find(torch.ops.aten, name))
        aten.impl(name, emulated(whole), "PrivateUse1")


def _register_npu_operators() -> dict[str, Any]:
    library = _library("npu", "DEF")
    for name, (schema, function) in OPERATORS.items():
        library.define(schema)
        library.impl(name, functools.partial(_call, name, function), "PrivateUse1")
    return {name: getattr(torch.ops.npu, name) for name in OPERATORS if "." not in name}


@emulated
def _call(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def counted(*host_args: Any, **host_kwargs: Any) -> Any:
        _streams.calls[name] += 1
        try:
            return function(*host_args, **host_kwargs)
        except ValueError as broken:
            raise RuntimeError(f"{name}: {broken}") from None

    result = _dispatch.executor(_find(torch.ops.npu, name), counted, args, kwargs)
    if name == "npu_format_cast":
        if args[1] == NZ and not _runtime.config.allow_internal_format:
            raise RuntimeError("NZ needs torch_npu.npu.config.allow_internal_format = True.")
        allocation_of(result).format = args[1]
    _recording.record_call(name, args, kwargs, result)
    return result
