"""Binding a worker to the cores beside its card."""

import contextlib
import logging
import os
import re
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path

from vllm_cairn_ascend import _installation

_log = logging.getLogger("vllm.cairn.ascend")


def bind_to_card(index: int) -> None:
    """Give this process its card's share of the cores. `index` counts the visible cards."""
    cards = _installation.cards()
    visible = re.findall(r"\d+", os.environ.get("ASCEND_RT_VISIBLE_DEVICES", ""))
    # The runtime numbers the cards that it can reach from 0, whatever their physical ids.
    number = int(visible[index]) if visible else index
    if number >= len(cards):
        _log.warning("enable_cpu_binding has no effect: /dev has no card number %d.", number)
        return
    cores = share_of(cards[number], cards, os.sched_getaffinity(0), _topology())
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)
    _log.info("The worker of card %d is bound to the cores %s.", cards[number], cores)


def share_of(card: int, cards: Sequence[int], allowed: Collection[int], topology: str) -> list[int]:
    """Cards split the cores that are near them evenly, or all cores if `topology` names none."""
    near: dict[int, list[int]] = {}
    for number, ranges in re.findall(r"(?m)^\s*NPU(\d+)\s.*\s(\d[\d,-]*)\s*$", topology):
        bounds = [list(map(int, span.split("-"))) for span in ranges.split(",")]
        near[int(number)] = [c for b in bounds for c in range(b[0], b[-1] + 1) if c in allowed]
    pools = {each: near.get(each) or sorted(allowed) for each in cards}
    pool = pools[card]
    rivals = [each for each in cards if pools[each] == pool]
    place, size = rivals.index(card), len(pool) // len(rivals)
    return pool[place * size : (place + 1) * size] or pool


def _topology() -> str:
    try:
        return subprocess.check_output(["npu-smi", "info", "-t", "topo"], text=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return ""
