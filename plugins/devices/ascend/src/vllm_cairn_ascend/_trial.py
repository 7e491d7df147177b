"""Trying each kernel that the model uses against its portable definition, before it is trusted.

The kernels are watched while the model loads and runs two steps of padding. One that works alone
is tried at its first call of each size. One that exchanges is put off until all ranks can try it
together. Each provider of an operation passes or fails by itself.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from functools import cached_property, partial
from itertools import takewhile
from typing import Any
from weakref import WeakKeyDictionary

import attrs
import torch
import torch.distributed as dist
from vllm.distributed import get_world_group

from vllm_cairn import StartupError
from vllm_cairn.checks import Example, Trial
from vllm_cairn.collectives import from_every_rank
from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel, Operation
from vllm_cairn.services import Service, Worker
from vllm_cairn_ascend._verdicts import Verdicts
from vllm_cairn_ascend.rehearsal import rehearse
from vllm_cairn_check.running import all_ranks_arrive, error_of, limit_of, prepared

_log = logging.getLogger("vllm.cairn.ascend")

# For the other ranks, after an exchange has failed on this one.
_PATIENCE = timedelta(seconds=120)
_AGAIN = "Start again: the fault has been noted, and that kernel will not be used."

# A worker makes its services anew when it loads again.
_verdicts: WeakKeyDictionary[Device, Verdicts] = WeakKeyDictionary()


class KernelTrial(Service):
    def __init__(self, worker: Worker) -> None:
        self._worker, self._device = worker, worker.device
        if worker.device not in _verdicts:
            _verdicts[worker.device] = Verdicts(worker.device)
        self._verdicts = _verdicts[worker.device]
        self._dropped = self._verdicts.dropped
        settled = _from_all(self._verdicts.settled)
        self._watching = None in settled
        if not self._watching:
            self._dropped.update(item for each in settled for item in each.items())
        self._kernels: Sequence[Kernel] = ()
        self._watched: Sequence[Kernel] = ()
        self._seen: set[str] = set()
        self._packed: set[str] = set()
        self._used: dict[str, tuple[Trial, str]] = {}
        self._judged: set[str] = set()
        self._exchanges: dict[tuple[str, str, str], dict[tuple[int, ...], Example]] = {}
        self._tried = 0

    def screen(self, kernels: Sequence[Kernel]) -> Sequence[Kernel]:
        if not self._watching:
            sound = (_label(k.target, k.name) not in self._dropped for k in kernels)
            return [k for k, ok in zip(kernels, sound, strict=True) if ok or not self._trial_of(k)]
        self._kernels = kernels
        for trial in self._trials.values():
            for name in self._providers(trial):
                self._drop(trial, name, self._verdicts.cases.get(self._in_this_model(trial, name)))
        self._watched = [
            attrs.evolve(each, run=partial(self._run, each), accepts=partial(self._admits, each))
            if self._trial_of(each)
            else each
            for each in kernels
        ]
        return self._watched

    def approves(self) -> bool:
        if self._watching:
            self._agree()
            # Nothing else can read weights that a dropped kernel has packed.
            if any(_from_all(bool(self._packed & self._dropped.keys()))):
                return False
            rehearse(self._worker, self._watched)
            self._drop_the_untried()
            self._agree()
            self._try_exchanges()
            self._watching, self._kernels, self._watched = False, (), ()
            self._verdicts.save(settled=all(_from_all(self._verdicts.conclusive)))
        if get_world_group().is_first_rank:
            self._report()
        return True

    def statistics(self) -> Mapping[str, int]:
        counts = {"kernel_trials": self._tried, "kernels_dropped": len(self._dropped)}
        return counts | {f"dropped_{label.split()[0]}": 1 for label in self._dropped}

    @cached_property
    def _trials(self) -> Mapping[str, Trial]:
        def by_name(trials: Iterable[Trial]) -> dict[str, Trial]:
            return {each.operation.qualified_name: each for each in trials}

        return self._device.settings.plugins.roles("cairn_trials", "trial of '{}'", by_name)

    def _trial_of(self, kernel: Kernel) -> Trial | None:
        return next((t for t in self._trials.values() if kernel.target in _covered(t)), None)

    def _providers(self, trial: Trial) -> list[str]:
        """The lowest first, since another may rely on how that packs."""
        own = (kernel for kernel in self._kernels if kernel.target in _covered(trial))
        return list(dict.fromkeys(k.name for k in sorted(own, key=lambda k: k.priority)))

    def _admits(self, kernel: Kernel, *args: Any, **kwargs: Any) -> bool:
        accepted = kernel.accepts(*args, **kwargs)
        trial = self._trials.get(kernel.target.qualified_name) if self._watching else None
        # Another step may be accepted where this one is not, but no weight is packed later.
        if trial and (accepted or not trial.readers):
            for example in trial.examples(*args, **kwargs):
                if example.group:
                    ranks = tuple(dist.get_process_group_ranks(example.group.handle))
                    key = trial.operation.qualified_name, _case(example), kernel.name
                    self._exchanges.setdefault(key, {})[ranks] = example
                    accepted = False
                elif _case(example) not in self._seen:
                    self._seen.add(_case(example))
                    self._try_alone(trial, example)
            if trial.readers and _label(kernel.target, kernel.name) not in self._dropped:
                self._packed.add(_label(kernel.target, kernel.name))
        return accepted and _label(kernel.target, kernel.name) not in self._dropped

    def _run(self, kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
        """A kernel may pass its cut-down examples, and raise for the model's own call."""
        trial = self._trials.get(kernel.target.qualified_name) if self._watching else None
        if trial and not trial.readers:
            self._used[_label(kernel.target, kernel.name)] = trial, kernel.name
        try:
            return kernel.run(*args, **kwargs)
        except Exception as error:
            if not self._watching or _is_no_fault(error) or not (trial := self._trial_of(kernel)):
                raise
            fault = f"{kernel.target.name} (at the model's own sizes){_raised(error)}"
            self._verdicts.cases[self._in_this_model(trial, kernel.name)] = fault
            self._verdicts.save()
            raise StartupError(f"{fault}.", _AGAIN) from error

    def _in_this_model(self, trial: Trial, provider: str) -> str:
        return f"{trial.operation.name} (start {self._verdicts.start}) {provider}"

    def _try_alone(self, trial: Trial, example: Example) -> None:
        for provider in self._providers(trial):
            if _label(trial.operation, provider) not in self._dropped:
                known = self._verdicts.cases.get(f"{_case(example)} {provider}")
                fault = self._try(trial, example, provider) if known is None else known
                self._drop(trial, provider, fault)
                if fault is not None:
                    self._judged.add(_label(trial.operation, provider))

    def _drop_the_untried(self) -> None:
        for label, (trial, provider) in self._used.items():
            if label not in self._judged:
                self._drop(trial, provider, "it takes the model's call, but none of its examples")

    def _try_exchanges(self) -> None:
        """In one order on all ranks, and within a case by their groups, so none waits in vain."""
        cases = self._verdicts.cases
        known = _from_all({key: cases.get(" ".join(key[1:])) for key in self._exchanges})
        for key in sorted({key for each in known for key in each}):
            (name, _, provider), faults = key, [each[key] for each in known if key in each]
            trial = self._trials[name]
            self._drop(trial, provider, next(filter(None, faults), None))
            if _label(trial.operation, provider) in self._dropped or None not in faults:
                continue
            examples = sorted(self._exchanges.get(key, {}).items())
            own = [self._try(trial, example, provider) for _, example in examples]
            self._drop(trial, provider, fault := next(filter(None, own), None))
            if not all_ranks_arrive(_PATIENCE if fault else None):
                raise StartupError(f"{fault}, and the other ranks are stuck in it.", _AGAIN)
            self._agree()

    def _try(self, trial: Trial, example: Example, provider: str) -> str | None:
        """The fault, if there is one."""
        case, cases = _case(example), self._verdicts.cases
        key = f"{case} {provider}"
        try:
            fault = self._fault_in(trial, example, provider)
        except Exception as error:
            if _is_no_fault(error):
                raise
            self._verdicts.conclusive = False  # So it is not used now, and is tried next time.
            return f"{case} could not be tried, as its example{_raised(error)}"
        if fault is not None:
            self._tried += 1
            cases[key] = cases.get(key) or (fault and case + fault)
        if fault:
            self._verdicts.save()
            self._require_a_working_card(cases[key])
        return cases.get(key)

    def _fault_in(self, trial: Trial, example: Example, provider: str) -> str | None:
        """Empty if there is none, and None if it takes no call. Others' errors are raised."""
        reached: list[Kernel] = []

        def run(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
            reached.append(kernel)
            return kernel.run(*args, **kwargs)

        below = takewhile(provider.__ne__, self._providers(trial)) if trial.readers else ()
        sound = {name for name in below if _label(trial.operation, name) not in self._dropped}
        covered = [kernel for kernel in self._kernels if kernel.target in _covered(trial)]
        kernels = [k for k in covered if k.name in sound]
        kernels += [attrs.evolve(k, run=partial(run, k)) for k in covered if k.name == provider]
        try:
            with prepared(example, self._device, kernels) as work:
                result = work().cpu()
        except Exception as error:
            if not reached or _is_no_fault(error):
                raise
            return _raised(error)
        if not reached:
            return None
        settings = self._device.settings
        wrong, limit = error_of(example, result, settings), limit_of(example, settings)
        if wrong <= limit:
            return ""
        return f" is off by {wrong:.1e} of its largest value, where {limit:.0e} is allowed"

    def _require_a_working_card(self, fault: str) -> None:
        """After a fault in a core every operator fails, and the other kernels would be blamed."""
        try:
            (torch.ones(1, device=self._device.torch_device) + 1).cpu()
        except RuntimeError as error:
            raise StartupError(f"{fault}, and the card has not recovered.", _AGAIN) from error

    def _drop(self, trial: Trial, provider: str, fault: str | None) -> None:
        if fault:
            self._dropped.update({_label(each, provider): fault for each in _covered(trial)})

    def _agree(self) -> None:
        self._dropped.update(item for each in _from_all(self._dropped) for item in each.items())

    def _report(self) -> None:
        for fault in dict.fromkeys(self._dropped.values()):
            _log.warning(
                "A kernel failed its trial, so every rank does without %s, and may be slower: %s. "
                "Please report this line to Cairn, with the output of `cairn check` (%s). "
                "To try the kernel again, delete %s, on every host.",
                ", ".join(name for name, own in self._dropped.items() if own == fault),
                *(fault, self._verdicts.stack, self._verdicts.file),
            )


def _covered(trial: Trial) -> tuple[Operation[..., Any], ...]:
    return trial.operation, *trial.readers


def _label(operation: Operation[..., Any], provider: str) -> str:
    return f"{operation.name} by {provider}"


def _is_no_fault(error: Exception) -> bool:
    return isinstance(error, StartupError) or "out of memory" in str(error)


def _raised(error: Exception) -> str:
    return f" raised {type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"


def _case(example: Example) -> str:
    return f"{example.operation} ({example.case})"


def _from_all(value: Any) -> list[Any]:
    return from_every_rank(value, get_world_group())
