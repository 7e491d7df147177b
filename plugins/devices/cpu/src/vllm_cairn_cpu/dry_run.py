"""What a plan for this machine needs of the device."""

from vllm_cairn_cpu._host import available_memory
from vllm_cairn_cpu._native import Library

__all__ = ["available_memory", "skip_kernels"]


def skip_kernels() -> None:
    """From now on, this process's kernels check their arguments but compute nothing."""
    Library.is_dry = True
