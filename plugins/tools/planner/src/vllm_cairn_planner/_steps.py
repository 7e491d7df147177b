"""Running a workload through the worker's runner, as the scheduler would order it."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vllm import SamplingParams

from vllm_cairn.ledger import NewRequest, RequestUpdate, Schedule, TransferOrders
from vllm_cairn.services import Worker
from vllm_cairn.step import Batch, Extent
from vllm_cairn_planner._meter import Meter, Tally
from vllm_cairn_planner.results import Workload

_TIMED_STEPS = 8


def run_workload(worker: Worker, workload: Workload, meter: Meter) -> Tally:
    names, tokens = [str(number) for number in range(workload.requests)], workload.tokens
    decodes = workload.kind == "decode"
    if decodes:
        # The context is taken to be cached, but for the token after which the first is drawn.
        arrivals = _arrivals(worker, names, tokens, tokens - 1)
        _step(worker, dict.fromkeys(names, 1), arrivals=arrivals)
    replays = _replays(worker)
    with meter.measuring() as tally:
        started = meter.host_clock()
        tally.steps = (_decode if decodes else _prefill)(worker, names, tokens)
        seconds = [meter.host_clock() - started]
    tally.graph_replays = _replays(worker) - replays
    if decodes and meter.card_seconds:
        tally.host_seconds = min(*seconds, math.inf, *_timed(worker, names, tokens, meter))
    _step(worker, {}, departures=names)
    return tally


def _timed(worker: Worker, names: Sequence[str], tokens: int, meter: Meter) -> Iterator[float]:
    """The host's time in further decode steps. The scheduler takes all drafts to stand."""
    settings = worker.device.settings
    row = 1 + settings.max_drafts
    for _ in range(min(_TIMED_STEPS, (settings.max_length - tokens) // row - 3)):
        tokens, started = worker.ledger[names[0]].computed + row, meter.host_clock()
        _decode(worker, names, tokens)
        yield meter.host_clock() - started


def _decode(worker: Worker, names: Sequence[str], tokens: int) -> int:
    drafts = worker.device.settings.max_drafts
    progress = [RequestUpdate(name, tokens, None) for name in names]
    counts = dict.fromkeys(names, 1 + drafts)
    _step(worker, counts, progress=progress, drafts=dict.fromkeys(names, drafts))
    return 1


def _prefill(worker: Worker, names: Sequence[str], tokens: int) -> int:
    settings, done, steps = worker.device.settings, dict.fromkeys(names, 0), 0
    chunk = settings.vllm_config.scheduler_config.long_prefill_token_threshold or tokens
    arrivals = {each.id: each for each in _arrivals(worker, names, tokens, 0)}
    while waiting := [name for name in names if done[name] < tokens]:
        counts, room = {}, settings.max_tokens
        for name in waiting:
            if count := min(tokens - done[name], chunk, room):
                counts[name], room = count, room - count
        if "generate" in worker.runner.tasks():
            new = [arrivals[name] for name in counts if not done[name]]
            progress = [RequestUpdate(name, done[name], None) for name in counts if done[name]]
            _step(worker, counts, arrivals=new, progress=progress)
        else:  # What a request must say of pooling depends on the model, and costs next to nothing.
            worker.parts.target.run(Batch(peers=Extent(prompts=True)).padded(counts.values()))
        done.update({name: done[name] + count for name, count in counts.items()})
        steps += 1
    return steps


def _arrivals(worker: Worker, names: Sequence[str], tokens: int, computed: int) -> list[NewRequest]:
    """Blocks hold no data, so requests may share them where the cache is too small."""
    plan, row = worker.cache_plan, 1 + worker.device.settings.max_drafts
    free = itertools.cycle(range(1, max(2, plan.num_blocks)))
    longest = min(tokens + (3 + _TIMED_STEPS) * row, worker.device.settings.max_length)
    counts = [longest // group.block_size + row for group in plan.kv_cache_groups]
    return [
        NewRequest(
            *(name, SamplingParams(), [0] * tokens, tokens, computed),
            [list(itertools.islice(free, count)) for count in counts],
        )
        for name in names
    ]


def _step(worker: Worker, counts: Mapping[str, int], **decisions: Any) -> None:
    decisions |= {"next_drafts": worker.device.settings.max_drafts}
    worker.runner.start(Schedule(counts, transfers=TransferOrders(None, set(), False), **decisions))
    if counts:
        worker.runner.finish({})()


def _replays(worker: Worker) -> int:
    stages = (s for each in (worker.parts.target, *worker.parts.draft_passes) for s in each.stages)
    return sum(int(stage.statistics().get("graph_replays", 0)) for stage in stages)
