"""The wheel for aarch64, and its kernels under qemu-user. Python and torch stay native."""

import ctypes
import mmap
import os
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import torch

from vllm_cairn_cpu._native import intact

COMPILER = "aarch64-linux-gnu-g++"
# The least of qemu's processors that has each build's extensions, and no later ones if it can.
PROCESSORS = {"portable": "cortex-a53", "dotprod": "neoverse-n1", "i8mm": "max,sve=off"}
_PLUGIN = Path(__file__).parents[1]
_SHARED, _ARGUMENTS = 4 << 30, 4096


def build(folder):
    """From a copy, which keeps its libraries for the next run."""
    source = folder / "source"
    shutil.rmtree(source / "csrc", ignore_errors=True)
    shutil.copytree(_PLUGIN, source, ignore=shutil.ignore_patterns("_lib"), dirs_exist_ok=True)
    cross = os.environ | {"CXX": COMPILER, "_PYTHON_HOST_PLATFORM": "linux-aarch64"}
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder / "dist"]
    shutil.rmtree(folder / "dist", ignore_errors=True)
    subprocess.run(command, cwd=source, env=cross, check=True)
    (wheel,) = folder.glob("dist/*-py3-none-linux_aarch64.whl")
    with zipfile.ZipFile(wheel) as files:
        files.extractall(folder / "wheel")
    runner = _PLUGIN / "arm_tests/runner.cpp"
    subprocess.run([COMPILER, runner, "-ldl", "-o", folder / "runner"], check=True)


class EmulatedLibrary:
    """Stands for a Library. A launch copies its tensors' storages to the runner, and back."""

    def __init__(self, folder, name, processor=None):
        self._kernels = set()
        descriptor = os.memfd_create("kernels")
        os.ftruncate(descriptor, _SHARED)
        self._memory = mmap.mmap(descriptor, _SHARED)
        self._here = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        libc = subprocess.check_output([COMPILER, "-print-file-name=libc.so.6"], text=True)
        library = intact(folder / "wheel/vllm_cairn_cpu/_lib" / f"{name}.so")
        command = ["qemu-aarch64", "-cpu", processor or PROCESSORS[name]]
        command += ["-L", Path(libc.strip()).resolve().parents[1], folder / "runner", library]
        self.runner = subprocess.Popen(
            [*command, "3", str(descriptor), str(_SHARED)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[descriptor],
            cwd=folder,  # For the core file of an illegal instruction.
            text=True,
        )
        os.close(descriptor)
        self._there, self.lanes = self._answer()

    def launch(self, name, *fields):
        storages = [each.untyped_storage() for each in fields if isinstance(each, torch.Tensor)]
        spans = _joined((each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages)
        places, end = [], _ARGUMENTS
        for start, stop in spans:
            places.append(end + (start - end) % 64)  # As well or as badly aligned as it was.
            end = places[-1] + stop - start
        assert end <= _SHARED

        def moved(address):
            found = zip(spans, places, strict=True)
            shifts = (place - start for (start, stop), place in found if start <= address <= stop)
            return address and self._there + address + next(shifts)

        values = [moved(f.data_ptr()) if isinstance(f, torch.Tensor) else f or 0 for f in fields]
        layout = struct.Struct("".join("d" if isinstance(f, float) else "q" for f in fields))
        layout.pack_into(self._memory, 0, *values)
        for (start, stop), place in zip(spans, places, strict=True):
            ctypes.memmove(self._here + place, start, stop - start)
        print(name, file=self.runner.stdin, flush=True)
        assert self._answer() == [layout.size]
        for (start, stop), place in zip(spans, places, strict=True):
            ctypes.memmove(start, self._here + place, stop - start)
        self._kernels.add(name)

    def _answer(self):
        if line := self.runner.stdout.readline():
            return [int(word) for word in line.split()]
        raise ChildProcessError(f"The runner ended with {self.runner.wait()}.")


def _joined(spans):
    """Two storages may lie over the same memory."""
    joined = []
    for start, stop in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([start, stop])
    return joined
