"""`cairn plan`: the engine's start-up and steps, on a device that has shapes but no data."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import Command, DeviceOffer, hookimpl
from vllm_cairn_planner import _command, _current

if TYPE_CHECKING:
    from vllm_cairn.services import Service, Worker


@hookimpl
def cairn_commands() -> list[Command]:
    what = "say whether a command line starts, fits and is fast, without weights or a card"
    return [Command("plan", what, _command.run, _command.add_arguments)]


@hookimpl
def cairn_devices() -> list[DeviceOffer]:
    rank = _current.rank
    return [DeviceOffer(_current.DEVICE, rank.device_class, present=lambda: False)] if rank else []


@hookimpl
def cairn_services(worker: Worker) -> list[Service]:
    return [_current.rank.watch(worker)] if _current.rank else []
