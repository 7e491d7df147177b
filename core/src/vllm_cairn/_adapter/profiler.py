"""vLLM's /start_profile and /stop_profile, on the device's profiler."""

from typing import Any

from vllm.profiler.wrapper import WorkerProfiler

from vllm_cairn.device import Device


class Profiler(WorkerProfiler):
    """The base class counts the steps of `delay_iterations` and `max_iterations`."""

    def __init__(self, device: Device, rank: int) -> None:
        self._config = device.settings.vllm_config.profiler_config
        super().__init__(self._config)
        self._device = device
        self._rank = rank

    def begin(self, prefix: str | None, limits: dict[str, Any]) -> None:
        if self._config.profiler is None:
            raise ValueError(
                "Profiling is off. Start with "
                """--profiler-config '{"profiler": "torch", "torch_profiler_dir": "FOLDER"}'."""
            )
        if limits.pop("profiler_kwargs", None):
            raise ValueError("Cairn's profiler takes no profiler_kwargs. Leave them out.")
        self._name = "_".join(filter(None, (prefix, f"rank{self._rank}")))
        self.start(**limits)

    def _start(self) -> None:
        self._finish = self._device.start_profile(self._name)

    def _stop(self) -> None:
        self._finish()
