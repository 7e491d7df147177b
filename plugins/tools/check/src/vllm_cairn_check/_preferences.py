"""Preferring one provider of an operation to the others, as `cairn check` advises."""

from collections.abc import Iterable, Mapping, Sequence

import attrs

from vllm_cairn import StartupError
from vllm_cairn.errors import suggest
from vllm_cairn.kernels import Kernel
from vllm_cairn.services import Service
from vllm_cairn.settings import Settings

PORTABLE = "portable"
_FIRST = 10**6


def preferring(
    kernels: Iterable[Kernel], wishes: Mapping[str, str], settings: Settings
) -> list[Kernel]:
    """`wishes` has a provider by operation. The others still get the calls that it declines."""
    together = packed(settings)
    wishes = {each: wish for name, wish in wishes.items() for each in together.get(name, [name])}
    return [
        attrs.evolve(kernel, priority=_FIRST) if wish == kernel.name else kernel
        for kernel in kernels
        if (wish := wishes.get(kernel.target.name)) != PORTABLE
    ]


def packed(settings: Settings) -> dict[str, list[str]]:
    """For each operation that packs weights or reads those, all that must have one provider."""
    trials = (trial for _, trial in settings.plugins.offers("cairn_trials") if trial.readers)
    groups = ([each.name for each in (trial.operation, *trial.readers)] for trial in trials)
    return {name: group for group in groups for name in group}


class Preferences(Service):
    order = -1000  # A trial must see what will run.

    def __init__(self, settings: Settings, wishes: Mapping[str, str]) -> None:
        self._settings, self._wishes = settings, wishes

    def screen(self, kernels: Sequence[Kernel]) -> Sequence[Kernel]:
        for operation, wish in self._wishes.items():
            providers = {kernel.name for kernel in kernels if kernel.target.name == operation}
            if not providers:
                raise StartupError(
                    f"preferred_kernels names '{operation}', for which this device has no kernel.",
                    suggest(operation, {kernel.target.name for kernel in kernels}),
                )
            if operation not in packed(self._settings):
                providers.add(PORTABLE)
            if str(wish) not in providers:
                raise StartupError(
                    f"preferred_kernels asks for '{wish}' to run {operation}, which it cannot.",
                    f"Name one of {', '.join(sorted(providers))}.",
                )
        return preferring(kernels, self._wishes, self._settings)
