"""Looking for the layouts in which a model fits."""

import math
import re
import shlex
from collections.abc import Callable, Iterator, Sequence

import attrs

from vllm_cairn_planner._cards import kind_of
from vllm_cairn_planner.planning import import_vllm, plan, plans
from vllm_cairn_planner.results import Launch, Plan

__all__ = ["Layout", "command_of", "layout_that_fits", "search"]

_WITH_A_VALUE = re.compile(
    r"-(tp|pp|dp|pcp|dcp|dpl|dpr|dpn|n|r)|--(nnodes|node-rank|master-addr)"
    r"|--[a-z-]+-parallel-size|--data-parallel-(size-local|rank|start-rank)"
)
_SWITCHES = re.compile(
    r"-(ep|dph|dpe|dpm)|--(no-)?(enable-expert-parallel|headless|data-[a-z-]+-lb)"
)
_SPREAD = "--enable-expert-parallel"
_MOST_STAGES, _DOUBLINGS = 16, 4


@attrs.frozen
class Layout:
    """A command that starts, its plan, and the estimated tokens a second of its fullest decode."""

    command: str
    tokens_per_second: float
    plan: Plan


def command_of(launch: Launch) -> str:
    """The launch as a command to paste."""
    remark = f"  # With a checkpoint in {launch.weights}." if launch.weights else ""
    return shlex.join(["vllm", "serve", *launch.words]) + remark


def search(
    launch: Launch, cards: int, tried: Callable[[Launch, Plan], object] = lambda *_: None
) -> list[Layout]:
    """Plan every layout of `cards` cards, and return those that start, the fastest first.

    `tried` is told of each, as it is done.
    """
    found, known, has_experts = [], set(), False
    # vLLM refuses expert parallelism for a dense model at once, and a model with experts wants it.
    for spreads in True, False:
        new = [each for each in _layouts(launch, cards, spreads) if command_of(each) not in known]
        known |= set(map(command_of, new))
        for each, made in plans(new):
            has_experts |= made.has_experts
            if made.cards or _SPREAD not in each.words:
                tried(each, made)
            if made.starts:
                found.append(Layout(command_of(each), _tokens_per_second(made), made))
        if has_experts and found:
            break
    return sorted(found, key=lambda each: (-each.tokens_per_second, each.command))


def _tokens_per_second(made: Plan) -> float:
    """Of decoding, with no more requests than the cache holds, or else of reading prompts."""
    room = made.cache.tokens if made.cache else 0
    decodes = [step for step in made.steps if step.kind == "decode"]
    rates = [min(s.requests, max(1, room // s.tokens)) / s.estimated_seconds for s in decodes]
    rates = rates or [step.requests * step.tokens / step.estimated_seconds for step in made.steps]
    return made.engines * max(rates, default=0)


def layout_that_fits(launch: Launch, short: Plan) -> str | None:
    """A command on as few cards as will do, for a launch whose plan is `short` of memory.

    It may still have the launch's other faults.
    """
    if kind_of(launch.card).per_host is None or not short.memory:
        return None  # More ranks on this machine have no more memory.
    if any(each.cache > each.card for each in short.memory) and short.cache:
        return None  # The user has given the cache that size.
    sharing = short.cards // (1 if short.has_experts else short.engines)
    weights = sum(each.weights for each in short.memory) * sharing / len(short.memory)
    fewest = 2 ** math.ceil(math.log2(max(2, weights / short.memory[0].card)))
    for cards in (fewest << doublings for doublings in range(_DOUBLINGS)):
        misses = 0
        for each in _layouts(launch, cards, short.has_experts, replicas=short.has_experts):
            made = plan(attrs.evolve(each, workloads=()))
            if made.memory and not made.shortfall_gb:
                return command_of(each)
            if (misses := misses + bool(made.shortfall_gb)) == 2:
                break
    return None


def _layouts(launch: Launch, cards: int, spreads: bool, replicas: bool = True) -> Iterator[Launch]:
    """The widest first, as those need the least memory. A layer is not split across hosts."""
    per_host, words = kind_of(launch.card).per_host or cards, _without_layout(_spelt_out(launch))
    hosts = -(-cards // per_host)
    for tensor in (size for size in range(min(cards, per_host), 0, -1) if cards % size == 0):
        for stages in range(1, _MOST_STAGES + 1):
            engines, rest = divmod(cards // tensor, stages)
            if rest or (engines > 1 and not replicas):
                continue
            sizes = {"tensor": tensor, "pipeline": stages, "data": engines}
            flags = [
                word for kind, n in sizes.items() for word in (f"--{kind}-parallel-size", str(n))
            ]
            flags += [_SPREAD] * (spreads and tensor * engines > 1)
            flags += f"--nnodes {hosts} --master-addr FIRST --node-rank 0".split() * (hosts > 1)
            yield attrs.evolve(launch, words=[*words, *flags])


def _spelt_out(launch: Launch) -> list[str]:
    """With a --config file's flags in its place, and a folder in place of its config.json."""
    words = [re.sub(r"/config\.json$", "", word) for word in launch.words[:1]] + [*launch.words[1:]]
    if "--config" not in words[:-1]:
        return words
    import_vllm(kind_of(launch.card).device)
    from vllm_cairn_planner._configuration import parser

    at, named = words.index("--config"), int(not words[0].startswith("-"))
    flags = parser().load_config_file(words[at + 1])
    if named and "--model" in flags:
        del flags[flags.index("--model") : flags.index("--model") + 2]
    return [*words[:named], *flags, *words[named:at], *words[at + 2 :]]


def _without_layout(words: Sequence[str]) -> list[str]:
    kept, rest = [], iter(words)
    for word in rest:
        flag, has_value, _ = word.replace("_", "-").partition("=")
        if _WITH_A_VALUE.fullmatch(flag):
            if not has_value:
                next(rest, None)
        elif not _SWITCHES.fullmatch(flag):
            kept.append(word)
    return kept
