"""Plan every launch command of a file, and print how many start and what blocks the rest.

Each line is a JSON object with a `checkpoint`'s name, its `flags` and its `env`. A command is
planned on A3, or else on A2.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import attrs
from families import Families, Model

from vllm_cairn_planner.planning import plans
from vllm_cairn_planner.results import Launch, Plan, Workload

_A_STEP = [Workload("decode", 1, 128)]  # The start-up has run the largest one.


@dataclass
class Command:
    line: int
    checkpoint: str
    model: Model | None
    launch: Launch
    refusals: list[str] = field(default_factory=lambda: ["There is no configuration for it."])

    def take(self, plan: Plan) -> None:
        """A stand-in's sizes say nothing of whether the real model fits."""
        assert self.model
        kept = (r for r in plan.refusals if self.model.is_published or "does not fit:" not in r)
        refusals = [each.replace(str(self.model.folder), "MODEL") for each in kept]
        if plan.card == "a3" or not refusals:
            self.refusals = refusals


def command_of(line: int, given: dict[str, Any], families: Families) -> Command:
    name, flags = given["checkpoint"], dict(given.get("flags", {}))
    model = families.model(name)
    spec = flags.get("--speculative-config")
    if model and isinstance(spec, dict) and "model" in spec:
        draft = families.draft(spec.get("method", "eagle3"), model.folder)
        flags["--speculative-config"] = spec | {"model": str(draft)}
    words = [str(model.folder)] if model else []
    for flag, value in flags.items():
        words += (
            [flag]
            if value is True
            else [flag, value if isinstance(value, str) else json.dumps(value)]
        )
    named = re.search(r"w\d+a\d+(c8)?|bf16|fp8", name.lower())
    weights = named[0] if named else "w8a8" if flags.get("--quantization") == "ascend" else "bf16"
    environment = {key: str(value) for key, value in given.get("env", {}).items()}
    return Command(line, name, model, Launch(words, "a3", weights, environment, _A_STEP))


def plan_all(commands: list[Command], card: str) -> None:
    launches = {}
    for each in commands:
        each.launch = attrs.evolve(each.launch, card=card)
        launches[id(each.launch)] = each
    for launch, plan in plans(each.launch for each in commands):
        (command := launches[id(launch)]).take(plan)
        verdict = " ".join(command.refusals) or "starts"
        print(f"{command.line} {command.checkpoint} on {card}: {verdict}", file=sys.stderr)


def report(commands: list[Command]) -> None:
    for title, published in ("Published sizes", True), ("Stand-ins", False):
        own = [c for c in commands if bool(c.model and c.model.is_published) is published]
        print(f"{title}: {sum(not each.refusals for each in own)} of {len(own)} start.")
    starting = sum(not each.refusals for each in commands)
    print(f"All: {starting} of {len(commands)} start ({starting / len(commands):.0%}).\n")
    causes = [{_cause(refusal) for refusal in each.refusals} for each in commands]
    print("blocks  alone  cause")
    for cause, count in Counter(cause for own in causes for cause in own).most_common():
        print(f"{count:6}  {causes.count({cause}):5}  {cause}")


def _cause(refusal: str) -> str:
    """Its first sentence, without the figures by which commands differ."""
    return re.sub(r"(?<= )\d[\d,.]*\b", "N", refusal.split(". ")[0])[:160]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--configs", type=Path, help="published ones; by default beside the file")
    parser.add_argument("--only", default="", help="a pattern for the checkpoints to plan")
    options = parser.parse_args()
    lines = enumerate(options.file.read_text("utf-8-sig").splitlines(), 1)
    with tempfile.TemporaryDirectory() as scratch:
        families = Families(options.configs or options.file.with_name("configs"), Path(scratch))
        commands = [command_of(n, json.loads(text), families) for n, text in lines if text.strip()]
        commands = [each for each in commands if re.search(options.only, each.checkpoint)]
        plan_all([each for each in commands if each.model], "a3")
        plan_all([each for each in commands if each.model and each.refusals], "a2")
    report(commands)


if __name__ == "__main__":
    main()
