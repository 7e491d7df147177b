"""`cairn check`: the device's kernels against their definitions, then tiny models on it."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import importlib_metadata
import transformers
from vllm import EngineArgs

from vllm_cairn import StartupError, startup
from vllm_cairn.checks import Example, Scenario
from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel, kernel_calls
from vllm_cairn.startup import Composition
from vllm_cairn.tables import print_table
from vllm_cairn_check import _examples as core_examples
from vllm_cairn_check import _exchange_examples
from vllm_cairn_check._contests import Contest, print_contests, providers_of, seconds_of
from vllm_cairn_check._preferences import preferring
from vllm_cairn_check._tiny_engines import Measurement, TinyEngine
from vllm_cairn_check.running import all_ranks_arrive, error_of, limit_of, prepared

Line = list[str]

_PATIENCE = timedelta(seconds=20)
_GRAPH_MODES = "FULL_DECODE_ONLY", "FULL", "PIECEWISE"


def check(dtype: str, additional_config: object, cards: int) -> bool:
    """Print the table, and return whether every line passed."""
    kind = startup.device_class(plugins := startup.compose())
    if not isinstance(additional_config, dict):
        raise StartupError("--additional-config is not a JSON object.", 'Write {"key": value}.')
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CAIRN_VERDICTS"] = folder  # A card may have changed since an earlier trial.
        tiny = partial(TinyEngine, Path(folder), dtype, additional_config)
        settings = startup.settings_of(
            plugins, EngineArgs(**tiny().arguments).create_engine_config()
        )
        # First, while this process holds no card and no process group.
        shared = [*_on_ranks(plugins, partial(tiny, cards=cards), cards)] if cards > 1 else []

        device = kind(settings, 0)
        versions = (f"{p} {importlib_metadata.version(p)}" for p in ("vllm-cairn", "vllm", "torch"))
        name = startup.device_offer(plugins).name
        print(f"{name} ({device.describe()}), {dtype};", ", ".join(versions))
        contests: list[Contest] = []
        lines = [*_examples(device, False, contests), *_on_one(device, tiny), *shared]
    print_table([("WHAT", "CASE", "RUN BY", "ERROR", "LIMIT", "MS", "RESULT"), *lines])
    print_contests(contests, device)
    return all(line[-1] == "ok" for line in lines)


def _on_one(device: Device, tiny: Callable[..., TinyEngine]) -> Iterator[Line]:
    yield from _served(tiny(mode="NONE"), {"eager": TinyEngine.greedy})
    if device.graph_sizes and "graphs" in device.settings.plugins.features():
        for mode in _GRAPH_MODES:
            yield from _served(tiny(mode=mode), {mode: TinyEngine.greedy})
    yield from _served(tiny(), {"sampling": TinyEngine.sampled, "grammar": TinyEngine.constrained})
    yield from _scenarios(device.settings.plugins, tiny, 1)


def _on_ranks(plugins: Composition, tiny: Callable[..., TinyEngine], cards: int) -> Iterator[Line]:
    engine = tiny()
    by_rank: list[list[Line]] = []

    def exchange_and_serve(engine: TinyEngine) -> Measurement:
        by_rank.extend(engine.llm.collective_rpc(_exchanges))
        return engine.greedy()

    served = [*_served(engine, {f"{cards} ranks": exchange_and_serve})]
    for lines in zip(*by_rank, strict=True):
        yield max(lines, key=lambda line: (line[-1] != "ok", float(line[3] or "inf")))
    yield from served
    yield from _scenarios(plugins, tiny, cards)


def _exchanges(worker: Any) -> list[Line]:
    lines = []
    for line in _examples(worker._device, True, []):
        lines.append(line)
        if not all_ranks_arrive(None if line[-1] == "ok" else _PATIENCE):
            what, case, *_, result = line
            print(f"{what} ({case}) on rank {worker.rank}, with others stuck: {result}", flush=True)
            os._exit(1)  # vLLM then ends the others. A tidy exit would wait for them.
    return lines


def _scenarios(plugins: Composition, tiny: Callable[..., TinyEngine], cards: int) -> Iterator[Line]:
    scenario: Scenario
    for _, scenario in plugins.offers("cairn_scenarios", cards=cards):
        if {each.name for each in plugins.selection.plugins}.issuperset(scenario.needs):
            case = scenario.name + (f", {cards} ranks" if cards > 1 else "")
            yield from _served(tiny(scenario=scenario), {case: TinyEngine.greedy})


def _served(
    engine: TinyEngine, questions: dict[str, Callable[[TinyEngine], Measurement]]
) -> Iterator[Line]:
    with closing(engine):
        for case, ask in questions.items():
            yield _line(engine.name, case, engine.limit, partial(ask, engine))


def _examples(device: Device, exchanges: bool, contests: list[Contest]) -> Iterator[Line]:
    """A line for each example, and another for each provider that a higher one would hide."""
    others = (each for _, each in device.settings.plugins.offers("cairn_examples"))
    for each in *core_examples.EXAMPLES, *_exchange_examples.examples(), *others:
        if bool(each.group) != exchanges:
            continue
        kernels, limit = startup.kernels_of(device), limit_of(each, device.settings)
        providers, lines = providers_of(each, kernels), dict[str, Line]()
        choices = [
            preferring(kernels, {each.operation: name}, device.settings) for name in providers[1:]
        ]
        # Without the optional providers, other parts of it may run too.
        own = [kernel for kernel in kernels if not kernel.priority]
        for chosen in kernels, *choices, *[own] * (not providers and len(own) < len(kernels)):
            line = _line(each.operation, each.case, limit, partial(_compare, each, device, chosen))
            if line[2] not in lines:
                yield lines.setdefault(line[2], line)
        passed = [name for name, line in lines.items() if name in providers and line[-1] == "ok"]
        if not {kernel.name for kernel in own}.issuperset(passed):
            contests.append(Contest(each, passed))


def _line(what: str, case: str, limit: float, measure: Callable[[], Measurement]) -> Line:
    try:
        run_by, error, seconds = measure()
    except Exception as failure:  # The other lines are still worth having.
        reason = " ".join(str(failure).split())[:300]
        return [what, case, "", "", "", "", f"FAILED: {type(failure).__name__}: {reason}"]
    result = "ok" if error <= limit else "FAILED"
    return [what, case, run_by, f"{error:.1e}", f"{limit:.1e}", f"{seconds * 1e3:.3f}", result]


def _compare(example: Example, device: Device, kernels: list[Kernel]) -> Measurement:
    with prepared(example, device, kernels) as run:
        before, result = kernel_calls(), run().cpu().clone()
        seconds = seconds_of(run, device)
        calls = {name: own for name, own in kernel_calls().items() if own != before.get(name)}
    parts = ", ".join(sorted({kernel for own in calls.values() for kernel in own})) or "portable"
    run_by = ", ".join(calls.get(example.operation, ())) or f"parts: {parts}"
    return run_by, error_of(example, result, device.settings), seconds
