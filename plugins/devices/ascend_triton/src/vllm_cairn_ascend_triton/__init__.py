"""Triton-Ascend kernels, beside those of the Ascend device."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from vllm_cairn import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.device import Device
    from vllm_cairn.kernels import Kernel

_log = logging.getLogger("vllm.cairn.ascend")


@hookimpl
def cairn_kernels(device: Device) -> list[Kernel]:
    if device.torch_type != "npu":
        return []
    if obstacle := _obstacle():
        _log.warning(
            "The Triton kernels are not used, so some operations may run as slower portable "
            "PyTorch: %s. Uninstall triton, install vllm-cairn-ascend-triton[npu], and source "
            "CANN's set_env.sh.",
            obstacle,
        )
        return []
    from vllm_cairn_ascend_triton._kernels import kernels_of

    return kernels_of(device)


def _obstacle() -> str | None:
    try:
        import triton

        backend = triton.runtime.driver.active.get_current_target().backend
    except Exception as error:  # Its driver runs a compiler, and builds an extension.
        return f"Triton-Ascend does not start ({' '.join(str(error).split())})"
    return None if backend == "npu" else f"this Triton compiles for {backend}"
