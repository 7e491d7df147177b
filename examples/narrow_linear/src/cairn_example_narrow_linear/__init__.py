"""A kernel for some shapes, beside the device's own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.device import Device
    from vllm_cairn.kernels import Kernel


@hookimpl
def cairn_kernels(device: Device) -> list[Kernel]:
    from cairn_example_narrow_linear._kernels import KERNELS

    return KERNELS if device.torch_type == "cpu" else []
