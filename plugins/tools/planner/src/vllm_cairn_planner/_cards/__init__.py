"""The cards that a plan can be made for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from vllm_cairn import StartupError
from vllm_cairn.errors import suggest

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from vllm_cairn.device import Device
    from vllm_cairn.kernels import Kernel
    from vllm_cairn_planner._meter import Meter


@attrs.frozen
class Rates:
    """What a card reaches in a second, of arithmetic and of bytes, and its delays in seconds."""

    floats: float
    int8: float
    memory: float
    link: float
    link_between_hosts: float
    product_delay: float = 5e-6
    launch_delay: float = 2e-6
    exchange_delay: float = 10e-6


class Use(NamedTuple):
    """Bytes of a card. `now` includes `graphs` and the `buffers` of process groups."""

    now: int
    peak: int
    graphs: int = 0
    buffers: int = 0


class Card(ABC):
    """A device without data, in a rank's process."""

    size: int

    @abstractmethod
    def start(self, device: Device) -> None:
        """From now on nothing is computed, and the meter is told what would be."""

    @abstractmethod
    def memory(self) -> Use: ...

    @abstractmethod
    def reset_peak(self) -> None: ...

    def backend(self, rank: int, size: int) -> Any:
        """The device's side of a process group."""
        return object()

    def metered(self, kernel: Kernel) -> Kernel:
        return kernel

    def adjusted(self, budget: int, utilization: float | None) -> int:
        """What the device would give its caches if the weights took memory."""
        return budget


@attrs.frozen
class Kind:
    device: str
    card_class: str
    rates: Rates
    per_host: int | None = None
    environment: Mapping[str, str] = attrs.Factory(dict)

    def open(self, meter: Meter, config: VllmConfig, engines_here: int) -> Card:
        card: Card = resolve_name(f"{__name__}.{self.card_class}")(meter, config, engines_here)
        return card


def _ascend(family: str, teraflops: float, int8_teraops: float) -> Kind:
    """The peaks, efficiencies and delays are those of Huawei's simulator, msmodeling."""
    between_hosts = 196e9 if family == "a3" else 25e9
    rates = Rates(
        *(0.7 * teraflops * 1e12, 0.7 * int8_teraops * 1e12, 0.6 * 1.6 * 2**40),
        *(0.7 * 196e9, 0.7 * between_hosts),
    )
    per_host, variables = 16 if family == "a3" else 8, {"CAIRN_EMULATOR_CARD": family}
    return Kind("ascend-emulator", "ascend:AscendCard", rates, per_host, variables)


KINDS = {
    "a2": _ascend("a2", 353.9, 752),
    "a2-313t": _ascend("a2", 294.9, 626),
    "a2-280t": _ascend("a2", 245.8, 560),
    "a3": _ascend("a3", 353.9, 752),
    "a3-560t": _ascend("a3", 245.8, 560),
    # The card measures the first three. The links are gloo's over loopback, roughly.
    "cpu": Kind("cpu", "cpu:CpuCard", Rates(0, 0, 0, 1e9, 1e9, exchange_delay=200e-6)),
}


def kind_of(card: str) -> Kind:
    if card not in KINDS:
        raise StartupError(f"There is no card '{card}'.", suggest(card, KINDS))
    return KINDS[card]
