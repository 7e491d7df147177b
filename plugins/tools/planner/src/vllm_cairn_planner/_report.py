"""A plan as text."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import attrs

from vllm_cairn_planner.layouts import Layout
from vllm_cairn_planner.results import GB, Memory, Plan, Share, Step

_STEP_COLUMNS = (
    *("step", "requests", "tokens", "launches", "a layer", "graphs", "exchanges", "host waits"),
    *("GB moved", "least", "states", "host ms", "ms"),
)
_HOSTS = (
    "With --nnodes, FIRST is the first host's address. Run the command on each other host too, "
    "with its own --node-rank and --headless."
)


def of_plan(plan: Plan) -> str:
    on = f" on {plan.cards} x {plan.card}" if plan.cards else ""
    parts = [f"It would {'start' if plan.starts else 'not start'}{on}."]
    parts += _listed("Refusals", plan.refusals)
    if command := plan.layout_that_fits:
        parts += _listed("A layout that fits", [command, *[_HOSTS] * ("--nnodes" in command)])
    if plan.memory:
        names = list(attrs.fields_dict(Memory))
        rows = (
            [str(stage), *(f"{size / GB:,.2f}" for size in attrs.astuple(each))]
            for stage, each in enumerate(plan.memory)
        )
        parts.append("Memory per card, in GB\n" + _table(["stage", *names], rows))
    if cache := plan.cache:
        parts.append(
            f"Each engine's cache has {cache.blocks:,} blocks of {cache.block_size}: "
            f"{cache.tokens:,} tokens, "
            f"or {cache.requests:,.1f} requests of {cache.max_model_len:,}."
        )
    parts += _listed("Portable PyTorch", (f"{n}: {plan.why_portable[n]}" for n in plan.portable))
    parts += _listed("Settings without effect", plan.no_effect)
    parts += _listed("Warnings", plan.warnings)
    parts += _listed("Assumptions", plan.assumptions)
    if plan.steps:
        table = _table(_STEP_COLUMNS, map(_cells, plan.steps))
        parts.append(f"Steps of each engine. {_caveat(plan)}\n{table}")
    parts += (_profile(step) for step in plan.steps if step.profile)
    return "\n\n".join(parts)


def _cells(step: Step) -> list[str]:
    return [
        *(step.kind, f"{step.requests:,}", f"{step.tokens:,}"),
        *(f"{step.launches:,}", f"{step.launches_per_layer:,.1f}"),
        *(f"{n:,}" for n in (step.graph_replays, step.exchanges, step.host_waits)),
        *(f"{n / GB:,.3f}" for n in (step.memory_bytes, step.least_bytes, step.state_bytes)),
        "" if step.host_seconds is None else f"{1000 * step.host_seconds:,.1f}",
        f"{1000 * step.estimated_seconds:,.1f}",
    ]


def _profile(step: Step) -> str:
    """Operators by their bytes, and below each the lines that launch it."""
    by_operator = defaultdict(list)
    for share in sorted(step.profile, key=lambda each: -each.memory_bytes):
        by_operator[share.operator].append(share)

    def row(shares: Sequence[Share], name: str) -> str:
        moved = sum(each.memory_bytes for each in shares) / 1e6
        return f"{sum(each.launches for each in shares):10,}{moved:14,.2f}  {name}"

    lines = [f"Profile of {step.kind} {step.requests}x{step.tokens}", f"  launches{'MB':>14}"]
    for name, own in sorted(by_operator.items(), key=lambda x: -sum(s.memory_bytes for s in x[1])):
        lines += row(own, name), *(row([each], f"    {each.line}") for each in own if each.line)
    return "\n".join(lines)


def of_search(found: Sequence[Layout], refusals: Sequence[str]) -> str:
    if not found:
        return "\n\n".join(["No layout would start.", *_listed("Refusals", refusals)])
    parts = [f"The layouts that fit, best first. {_caveat(found[0].plan)}"]
    for layout in found:
        cache, steps = layout.plan.cache, layout.plan.steps
        room = f"{layout.plan.engines * cache.tokens:,} tokens of cache" if cache else ""
        times = (
            f"{step.kind} {step.requests}x{step.tokens} in {1000 * step.estimated_seconds:,.1f} ms"
            for step in steps
        )
        figures = "; ".join([f"{layout.tokens_per_second:,.0f} tokens/s", room, *times])
        parts.append(f"# {figures}\n{layout.command}")
    return "\n\n".join(parts + [_HOSTS] * any("--nnodes" in each.command for each in found))


def _caveat(plan: Plan) -> str:
    basis = "this machine's measured rates" if plan.card == "cpu" else "Huawei's published rates"
    return f"Times are an estimate from {basis}, which no card has confirmed."


def _listed(title: str, lines: Iterable[str]) -> list[str]:
    body = "".join(f"\n  {line}" for line in lines)
    return [title + body] if body else []


def _table(names: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [names, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "".join(cell.rjust(width + 2) for cell, width in zip(line, widths, strict=True))
        for line in lines
    )
