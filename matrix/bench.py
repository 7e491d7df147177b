"""One run from start to end: its checkpoints, its engine, the plain engine and the verdict."""

import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import attrs

from matrix import keys
from matrix.answers import Transcript, mismatch
from matrix.children import ChildError, Job, Nursery
from matrix.families import BY_NAME, Family, family_of
from matrix.features import FEATURES, LOOKUPS
from matrix.outcomes import Outcome, Status
from matrix.runs import Run, ordered, plain, spelled
from vllm_cairn_testkit import PRIVATE_ENVIRONMENT

ENVIRONMENT = PRIVATE_ENVIRONMENT | {
    "CAIRN_FIXED_DRAFTS": "1",  # Or their number would depend on the clock.
    "HF_HUB_OFFLINE": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    # Once torch has asked CUDA for its devices, vLLM no longer forks. With these, it never asks.
    "CUDA_VISIBLE_DEVICES": "",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


class Bench:
    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder, self._seconds = folder, seconds
        self._homes = {
            name: folder / "checkpoints" / f"{name}-{keys.of_checkpoints(family)}"
            for name, family in BY_NAME.items()
        }
        self._nurseries: dict[str, Nursery] = {}
        self._plain: dict[Run, Transcript | Outcome] = {}

    def attempt(self, run: Run, early: bool = False) -> Outcome:
        try:
            outcome = self._judge(run, early)
        except ChildError as error:
            outcome = Outcome(Status.FAILED, str(error))
        # The message goes into the docs.
        message = outcome.message.replace(f"{self._homes[family_of(run).name]}/", "")
        return attrs.evolve(outcome, message=message.replace(f"{self._folder}/", ""))

    def log_of(self, run: Run) -> Path:
        return self._folder / "logs" / f"{spelled(run)}.log"

    def close(self) -> None:
        for nursery in self._nurseries.values():
            nursery.close()

    def _judge(self, run: Run, early: bool) -> Outcome:
        if isinstance(ours := self._serve(run, early), Outcome):
            return ours
        if (base := plain(run)) not in self._plain:
            self._plain[base] = ours if base == run else self._serve(base, False)
        if isinstance(theirs := self._plain[base], Outcome):
            return Outcome(Status.FAILED, f"The plain engine gave no answers. {theirs.message}")
        if problem := mismatch(ours, theirs, run):
            return Outcome(Status.FAILED, problem)
        if idle := [n for n in ordered(run) if not FEATURES[n].active(Counter(ours.facts))]:
            return Outcome(Status.IDLE, f"Not active: {', '.join(idle)}.", frozenset(idle))
        return Outcome(Status.PASSED)

    def _serve(self, run: Run, early: bool) -> Transcript | Outcome:
        family, draft = family_of(run), None
        for name in run:
            if FEATURES[name].kind == "drafter" and name not in LOOKUPS:
                what = "+".join([name, *(each for each in run if FEATURES[each].coarse)])
                draft = self._made(BY_NAME[family.drafts_of or family.name], what)
        # vLLM chooses its platform as it is imported.
        device = "ascend-emulator" if "emulator" in run else "cpu"
        model, log = self._made(family, "model"), self.log_of(run)
        result: Transcript | Outcome = self._call(
            device, "serving:serve", log, run, model, draft, log, early
        )
        return result

    def _made(self, family: Family, what: str) -> Path:
        """The family's model, or a draft for it. Each is made once."""
        folder = self._homes[family.name] / what
        if not (done := folder.with_suffix(".done")).exists():
            model = folder if what == "model" else self._made(family, "model")
            shutil.rmtree(folder, ignore_errors=True)
            log = folder.with_suffix(".log")
            try:
                self._call("cpu", "checkpoints:make", log, family, what, model, folder)
            except ChildError as error:
                raise ChildError(f"The checkpoint '{what}' could not be made. {error}") from None
            done.touch()
        return folder

    def _call(self, device: str, function: str, log: Path, *arguments: Any) -> Any:
        if device not in self._nurseries:
            environment = ENVIRONMENT | {"CAIRN_DEVICE": device}
            self._nurseries[device] = Nursery(environment, ["matrix.engine.preloaded"])
        job = Job(f"matrix.engine.{function}", arguments, log, self._seconds)
        return self._nurseries[device].call(job)
