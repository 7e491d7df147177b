"""An emulated Ascend card."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm_cairn import DeviceOffer, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.device import Device

__all__ = ["counters", "install"]


def install() -> None:
    """Make `import torch_npu` and the device "npu" work in this process. It cannot be undone."""
    from vllm_cairn_ascend_emulator._module import install_once

    install_once()


def counters() -> dict[str, Any]:
    """This process's totals, each by operator or cause.

    They are the `calls` of torch_npu's operators, the `waits` for the device, the `stalls` among
    those that leave it without work, the elements sent to the `aicpu`, the bytes of `copies` on the
    device, the `fallbacks` to the host, and the `compilations` of Triton kernels, whose calls are
    counted as "triton.NAME".
    """
    from vllm_cairn_ascend_emulator._costs import aicpu, copies, fallbacks
    from vllm_cairn_ascend_emulator._streams import calls, stalls, waits
    from vllm_cairn_ascend_emulator.triton_ascend import compilations

    return {
        "calls": dict(calls),
        "waits": dict(waits),
        "stalls": dict(stalls),
        "aicpu": dict(aicpu),
        "copies": dict(copies),
        "fallbacks": dict(fallbacks),
        "compilations": dict(compilations),
    }


def _device_class() -> type[Device]:
    install()
    from vllm_cairn_ascend.device import AscendDevice

    return AscendDevice


@hookimpl
def cairn_devices() -> list[DeviceOffer]:
    return [DeviceOffer("ascend-emulator", _device_class, present=lambda: False)]
