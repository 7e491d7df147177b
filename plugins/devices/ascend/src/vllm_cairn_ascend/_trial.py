"""Trying each kernel that the model uses against its portable definition, before it is trusted.

The kernels are watched while the model loads and runs two steps of padding. One that works alone
is tried at its first call of each size. One that exchanges is put off until all ranks can try it
together.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from functools import cached_property, partial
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
from vllm_cairn.kernels import Kernel, Operation, other_kernels
from vllm_cairn.services import Service, Worker
from vllm_cairn.step import Batch, Extent
from vllm_cairn_ascend._verdicts import Verdicts
from vllm_cairn_check.running import all_ranks_arrive, error_of, limit_of, prepared

_log = logging.getLogger("vllm.cairn.ascend")

# For the other ranks, after an exchange has failed on this one.
_PATIENCE = timedelta(seconds=120)
# Beyond the steps that count as decoding, for which some exchanges and kernels differ.
_LONG_ROW = 264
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
        self._exchanges: dict[tuple[str, str], dict[tuple[int, ...], Example]] = {}
        self._tried = 0

    def screen(self, kernels: Sequence[Kernel]) -> Sequence[Kernel]:
        if not self._watching:
            return [
                k for k in kernels if k.target.name not in self._dropped or not self._trial_of(k)
            ]
        self._kernels = kernels
        for trial in self._trials.values():
            self._drop(trial, self._verdicts.cases.get(self._in_this_model(trial)))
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
            self._run_padding()
            self._agree()
            self._try_exchanges()
            self._watching, self._kernels, self._watched = False, (), ()
            self._verdicts.save(settled=all(_from_all(self._verdicts.conclusive)))
        if get_world_group().is_first_rank:
            self._report()
        return True

    def statistics(self) -> Mapping[str, int]:
        counts = {"kernel_trials": self._tried, "kernels_dropped": len(self._dropped)}
        return counts | {f"dropped_{name}": 1 for name in self._dropped}

    @cached_property
    def _trials(self) -> Mapping[str, Trial]:
        def by_name(trials: Iterable[Trial]) -> dict[str, Trial]:
            return {each.operation.qualified_name: each for each in trials}

        return self._device.settings.plugins.roles("cairn_trials", "trial of '{}'", by_name)

    @torch.inference_mode()
    def _run_padding(self) -> None:
        """A short and a long row through each model, and a draw."""
        worker, settings = self._worker, self._device.settings
        target, longest = (
            worker.parts.target,
            min(_LONG_ROW, settings.max_tokens, settings.max_length),
        )
        worker.allocate_padding_caches()
        with other_kernels(self._watched):  # The statistics are those of the kernels that stay.
            for service in worker.parts.services:
                service.rehearse_largest()
            for each in target, *worker.parts.draft_passes:
                each.idle()
                like_a_prompt = Batch(peers=Extent(prompts=each is target))
                hidden = each.run(like_a_prompt.padded([each.model.row_length or longest]))
                if each is target and each.model.has_head:
                    worker.runner.rehearse_sample(hidden[:1])
        worker.drop_caches()

    def _trial_of(self, kernel: Kernel) -> Trial | None:
        return next((t for t in self._trials.values() if kernel.target in _covered(t)), None)

    def _admits(self, kernel: Kernel, *args: Any, **kwargs: Any) -> bool:
        accepted, name = kernel.accepts(*args, **kwargs), kernel.target.name
        trial = self._trials.get(kernel.target.qualified_name) if self._watching else None
        # Another step may be accepted where this one is not, but no weight is packed later.
        if trial and (accepted or not trial.readers):
            for example in trial.examples(*args, **kwargs):
                if example.group:
                    ranks = tuple(dist.get_process_group_ranks(example.group.handle))
                    self._exchanges.setdefault(
                        (trial.operation.qualified_name, _case(example)), {}
                    )[ranks] = example
                    accepted = False
                elif _case(example) not in self._seen and name not in self._dropped:
                    self._seen.add(case := _case(example))
                    known = self._verdicts.cases.get(case)
                    self._drop(trial, self._try(trial, example) if known is None else known)
            if trial.readers and name not in self._dropped:
                self._packed.add(name)
        return accepted and name not in self._dropped

    def _run(self, kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
        """A kernel may pass its cut-down examples, and raise for the model's own call."""
        try:
            return kernel.run(*args, **kwargs)
        except Exception as error:
            if not self._watching or _is_no_fault(error) or not (trial := self._trial_of(kernel)):
                raise
            fault = f"{kernel.target.name} (at the model's own sizes){_raised(error)}"
            self._verdicts.cases[self._in_this_model(trial)] = fault
            self._verdicts.save()
            raise StartupError(f"{fault}.", _AGAIN) from error

    def _in_this_model(self, trial: Trial) -> str:
        return f"{trial.operation.name} (start {self._verdicts.start})"

    def _try_exchanges(self) -> None:
        """In one order on all ranks, and within a case by their groups, so none waits in vain."""
        cases = self._verdicts.cases
        known = _from_all({key: cases.get(key[1]) for key in self._exchanges})
        for key in sorted({key for each in known for key in each}):
            (name, _), faults = key, [each[key] for each in known if key in each]
            trial = self._trials[name]
            self._drop(trial, next(filter(None, faults), None))
            if trial.operation.name in self._dropped or None not in faults:
                continue
            own = [self._try(trial, e) for _, e in sorted(self._exchanges.get(key, {}).items())]
            self._drop(trial, fault := next(filter(None, own), None))
            if not all_ranks_arrive(_PATIENCE if fault else None):
                raise StartupError(f"{fault}, and the other ranks are stuck in it.", _AGAIN)
            self._agree()

    def _try(self, trial: Trial, example: Example) -> str | None:
        """The fault, if there is one."""
        case, cases = _case(example), self._verdicts.cases
        try:
            fault = self._fault_in(trial, example)
        except Exception as error:
            if _is_no_fault(error):
                raise
            self._verdicts.conclusive = False  # So it is not used now, and is tried next time.
            return f"{case} could not be tried, as its example{_raised(error)}"
        if fault is not None:
            self._tried += 1
            cases[case] = cases.get(case) or (fault and case + fault)
        if fault:
            self._verdicts.save()
            self._require_a_working_card(cases[case])
        return cases.get(case)

    def _fault_in(self, trial: Trial, example: Example) -> str | None:
        """Empty if there is none, and None if no kernel takes it. Others' errors are raised."""
        reached: list[Kernel] = []

        def run(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
            reached.append(kernel)
            return kernel.run(*args, **kwargs)

        own = [k for k in self._kernels if k.target in _covered(trial)]
        noting = [attrs.evolve(kernel, run=partial(run, kernel)) for kernel in own]
        try:
            with prepared(example, self._device, noting) as work:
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

    def _drop(self, trial: Trial, fault: str | None) -> None:
        if fault:
            self._dropped.update({each.name: fault for each in _covered(trial)})

    def _agree(self) -> None:
        self._dropped.update(item for each in _from_all(self._dropped) for item in each.items())

    def _report(self) -> None:
        for fault in dict.fromkeys(self._dropped.values()):
            _log.warning(
                "A kernel failed its trial, so on every rank slower portable PyTorch runs %s: %s. "
                "Please report this line to Cairn, with the output of `cairn check` (%s). "
                "To try the kernel again, delete %s, on every host.",
                ", ".join(name for name, own in self._dropped.items() if own == fault),
                *(fault, self._verdicts.stack, self._verdicts.file),
            )


def _covered(trial: Trial) -> tuple[Operation[..., Any], ...]:
    return trial.operation, *trial.readers


def _is_no_fault(error: Exception) -> bool:
    return isinstance(error, StartupError) or "out of memory" in str(error)


def _raised(error: Exception) -> str:
    return f" raised {type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"


def _case(example: Example) -> str:
    return f"{example.operation} ({example.case})"


def _from_all(value: Any) -> list[Any]:
    return from_every_rank(value, get_world_group())
