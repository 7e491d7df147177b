"""Cairn's CPU device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import DeviceOffer, hookimpl
from vllm_cairn_cpu._options import CpuOptions, adopt_variables, warn_of_unused

if TYPE_CHECKING:
    from vllm_cairn.device import Device
    from vllm_cairn.kernels import Kernel
    from vllm_cairn.settings import Settings


def _device_class() -> type[Device]:
    from vllm_cairn_cpu._device import CpuDevice

    return CpuDevice


@hookimpl
def cairn_devices() -> list[DeviceOffer]:
    return [DeviceOffer("cpu", _device_class)]


@hookimpl
def cairn_options() -> list[type]:
    return [CpuOptions]


@hookimpl
def cairn_configure(settings: Settings, device_class: type[Device]) -> None:
    if device_class.torch_type == "cpu":
        adopt_variables(settings)
    else:
        warn_of_unused(settings)


@hookimpl
def cairn_scheduler_mixins(device_class: type[Device]) -> list[str]:
    is_ours = device_class.__module__.startswith(__name__)
    return [f"{__name__}._scheduler:SharingSteps"] if is_ours else []


@hookimpl
def cairn_kernels(device: Device) -> list[Kernel]:
    from vllm_cairn_cpu._device import CpuDevice
    from vllm_cairn_cpu._kernels import kernels_of

    return kernels_of(device.library) if isinstance(device, CpuDevice) else []
