"""Which releases of vLLM Cairn runs on. It imports none, as their modules may have moved."""

import importlib_metadata
from packaging.requirements import Requirement

from vllm_cairn._compose.discovery import CORE
from vllm_cairn.errors import StartupError


def mismatch() -> StartupError | None:
    """What is wrong, if the installed vLLM is outside the range that core's metadata names."""
    declared = map(Requirement, importlib_metadata.requires(CORE) or ())
    supported = next(each.specifier for each in declared if each.name == "vllm")
    installed = importlib_metadata.version("vllm")
    if supported.contains(installed, prereleases=True):
        return None
    wanted = "vllm" + ",".join(sorted(map(str, supported), reverse=True))
    return StartupError(
        f"vLLM {installed} is installed, but {CORE} {importlib_metadata.version(CORE)} "
        f"supports {wanted}.",
        f"Install '{wanted}', or a Cairn that supports this vLLM. "
        "'cairn doctor --upstream' lists what has moved.",
    )
