"""What ./run installs with on a host with an Ascend card: the CPU build of torch, and Huawei's.

The arguments are those of `uv pip install` on any other host. This runs in the project's
environment while that may have only uv, so it needs nothing but the standard library.
"""

import os
import re
import subprocess
import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path

# Their default builds link against a CUDA torch. vLLM serves most text models without them.
COMPANIONS = "torchaudio", "torchcodec", "torchvision"
# xgrammar asks for triton, which torch_npu would take for Huawei's fork of it.
EXCLUDED = *COMPANIONS, "triton"
TRITON = "pybind11", "triton-ascend"
_CUDA_ONLY = re.compile(r"triton|(nvidia|cuda)[-_].*")
_SOURCE = "CAIRN_TORCH_WHEELS"


def cpu_build(name: str) -> str:
    constraints = (Path(__file__).parents[1] / "constraints.txt").read_text()
    (pin,) = re.findall(rf"(?m)^{name}==[\w.]+", constraints)
    return f"{pin}+cpu"


def additions(excludes: Path) -> list[str]:
    """For the main install. No default index has this torch, so it cannot be replaced."""
    return ["--editable", ".[npu]", "--excludes", str(excludes), cpu_build("torch")]


def _uv_pip(verb: str, *arguments: str) -> list[str]:
    # Without byte code, an engine takes three times as long to start.
    compiling = ["--compile-bytecode"] * (verb == "install")
    uv = str(Path(sys.prefix, "bin/uv"))
    return [uv, "pip", verb, "--quiet", "--python", sys.prefix, *compiling, *arguments]


def _install_cpu_build(name: str) -> str | None:
    """Returns uv's complaint if it fails. A build that is already in place needs no source."""
    source = os.environ.get(_SOURCE, "")
    listing = ["--no-index", "--find-links", source]
    if "://" in source:  # Some mirrors are an index, and some a single page of files.
        ways = [["--index", source], listing]
    else:
        ways = [listing if source else ["--torch-backend", "cpu"]]
    complaints = []
    for way in ways:
        command = _uv_pip("install", "--no-deps", *way, cpu_build(name))
        attempt = subprocess.run(command, stderr=subprocess.PIPE, text=True)
        if attempt.returncode == 0:
            return None
        complaints.append(attempt.stderr.rstrip())
    return complaints[0]


def _remedy(*names: str) -> str:
    return (
        f"Set {_SOURCE} to a mirror of PyTorch's CPU index, or to a folder, that has wheels of "
        f"{', '.join(map(cpu_build, names))} for Python {sysconfig.get_python_version()} on "
        f"{os.uname().machine}. See docs/installing.md."
    )


def main() -> int:
    if complaint := _install_cpu_build("torch"):
        where = _SOURCE if os.environ.get(_SOURCE) else "PyTorch's index"
        cause = f"Ascend needs the CPU build of torch, and it could not be installed from {where}."
        sys.exit(f"{complaint}\nrun: {cause} {_remedy('torch', *COMPANIONS)}")
    # From here on the environment is Ascend's, and ./run knows it by this file.
    excludes = Path(sys.prefix, "ascend")
    excludes.write_text("\n".join(EXCLUDED))
    Path(sys.prefix, "fingerprint").unlink(missing_ok=True)

    missing = [name for name in COMPANIONS if _install_cpu_build(name)]
    site = sysconfig.get_path("purelib")
    installed = [package.name for package in distributions(path=[site])]
    if unfit := [name for name in installed if name in missing or _CUDA_ONLY.fullmatch(name)]:
        subprocess.run(_uv_pip("uninstall", *unfit), check=True)
    # vLLM logs a traceback at each start if this name is absent.
    Path(site, "torchcodec").mkdir(exist_ok=True)
    if missing:
        print(
            f"run: going on without {', '.join(missing)}, of which no CPU build could be "
            "installed. Qwen3.5 needs torchvision, and images, audio and video may need each. "
            f"{_remedy(*missing)} Then delete .venv/fingerprint to try again."
        )
    if status := subprocess.call(_uv_pip("install", *sys.argv[1:], *additions(excludes))):
        return status
    # Apart, since it is optional. It is a whole Triton, and the one that it asks for stays out.
    limits = "--constraints", "constraints.txt", "--excludes", str(excludes)
    if subprocess.call(_uv_pip("install", *limits, *TRITON)):
        print("run: going on without Triton-Ascend, so some models will be slower.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
