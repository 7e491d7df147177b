"""Capture and replay of the forward pass."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import Series, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.device import Device
    from vllm_cairn.model import Model
    from vllm_cairn.settings import Settings
    from vllm_cairn.step import Stage


@hookimpl
def cairn_features() -> list[str]:
    return ["graphs"]


@hookimpl
def cairn_configure(settings: Settings, device_class: type[Device]) -> None:
    from vllm_cairn_graphs._buckets import choose_defaults

    choose_defaults(settings, device_class)


@hookimpl
def cairn_stages(settings: Settings, device: Device, model: Model) -> list[Stage]:
    from vllm_cairn_graphs._buckets import Buckets
    from vllm_cairn_graphs._stage import GraphStage

    buckets = Buckets.configured(settings, model.row_length)
    return [GraphStage(buckets, device.graph_pool)] if buckets.all() else []


@hookimpl
def cairn_series() -> list[Series]:
    return [
        Series("graph_replays", "Forward passes that replayed a graph."),
        Series("graph_misses", "Forward passes that no graph was captured for."),
        Series("graph_callbacks", "Calls from replayed graphs back into Python."),
    ]
