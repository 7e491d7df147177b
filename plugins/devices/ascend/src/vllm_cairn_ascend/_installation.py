"""Whether this host can run torch_npu, found out without importing it or torch."""

import ctypes
import functools
import importlib
import os
import re
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from vllm_cairn import Finding, StartupError

_ROOT = Path("/")
_CANN_LIBRARIES = (
    "libascendcl.so",
    "libhccl.so",
    "libacl_op_compiler.so",
    "libge_runner.so",
    "libgraph.so",
)
_GET_CANN = (
    "Install the CANN toolkit and its kernels, and run `source set_env.sh` from its folder "
    "(usually /usr/local/Ascend/cann or /usr/local/Ascend/ascend-toolkit) in this shell."
)


def cards() -> list[int]:
    """The physical ids of the cards that this host or container has."""
    matches = (re.fullmatch(r"davinci(\d+)", node.name) for node in _ROOT.glob("dev/davinci*"))
    return sorted(int(match[1]) for match in matches if match)


def problems() -> list[Finding]:
    """What would make `import torch_npu` fail or abort."""
    return [finding for finding in _software() if finding.remedy]


def hide_unused_torch_npu() -> None:
    """transformers imports torch_npu wherever it is installed, and dies if it is broken."""
    if "torch_npu" in sys.modules or find_spec("torch_npu") is None:
        return
    chosen = os.environ.get("CAIRN_DEVICE") or ("ascend" if cards() else None)
    if chosen != "ascend" or problems():
        sys.modules["torch_npu"] = None  # type: ignore[assignment]


def import_torch_npu() -> None:
    if found := problems():
        causes = "; ".join(f"{problem.subject}: {problem.found}" for problem in found)
        remedies = " ".join(problem.remedy or "" for problem in found)
        raise StartupError(
            f"The Ascend device cannot be used ({causes}).",
            f"{remedies} `cairn doctor` shows the details, and CAIRN_DEVICE=cpu uses the CPU.",
        )
    if failure := _import_failure():
        raise StartupError(
            f"torch_npu failed to import: {failure}.",
            "Install the CANN release that this torch_npu is made for, or set CAIRN_DEVICE=cpu.",
        )


@functools.cache
def _import_failure() -> str | None:
    """Tried once: an import that failed halfway would fail differently the next time."""
    try:
        importlib.import_module("torch_npu")
    except Exception as error:
        sys.modules["torch_npu"] = None  # type: ignore[assignment]
        return " ".join(str(error).split()).rstrip(".")
    return None


def findings() -> list[Finding]:
    ids = cards()
    if not ids and os.environ.get("CAIRN_DEVICE") != "ascend" and not _version("torch-npu"):
        return [Finding("Ascend", "no card")]
    return [_cards(ids), _driver(), *_software()]


def _cards(ids: list[int]) -> Finding:
    if not ids:
        remedy = "Install the driver. In a container, pass the /dev/davinci* devices in."
        return Finding("Ascend cards", "none in /dev", remedy)
    found = ", ".join(map(str, ids))
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if visible is None:
        return Finding("Ascend cards", found)
    found = f"{found}; ASCEND_RT_VISIBLE_DEVICES={visible}"
    if re.fullmatch(r"\d+(,\d+)*", visible):
        return Finding("Ascend cards", found)
    return Finding("Ascend cards", found, "Set the variable to card numbers, such as 0,1.")


def _driver() -> Finding:
    if version := _version_in(_ROOT / "usr/local/Ascend/driver/version.info"):
        return Finding("Ascend driver", version)
    return Finding("Ascend driver", "version unknown: no /usr/local/Ascend/driver/version.info")


def _software() -> list[Finding]:
    return [_torch_build(), _torch_npu(), _cann()]


def _torch_build() -> Finding:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return Finding("torch build", "not installed", "Install the CPU build of torch.")
    for library, build in ("libc10_cuda.so", "CUDA"), ("libc10_hip.so", "ROCm"):
        if (Path(spec.origin).parent / "lib" / library).exists():
            return Finding(
                "torch build",
                f"a {build} build, in which torch_npu aborts",
                "Reinstall torch, torchvision, torchaudio and torchcodec as their CPU builds. "
                "In a clone of Cairn, ./run does that on a host with a card.",
            )
    return Finding("torch build", "CPU")


def _torch_npu() -> Finding:
    version, torch = _version("torch-npu"), _version("torch")
    series = ".".join(torch.split(".")[:2])
    remedy = f"Install torch-npu=={series}.*." if torch else "Install torch-npu."
    if not version:
        return Finding("torch_npu", "not installed", remedy)
    if not version.startswith(f"{series}."):
        return Finding("torch_npu", f"{version}, which is not made for torch {torch}", remedy)
    return Finding("torch_npu", version)


def _cann() -> Finding:
    try:
        for library in _CANN_LIBRARIES:
            ctypes.CDLL(library, os.RTLD_LAZY)
    except OSError as error:
        return Finding("CANN", f"does not load: {error}", _GET_CANN)
    home = os.environ.get("ASCEND_HOME_PATH")
    if not home:
        return Finding("CANN", "ASCEND_HOME_PATH is not set", _GET_CANN)
    records = sorted(Path(home).glob("*/ascend_*_install.info"))
    return Finding("CANN", f"{_version_in(*records) or 'version unknown'} in {home}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def _version_in(*files: Path) -> str | None:
    for file in filter(lambda each: os.access(each, os.R_OK), files):
        if match := re.search(r"(?im)^version=(\S+)", file.read_text(errors="replace")):
            return match[1]
    return None
