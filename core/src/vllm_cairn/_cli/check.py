"""`cairn check`: the device's kernels against their definitions, then tiny models on it."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import importlib_metadata
import transformers
from vllm import EngineArgs

from vllm_cairn._adapter import assembly, config
from vllm_cairn._cli.tables import print_table
from vllm_cairn._cli.tiny_engines import Measurement, TinyEngine
from vllm_cairn._compose import composition
from vllm_cairn.checks import Example, Scenario
from vllm_cairn.collectives import all_ranks_arrive
from vllm_cairn.device import Device
from vllm_cairn.errors import StartupError
from vllm_cairn.kernels import kernel_calls

Line = list[str]

_PATIENCE = timedelta(seconds=20)
_GRAPH_MODES = "FULL_DECODE_ONLY", "FULL", "PIECEWISE"


def check(dtype: str, additional_config: object, cards: int) -> bool:
    """Print the table, and return whether every line passed."""
    config.check_installation()
    if not isinstance(additional_config, dict):
        raise StartupError("--additional-config is not a JSON object.", 'Write {"key": value}.')
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CAIRN_VERDICTS"] = folder  # A card may have changed since an earlier trial.
        tiny = partial(TinyEngine, Path(folder), dtype, additional_config)
        settings = config.settings_of(EngineArgs(**tiny().arguments).create_engine_config())
        # First, while this process holds no card and no process group.
        shared = [*_on_ranks(partial(tiny, cards=cards), cards)] if cards > 1 else []

        device = config.device_class()(settings, 0)
        versions = (f"{p} {importlib_metadata.version(p)}" for p in ("vllm-cairn", "vllm", "torch"))
        print(f"{config.device_offer().name} ({device.describe()}), {dtype};", ", ".join(versions))
        lines = [*_examples(device, exchanges=False), *_on_one(tiny), *shared]
    print_table([("WHAT", "CASE", "RUN BY", "ERROR", "LIMIT", "MS", "RESULT"), *lines])
    return all(line[-1] == "ok" for line in lines)


def _on_one(tiny: Callable[..., TinyEngine]) -> Iterator[Line]:
    yield from _served(tiny(mode="NONE"), {"eager": TinyEngine.greedy})
    if config.device_class().graph_sizes and "graphs" in composition.current().features():
        for mode in _GRAPH_MODES:
            yield from _served(tiny(mode=mode), {mode: TinyEngine.greedy})
    yield from _served(tiny(), {"sampling": TinyEngine.sampled, "grammar": TinyEngine.constrained})
    yield from _scenarios(tiny, 1)


def _on_ranks(tiny: Callable[..., TinyEngine], cards: int) -> Iterator[Line]:
    engine = tiny()
    by_rank: list[list[Line]] = []

    def exchange_and_serve(engine: TinyEngine) -> Measurement:
        by_rank.extend(engine.llm.collective_rpc(_exchanges))
        return engine.greedy()

    served = [*_served(engine, {f"{cards} ranks": exchange_and_serve})]
    for lines in zip(*by_rank, strict=True):
        yield max(lines, key=lambda line: (line[-1] != "ok", float(line[3] or "inf")))
    yield from served
    yield from _scenarios(tiny, cards)


def _exchanges(worker: Any) -> list[Line]:
    lines = []
    for line in _examples(worker._device, exchanges=True):
        lines.append(line)
        if not all_ranks_arrive(None if line[-1] == "ok" else _PATIENCE):
            what, case, *_, result = line
            print(f"{what} ({case}) on rank {worker.rank}, with others stuck: {result}", flush=True)
            os._exit(1)  # vLLM then ends the others. A tidy exit would wait for them.
    return lines


def _scenarios(tiny: Callable[..., TinyEngine], cards: int) -> Iterator[Line]:
    composed = composition.current()
    scenario: Scenario
    for _, scenarios in sorted(composed.call("cairn_scenarios", cards=cards)):
        for scenario in scenarios:
            if composed.features().issuperset(scenario.needs):
                case = scenario.name + (f", {cards} ranks" if cards > 1 else "")
                yield from _served(tiny(scenario=scenario), {case: TinyEngine.greedy})


def _served(
    engine: TinyEngine, questions: dict[str, Callable[[TinyEngine], Measurement]]
) -> Iterator[Line]:
    with closing(engine):
        for case, ask in questions.items():
            yield _line(engine.name, case, engine.limit, partial(ask, engine))


def _examples(device: Device, exchanges: bool) -> Iterator[Line]:
    for _, examples in composition.current().call("cairn_examples"):
        for each in examples:
            if bool(each.group) == exchanges:
                measure = partial(_compare, each, device)
                yield _line(each.operation, each.case, each.limit(device.settings), measure)


def _line(what: str, case: str, limit: float, measure: Callable[[], Measurement]) -> Line:
    try:
        run_by, error, seconds = measure()
    except Exception as failure:  # The other lines are still worth having.
        reason = " ".join(str(failure).split())[:300]
        return [what, case, "", "", "", "", f"FAILED: {type(failure).__name__}: {reason}"]
    result = "ok" if error <= limit else "FAILED"
    return [what, case, run_by, f"{error:.1e}", f"{limit:.1e}", f"{seconds * 1e3:.3f}", result]


def _compare(example: Example, device: Device) -> Measurement:
    timings = []
    with example.prepared(device, assembly.kernels(device)) as run:
        before, result = kernel_calls(), run().cpu().clone()
        for _ in range(5):
            started = time.perf_counter()
            run()
            device.synchronize()
            timings.append(time.perf_counter() - started)
        calls = {name: own for name, own in kernel_calls().items() if own != before.get(name)}
    parts = ", ".join(sorted({kernel for own in calls.values() for kernel in own})) or "portable"
    run_by = ", ".join(calls.get(example.operation, ())) or f"parts: {parts}"
    return run_by, example.error(result, device.settings), statistics.median(timings)
