"""Installs torch's CPU build, and packages over it, into an environment.

./run uses this while its environment may have only uv, so it needs only the standard library.
"""

import os
import re
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

# Their default builds link against a CUDA torch. vLLM serves most text models without them.
COMPANIONS = "torchaudio", "torchcodec", "torchvision"
TRITON_ASCEND = "pybind11", "triton-ascend"
TORCH_SOURCE = "CAIRN_TORCH_WHEELS"
_CUDA_ONLY = re.compile(r"triton|(nvidia|cuda)[-_].*")


class InstallError(Exception):
    """Its message names the cause and the remedy."""


def site_packages(environment: Path) -> Path:
    """Of an environment that this Python made."""
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))


@dataclass(frozen=True)
class Stack:
    program: str
    """The name that messages begin with."""
    uv: str
    environment: Path
    constraints: Path
    excludes: Path
    """Lists the packages that stay out, whoever requires them."""

    def say(self, message: str) -> None:
        print(f"{self.program}: {message}", file=sys.stderr, flush=True)

    def installed(self) -> list[str]:
        return [each.name for each in distributions(path=[str(site_packages(self.environment))])]

    def cpu_build(self, name: str) -> str:
        """As a requirement. No default index has such a build, so nothing can replace it."""
        (pin,) = re.findall(rf"(?m)^{name}==[\w.]+", self.constraints.read_text())
        return f"{pin}+cpu"

    def install_cpu_torch(self, needed_by: str) -> None:
        """If this fails, it leaves the packages as they were."""
        if complaint := self._install_cpu_build("torch"):
            print(complaint, file=sys.stderr)
            where = TORCH_SOURCE if os.environ.get(TORCH_SOURCE) else "PyTorch's index"
            raise InstallError(
                f"{needed_by} needs the CPU build of torch, and it could not be installed from "
                f"{where}. {self._remedy('torch', *COMPANIONS)}"
            )

    def install_cpu_companions(self, to_retry: str) -> None:
        """Also removes what only a CUDA build of torch can use."""
        missing = [name for name in COMPANIONS if self._install_cpu_build(name)]
        if unfit := [n for n in self.installed() if n in missing or _CUDA_ONLY.fullmatch(n)]:
            self._uv_pip("uninstall", *unfit).check_returncode()
        # vLLM logs a traceback at each start if this name is absent.
        (site_packages(self.environment) / "torchcodec").mkdir(exist_ok=True)
        if missing:
            self.say(
                f"going on without {', '.join(missing)}, of which no CPU build could be "
                "installed. Qwen3.5 needs torchvision, and images, audio and video may need each. "
                f"{self._remedy(*missing)} Then {to_retry}."
            )

    def install(self, *arguments: str) -> None:
        limits = "--constraints", str(self.constraints), "--excludes", str(self.excludes)
        if self._uv_pip("install", *limits, *arguments).returncode:
            raise InstallError("uv could not install the packages. Its message above says why.")

    def install_triton_ascend(self) -> None:
        """It is a whole Triton, so `excludes` must keep out the one that it asks for."""
        try:
            self.install(*TRITON_ASCEND)
        except InstallError:
            self.say("going on without Triton-Ascend, so some models will be slower.")

    def _uv_pip(
        self, verb: str, *arguments: str, stderr: int | None = None
    ) -> subprocess.CompletedProcess[str]:
        command = [self.uv, "pip", verb, "--quiet", "--python", str(self.environment), *arguments]
        # Without byte code, an engine takes three times as long to start.
        variables = {"UV_COMPILE_BYTECODE": "1", **os.environ}
        return subprocess.run(command, env=variables, stderr=stderr, text=True)

    def _install_cpu_build(self, name: str) -> str | None:
        """Returns uv's complaint if it fails. A build that is already in place needs no source."""
        source = os.environ.get(TORCH_SOURCE, "")
        listing = ["--no-index", "--find-links", source]
        if "://" in source:  # Some mirrors are an index, and some a single page of files.
            ways = [["--index", source], listing]
        else:
            ways = [listing if source else ["--torch-backend", "cpu"]]
        complaints = []
        for way in ways:
            arguments = "--no-deps", *way, self.cpu_build(name)
            attempt = self._uv_pip("install", *arguments, stderr=subprocess.PIPE)
            if attempt.returncode == 0:
                return None
            complaints.append(attempt.stderr.rstrip() or f"uv ended with {attempt.returncode}.")
        return complaints[0]

    def _remedy(self, *names: str) -> str:
        return (
            f"Set {TORCH_SOURCE} to a mirror of PyTorch's CPU index, or to a folder, that has "
            f"wheels of {', '.join(map(self.cpu_build, names))} for Python "
            f"{sysconfig.get_python_version()} on {os.uname().machine}. See docs/installing.md."
        )
