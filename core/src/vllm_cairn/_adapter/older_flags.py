"""Command lines that earlier releases of vLLM took, and that published recipes still have."""

import argparse
import logging
from typing import Any

_log = logging.getLogger("vllm.cairn")

_TASKS = {
    "auto": ("auto", "auto"),
    "generate": ("generate", "auto"),
    "transcription": ("generate", "auto"),
    "embed": ("pooling", "embed"),
    "classify": ("pooling", "classify"),
    "score": ("pooling", "auto"),
    "reward": ("pooling", "auto"),
}
_RANKS = "data_parallel_rank", "data_parallel_start_rank"
_THREADS = "enable_multithread_load"


def add_to(parser: argparse.ArgumentParser) -> None:
    declared = {action.dest: action for action in parser._actions}
    group = parser.add_argument_group("Cairn", conflict_handler="resolve")
    if "task" not in declared:
        text = "The older name for --runner and --convert."
        group.add_argument(
            "--task", action=_Task, choices=_TASKS, default=argparse.SUPPRESS, help=text
        )
    actions = {
        **dict.fromkeys(("data_parallel_size", *_RANKS), _Ranks),
        **dict.fromkeys(("model_loader_extra_config", "safetensors_load_strategy"), _Loading),
        "hf_overrides": _Overrides,
    }
    for name, action in actions.items():
        own = declared[name]
        kept = {key: getattr(own, key) for key in ("type", "default", "choices", "metavar", "help")}
        group.add_argument(*own.option_strings, action=action, **kept)


class _Flag(argparse.Action):
    """argparse has no call after the last flag, so each settles what has been given so far."""

    def __call__(self, _: Any, flags: Any, value: Any, option_string: str | None = None) -> None:
        setattr(flags, self.dest, value)
        self.settle(flags)

    def settle(self, flags: Any) -> None:
        raise NotImplementedError


class _Task(_Flag):
    def settle(self, flags: Any) -> None:
        task = vars(flags).pop("task")
        meant = zip(("runner", "convert"), _TASKS[task], strict=True)
        vars(flags).update((name, value) for name, value in meant if value != "auto")
        _log.warning("--task %s is now --runner %s --convert %s.", task, *_TASKS[task])


class _Ranks(_Flag):
    """The only engine may be called rank 0, which vLLM takes for one of several."""

    def settle(self, flags: Any) -> None:
        zeros = vars(flags).pop("zero_ranks", set()) - {self.dest}
        zeros |= {name for name in _RANKS if getattr(flags, name) == 0}
        is_alone = flags.data_parallel_size == 1
        vars(flags).update(dict.fromkeys(zeros, None if is_alone else 0))
        if is_alone and zeros:
            flags.zero_ranks = zeros  # The size may yet follow.


class _Loading(_Flag):
    def settle(self, flags: Any) -> None:
        extra = flags.model_loader_extra_config
        if not isinstance(extra, dict):
            return
        if extra.get(_THREADS) in ("true", "false"):
            extra[_THREADS] = extra[_THREADS] == "true"
        if extra.get(_THREADS) is True and flags.safetensors_load_strategy == "prefetch":
            flags.safetensors_load_strategy = None
            _log.warning(
                "--safetensors-load-strategy prefetch has no effect: %s reads ahead itself.",
                _THREADS,
            )


class _Overrides(_Flag):
    """vLLM no longer lengthens the context for YaRN, since a checkpoint with it has done that."""

    def settle(self, flags: Any) -> None:
        given = flags.hf_overrides
        rope = isinstance(given, dict) and given.get("rope_parameters")
        if not isinstance(rope, dict) or rope.get("rope_type") != "yarn":
            return
        sizes: list[Any] = [rope.get("factor"), rope.get("original_max_position_embeddings")]
        if all(isinstance(size, int | float) for size in sizes):
            given.setdefault("max_position_embeddings", int(sizes[0] * sizes[1]))
