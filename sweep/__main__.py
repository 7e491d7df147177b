"""Compare each architecture with transformers, and write docs/models.md."""

import argparse
import re
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import attrs
from matrix.bench import ENVIRONMENT
from matrix.children import ChildError, Job, Nursery

from sweep import page
from sweep.outcomes import REQUIRED_SHARE, Outcome, Outcomes, Status

_ROOT = Path(__file__).parent.parent
_FOLDER = _ROOT / ".sweep"
_SECONDS = 90


class Trials:
    def __init__(self) -> None:
        self._nurseries: dict[str, Nursery] = {}

    def call(self, device: str, function: str, log: str, *arguments: Any) -> Any:
        if device not in self._nurseries:
            environment = ENVIRONMENT | {"CAIRN_DEVICE": device}
            self._nurseries[device] = Nursery(environment, ["sweep.preloaded"])
        job = Job(f"sweep.trials:{function}", arguments, _FOLDER / f"logs/{log}.log", _SECONDS)
        return self._nurseries[device].call(job)

    def on_cpu(self, name: str, kind: str) -> Outcome:
        try:
            outcome: Outcome = self.call(
                "cpu", "compare", f"{name}.{kind}", name, kind, _FOLDER / name
            )
        except ChildError as error:
            return Outcome(kind, "", Status.CRASHES, str(error))
        if kind == "image" and outcome.status is Status.INCOMPARABLE:
            return attrs.evolve(self.on_cpu(name, "text"), kind="text of image")
        return outcome

    def on_ascend(self, name: str, outcome: Outcome) -> Outcome:
        arguments = name, outcome.kind.split()[0], _FOLDER / name
        try:
            kernels = self.call("ascend-emulator", "on_ascend", f"{name}.ascend", *arguments)
        except ChildError as error:
            kernels = f"{Status.CRASHES}: {error}"
        return attrs.evolve(outcome, ascend=kernels)

    def close(self) -> None:
        for nursery in self._nurseries.values():
            nursery.close()


def main() -> int:
    options = _parser().parse_args()
    _FOLDER.mkdir(exist_ok=True)
    file = _FOLDER / "outcomes.json"
    if not (options.only or options.resume):
        file.unlink(missing_ok=True)
    outcomes = Outcomes(file)
    with closing(Trials()) as trials:
        kinds: dict[str, str] = trials.call("cpu", "architectures", "registry")
        for name, kind in kinds.items():
            if not re.search(options.only, f"{name} {kind}"):
                continue
            started, known = time.monotonic(), outcomes.get(name) if options.resume else None
            outcome = known or trials.on_cpu(name, kind)
            if outcome.status is Status.MATCHES and not (outcome.ascend or options.cpu_only):
                outcome = trials.on_ascend(name, outcome)
            if outcome is not known:
                outcomes.record(name, outcome)
                error, seconds = f"{outcome.error or 0:.0e}", f"{time.monotonic() - started:.1f} s"
                print(
                    name,
                    outcome.kind,
                    outcome.status,
                    error,
                    seconds,
                    outcome.message,
                    outcome.ascend,
                    sep=" | ",
                    flush=True,
                )
    if kinds.keys() <= outcomes.keys() and not options.cpu_only:
        (_ROOT / "docs/models.md").write_text(page.of(outcomes), "utf-8")
    faults = [
        name
        for name, each in outcomes.items()
        if each.status in (Status.WRONG, Status.CRASHES) or each.ascend.startswith(Status.CRASHES)
    ]
    print(f"{outcomes.share('text'):.1%} of the text architectures match. Faults: {faults}")
    return int(bool(faults) or outcomes.share("text") < REQUIRED_SHARE)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    parser.add_argument("--only", default="", help='a pattern for "ARCHITECTURE KIND"')
    parser.add_argument("--resume", action="store_true", help="keep the outcomes that there are")
    parser.add_argument(
        "--cpu-only", action="store_true", help="leave the emulator and the page out"
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
