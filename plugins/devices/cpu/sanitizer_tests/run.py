"""Builds the kernels with the sanitizers, and runs pytest with their runtime preloaded.

Usage: run.py BUILD_FOLDER PYTEST_ARGUMENTS...
"""

import hashlib
import os
import platform
import runpy
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vllm_cairn_cpu._host import instruction_sets

_PLUGIN = Path(__file__).parents[1]
_COMPILER = shlex.split(os.environ.get("CXX", "c++"))
_SANITIZE = "-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


def build(folder: Path) -> Path:
    """The best instruction set, apart from the package: no engine could load this library."""
    name, usual = instruction_sets()[0], runpy.run_path(str(_PLUGIN / "hatch_build.py"))
    own = usual["_VARIANTS"].get(platform.machine(), {}).get(name, "")
    flags = usual["_FLAGS"], "-pthread", own, _SANITIZE
    command = [*_COMPILER, *shlex.split(" ".join([*flags, os.environ.get("CXXFLAGS", "")]))]
    headers = b"".join(header.read_bytes() for header in sorted(_PLUGIN.glob("csrc/*.h")))

    def compiled(unit: Path) -> Path:
        digest = hashlib.sha256(repr(command).encode() + headers + unit.read_bytes()).hexdigest()
        target = folder / f"{unit.stem}-{digest[:16]}.o"
        if not target.exists():
            subprocess.run([*command, "-c", unit, "-o", target.with_suffix(".tmp")], check=True)
            target.with_suffix(".tmp").replace(target)
        return target

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        objects = list(threads.map(compiled, sorted(_PLUGIN.glob("csrc/*.cpp"))))
    library = folder / f"{name}.so"
    subprocess.run([*command, *objects, "-o", library], check=True)
    return library


def runtime(name: str) -> str:
    path = subprocess.check_output([*_COMPILER, f"-print-file-name={name}"], text=True).strip()
    if not Path(path).is_file():
        sys.exit(f"The compiler has no {name}. Name GCC in CXX, and install its sanitizers.")
    return path


if __name__ == "__main__":
    settings = {
        # The sanitizer wraps `throw`, so it must find the C++ library at start-up.
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "SANITIZED_KERNELS": str(build(Path(sys.argv[1]).resolve())),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    # A report ends the process, and would be lost if pytest captured the file descriptors.
    options = "--capture=sys", "-o", f"pythonpath={shlex.quote(str(Path(__file__).parent))}"
    pytest = [sys.executable, "-m", "pytest", *options, *sys.argv[2:]]
    os.execve(sys.executable, pytest, os.environ | settings)
