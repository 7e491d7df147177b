"""Timing the providers of an operation against each other."""

import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs

from vllm_cairn import startup
from vllm_cairn.checks import Example
from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel
from vllm_cairn.tables import print_table
from vllm_cairn_check._preferences import PORTABLE, packed, preferring
from vllm_cairn_check.running import prepared

_ROUNDS = 5
_ENOUGH_SECONDS = 0.2  # An interpreted kernel takes longer than this for one round.
_CLEAR_LEAD = 0.9


@attrs.frozen
class Contest:
    """The providers that take an example, and pass it. The first is the one that a start uses."""

    example: Example
    providers: Sequence[str]


def seconds_of(run: Callable[[], object], device: Device) -> float:
    timings: list[float] = []
    while len(timings) < _ROUNDS and sum(timings) < _ENOUGH_SECONDS:
        started = time.perf_counter()
        run()
        device.synchronize()
        timings.append(time.perf_counter() - started)
    return statistics.median(timings)


def print_contests(contests: Iterable[Contest], device: Device) -> None:
    """Last of all, since a capture that fails may leave the card unusable."""
    rows, totals = [], defaultdict[str, dict[str, list[float]]](dict)
    for contest in contests:
        name, providers = contest.example.operation, list(contest.providers)
        providers += [] if name in packed(device.settings) else [PORTABLE]
        eager, replayed = zip(*(_timed(contest.example, p, device) for p in providers), strict=True)
        how, seconds = ("eager", eager) if None in replayed else ("graph", replayed)
        times = dict(zip(providers, seconds, strict=True))
        spelled = ", ".join(f"{provider} {1e3 * each:.3f}" for provider, each in times.items())
        fastest = min(times, key=times.__getitem__)
        rows.append((name, contest.example.case, how, spelled, providers[0], fastest))
        for provider, each in times.items():
            totals[name].setdefault(provider, []).append(each / seconds[0])
    if rows:
        print()
        print_table([("WHAT", "CASE", "TIMED", "MS", "IN USE", "FASTEST"), *rows])
    if advice := dict(_advice(totals)):
        print(f"Faster here: --additional-config '{json.dumps({'preferred_kernels': advice})}'")


def _advice(ratios: dict[str, dict[str, list[float]]]) -> Iterator[tuple[str, str]]:
    for name, own in ratios.items():
        means = {provider: statistics.geometric_mean(each) for provider, each in own.items()}
        if means[best := min(means, key=means.__getitem__)] < _CLEAR_LEAD:
            yield name, best


def _timed(example: Example, provider: str, device: Device) -> tuple[float, float | None]:
    """Launched from Python, and replayed, as a decode step would, if it can be captured."""
    kernels = preferring(startup.kernels_of(device), {example.operation: provider}, device.settings)
    with prepared(example, device, kernels) as run:
        run()
        eager = seconds_of(run, device)
        try:
            return eager, seconds_of(device.graph_pool().capture(run).replay, device)
        except Exception:  # It uploads, or waits for the device.
            return eager, None


def providers_of(example: Example, kernels: Iterable[Kernel]) -> list[str]:
    own = (kernel for kernel in kernels if kernel.target.name == example.operation)
    return list(dict.fromkeys(k.name for k in sorted(own, key=lambda k: -k.priority)))
