"""Compiles the kernels, once for each instruction set, when the package is built."""

import fcntl
import hashlib
import os
import shlex
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_FLAGS = "-std=c++17 -O3 -ffp-contract=fast -fno-math-errno -fvisibility=hidden -fPIC -shared"
_AVX2 = "-mavx2 -mfma -mf16c"
_DOTPROD = "-march=armv8.2-a+dotprod"
# Each is a library of its own, so that no inline function is shared between instruction sets.
_VARIANTS = {
    "x86_64": {"avx2": _AVX2, "avx512": f"{_AVX2} -mavx512f -mavx512bw -mavx512vl -mavx512dq"},
    "aarch64": {"dotprod": _DOTPROD, "i8mm": f"{_DOTPROD}+i8mm+bf16"},
}


class CompileKernels(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        variants = {"portable": ""} | _VARIANTS.get(platform.removeprefix("linux_"), {})
        (folder := Path(self.root, "src", "vllm_cairn_cpu", "_lib")).mkdir(exist_ok=True)
        with (folder / "lock").open("w") as lock, ThreadPoolExecutor() as threads:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Another build of this tree may be under way.
            list(threads.map(self._compile, variants, variants.values()))
        # Loaded through ctypes, and linked against neither Python nor torch.
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def _compile(self, name: str, flags: str) -> None:
        sources = sorted(Path(self.root, "csrc").iterdir())
        library = Path(self.root, "src", "vllm_cairn_cpu", "_lib", f"{name}.so")
        compiler, extra = os.environ.get("CXX", "c++"), os.environ.get("CXXFLAGS", "")
        command = shlex.split(f"{compiler} {_FLAGS} -pthread {flags} {extra}")

        inputs = repr(command).encode() + b"".join(source.read_bytes() for source in sources)
        stamp = library.with_suffix(".sha256")

        def digests() -> str:
            """The device checks the first before it loads the library."""
            return " ".join(hashlib.sha256(x).hexdigest() for x in (library.read_bytes(), inputs))

        if library.exists() and stamp.exists() and stamp.read_text() == digests():
            return
        # Under another name first: a running engine may have the old library mapped.
        fresh = library.with_suffix(".tmp")
        try:
            units = [source for source in sources if source.suffix == ".cpp"]
            subprocess.run([*command, *units, "-o", fresh], check=True)
        except FileNotFoundError:
            raise RuntimeError(
                f"vllm-cairn-cpu needs a C++17 compiler, and '{compiler}' was not found. "
                "Install g++ or clang++, or name one in CXX."
            ) from None
        fresh.replace(library)
        stamp.write_text(digests())
