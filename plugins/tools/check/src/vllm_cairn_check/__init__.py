"""`cairn check`, and the examples of core's operations."""

from __future__ import annotations

import argparse
import json
import os
from typing import TYPE_CHECKING

import attrs

from vllm_cairn import Command, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.checks import Trial
    from vllm_cairn.services import Service
    from vllm_cairn.settings import Settings


@attrs.frozen
class CheckOptions:
    preferred_kernels: dict[str, str] = attrs.Factory(dict)
    """By operation, the provider to ask first, or "portable"."""


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 1 or more")
    return int(text)


def _add_arguments(check: argparse.ArgumentParser) -> None:
    check.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    check.add_argument("--additional-config", type=json.loads, default={}, metavar="JSON")
    check.add_argument(
        "--cards", type=_count, default=1, metavar="N", help="also check what N ranks exchange"
    )


def _run(options: argparse.Namespace) -> int:
    # vLLM reads these as it is imported.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("PYTHONWARNINGS", "ignore::FutureWarning")  # For the workers of --cards.
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm_cairn_check._check import check

    return int(not check(options.dtype, options.additional_config, options.cards))


@hookimpl
def cairn_commands() -> list[Command]:
    return [
        Command("check", "test the device's kernels and tiny models on it", _run, _add_arguments)
    ]


@hookimpl
def cairn_options() -> list[type]:
    return [CheckOptions]


@hookimpl
def cairn_services(settings: Settings) -> list[Service]:
    if not (wishes := settings.options(CheckOptions).preferred_kernels):
        return []
    from vllm_cairn_check._preferences import Preferences

    return [Preferences(settings, wishes)]


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_check import _examples, _exchange_examples

    return _examples.TRIALS + _exchange_examples.TRIALS
