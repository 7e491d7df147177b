"""Triton-Ascend kernels, beside those of the Ascend device."""

from __future__ import annotations

import logging
from importlib import metadata
from typing import TYPE_CHECKING

from vllm_cairn import Finding, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.device import Device
    from vllm_cairn.kernels import Kernel
    from vllm_cairn.services import Service, Worker

_log = logging.getLogger("vllm.cairn.ascend")

_REMEDY = "Uninstall triton and triton-ascend, and then install vllm-cairn-ascend-triton[npu]."


@hookimpl
def cairn_kernels(device: Device) -> list[Kernel]:
    if device.torch_type != "npu":
        return []
    if obstacle := _obstacle():
        _log.warning(
            "The Triton kernels are not used, so some operations may run as slower portable "
            "PyTorch: %s. %s",
            obstacle,
            _REMEDY,
        )
        return []
    from vllm_cairn_ascend_triton._kernels import kernels_of

    return kernels_of(device)


@hookimpl
def cairn_services(worker: Worker) -> list[Service]:
    if worker.device.torch_type != "npu":  # Even without Triton: all ranks rehearse together.
        return []
    from vllm_cairn_ascend_triton._warm_up import Compiling

    return [Compiling(worker)]


@hookimpl
def cairn_findings() -> list[Finding]:
    own, stock = ([*metadata.distributions(name=name)] for name in ("triton-ascend", "triton"))
    if own and stock:
        return [Finding("triton-ascend", "shares its folder with triton", _REMEDY)]
    return [Finding("triton-ascend", own[0].version if own else "not installed")]


def _obstacle() -> str | None:
    try:
        import triton

        backend = triton.runtime.driver.active.get_current_target().backend
    except Exception as error:  # Its driver runs a compiler, and builds an extension.
        return f"Triton-Ascend does not start ({' '.join(str(error).split())})"
    return None if backend == "npu" else f"this Triton compiles for {backend}"
