"""Cairn's Ascend device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import DeviceOffer, Finding, Series, hookimpl
from vllm_cairn_ascend import _installation, _options

if TYPE_CHECKING:
    from vllm_cairn.device import Device
    from vllm_cairn.kernels import Kernel
    from vllm_cairn.loading import ModelEdit
    from vllm_cairn.services import Service, Worker
    from vllm_cairn.settings import Settings
    from vllm_cairn.step import Stage


def _device_class() -> type[Device]:
    _installation.import_torch_npu()
    from vllm_cairn_ascend.device import AscendDevice

    return AscendDevice


@hookimpl
def cairn_devices() -> list[DeviceOffer]:
    _installation.hide_unused_torch_npu()
    # Present if there is a card, whether it works or not: a fault must not end up on the CPU.
    return [DeviceOffer("ascend", _device_class, 10, lambda: bool(_installation.cards()))]


@hookimpl
def cairn_options() -> list[type]:
    return [_options.AscendOptions, _options.InertOptions]


@hookimpl
def cairn_configure(settings: Settings, device_class: type[Device]) -> None:
    _options.review(settings, on_ascend=device_class.torch_type == "npu")


@hookimpl
def cairn_kernels(device: Device) -> list[Kernel]:
    if device.torch_type != "npu":
        return []
    from vllm_cairn_ascend._kernels import kernels_of

    return kernels_of(device)


@hookimpl
def cairn_model_edits(settings: Settings, device: Device) -> list[ModelEdit]:
    if device.torch_type != "npu":
        return []
    from vllm_cairn_ascend._deferring import Deferring

    return [Deferring(settings)]


@hookimpl
def cairn_stages(settings: Settings, device: Device) -> list[Stage]:
    if device.torch_type != "npu" or settings.is_draft:
        return []
    from vllm_cairn_ascend._unused import FusionReport

    report = FusionReport(settings)
    return [report] if report.warnings else []


@hookimpl
def cairn_services(settings: Settings, worker: Worker) -> list[Service]:
    if worker.device.torch_type != "npu":
        return []
    from vllm_cairn_ascend._trial import KernelTrial

    return [KernelTrial(worker)] if settings.options(_options.AscendOptions).kernel_trial else []


@hookimpl
def cairn_findings() -> list[Finding]:
    return _installation.findings()


@hookimpl
def cairn_series() -> list[Series]:
    return [
        Series(
            "kernels_dropped",
            "Kernels that failed their start-up trial, and are not used.",
            is_gauge=True,
        ),
    ]
