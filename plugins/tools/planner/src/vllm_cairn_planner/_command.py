"""The command line of `cairn plan`."""

import argparse
import json
import re
import sys
from functools import partial

import attrs

from vllm_cairn import StartupError
from vllm_cairn_planner._cards import KINDS
from vllm_cairn_planner.results import Launch, Plan, Workload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs=argparse.REMAINDER)
    parser.prefix_chars = "\0"  # Most flags are vLLM's, so this parser must take none for one.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cairn plan",
        usage="cairn plan MODEL [vllm serve's flags] --card CARD [options]",
        description="Plan a start from a model's config.json. The status is 0 if it would start.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--card", required=True, type=str.lower, choices=list(KINDS), help="what to plan for")
    add("--weights", type=str.lower, metavar="FORMAT", help="such as bf16, w8a8, w4a8 or awq")
    add("--json", action="store_true", help="print one JSON object")
    add("--profile", action="store_true", help="list launches and bytes by operator and line")
    add("--search", action="store_true", help="list the layouts that fit, best first")
    add("--cards", type=_count, metavar="N", help="how many cards --search may use")
    for kind, what in ("decode", "a decode step at this context"), ("prefill", "these prompts"):
        own = {"action": "append", "dest": "workloads", "metavar": "REQUESTSxTOKENS"}
        add(f"--{kind}", type=partial(_workload, kind), help=f"estimate {what}", **own)  # type: ignore[arg-type]
    return parser


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 1 or more")
    return int(text)


def _workload(kind: str, text: str) -> Workload:
    if "x" not in text:
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form 32x1024")
    return Workload(kind, *map(_count, text.split("x", 1)))


def run(given: argparse.Namespace) -> int:
    parser = _parser()
    options, words = parser.parse_known_args(given.words)
    if options.search != (options.cards is not None):
        parser.error("--search and --cards go together")
    launch = Launch(words, options.card, options.weights, {}, options.workloads, options.profile)
    return (
        _search(launch, options.cards, options.json)
        if options.search
        else _plan(launch, options.json)
    )


def _plan(launch: Launch, as_json: bool) -> int:
    from vllm_cairn_planner import _report, layouts, planning

    try:
        made = planning.plan(launch)
    except StartupError as fault:
        made = Plan(refusals=[str(each) for each in fault.faults], card=launch.card)
    if made.shortfall_gb:
        made.layout_that_fits = layouts.layout_that_fits(launch, made)
    print(json.dumps(attrs.asdict(made), indent=1) if as_json else _report.of_plan(made))
    return int(not made.starts)


def _search(launch: Launch, cards: int, as_json: bool) -> int:
    from vllm_cairn_planner import _report, layouts

    refusals: list[str] = []

    def tried(each: Launch, made: Plan) -> None:
        refusals.extend(made.refusals)
        verdict = "fits" if made.starts else made.refusals[0]
        print(f"{layouts.command_of(each)}: {verdict}", file=sys.stderr)

    try:
        found = layouts.search(launch, cards, tried)
    except StartupError as fault:
        found, refusals = [], [str(each) for each in fault.faults]
    refusals = [] if found else list(dict.fromkeys(refusals))
    if as_json:
        portable = found[0].plan.portable if found else []
        summary = {"starts": bool(found), "refusals": refusals, "portable": portable}
        print(json.dumps(summary | {"layouts": list(map(attrs.asdict, found))}, indent=1))
    else:
        print(_report.of_search(found, refusals))
    return int(not found)
