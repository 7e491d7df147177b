"""Calling the compiled kernels."""

from __future__ import annotations

import atexit
import ctypes
import hashlib
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

# The numbers are those of Type in simd.h.
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

Field = torch.Tensor | int | float | None
Observer = Callable[[int, bytes, Sequence[Field]], None]


def library_path(instruction_set: str) -> Path:
    return Path(__file__).parent / "_lib" / f"{instruction_set}.so"


def intact(library: Path) -> Path:
    """`library`, or an `OSError` if it is not as it was built. Loading it might end in a signal."""
    digest = hashlib.sha256(library.read_bytes()).hexdigest().encode()
    if not library.with_suffix(".sha256").read_bytes().startswith(digest):
        raise OSError(f"{library} is damaged")
    return library


def heads(x: torch.Tensor) -> tuple[Field, ...]:
    """The fields of a Heads."""
    return x, x.stride(0), x.stride(1)


def query_rows(starts: torch.Tensor, tokens: int) -> tuple[Field, ...]:
    """The fields of a QueryRows."""
    return starts, starts.shape[0] - 1, tokens


def block_table(table: torch.Tensor, blocks: int) -> tuple[Field, ...]:
    """The fields of a BlockTable."""
    return table, table.stride(0), *table.shape, blocks


class Library:
    """One build of the kernels."""

    observer: Observer | None = None
    """While a graph is captured, gets each kernel's address, packed arguments and fields."""

    is_dry = False
    """Whether the kernels are left out, so that their results hold nothing."""

    may_work_aside = False
    """Whether a graph's launch may return once a helper thread has been left to finish it."""

    # The threads belong to the process, so one engine must wait for another's program too.
    _unfinished: ClassVar[tuple[Library, object] | None] = None

    def __init__(self, path: Path, threads: int) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.cairn_set_threads(threads)
        self._library.cairn_replay.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64
        atexit.register(self.join)  # Before the interpreter frees what a replay reads.
        self._kernels: dict[str, tuple[Any, struct.Struct]] = {}
        self.lanes = self._constant("cairn_lanes")

    def launch(self, name: str, *fields: Field) -> None:
        """Run a kernel. `fields` are those of its C++ struct, with a tensor for each pointer."""
        kernel, layout = self._kernels.get(name) or self._look_up(name, fields)
        # Most fields are integers, and isinstance() is slow to find that they are not tensors.
        arguments = layout.pack(
            *[
                f if type(f) is int else f.data_ptr() if isinstance(f, torch.Tensor) else f or 0
                for f in fields
            ]
        )
        if self._unfinished:
            self.join()
        if not self.is_dry:
            kernel(arguments)
        if self.observer:
            self.observer(ctypes.cast(kernel, ctypes.c_void_p).value or 0, arguments, fields)

    def program(self, calls: Sequence[tuple[int, bytes]]) -> Callable[..., None]:
        """A function that makes all the observed `calls` without returning to Python.

        Given the owner of their memory, it leaves them to a helper thread, until `join`.
        """
        arguments = [ctypes.create_string_buffer(packed) for _, packed in calls]
        table = (ctypes.c_void_p * (2 * len(calls)))()
        table[0::2] = [kernel for kernel, _ in calls]
        table[1::2] = [ctypes.addressof(buffer) for buffer in arguments]

        def run(owner: object = None) -> None:
            self.join()
            if not self.is_dry:
                Library._unfinished = None if owner is None else (self, owner)
                self._library.cairn_replay(table, len(arguments), owner is not None)

        return run

    def join(self) -> None:
        """Finish the program that was left to a helper thread, if there is one."""
        if unfinished := self._unfinished:
            unfinished[0]._library.cairn_join()
            Library._unfinished = None

    def _look_up(self, name: str, fields: Sequence[Field]) -> tuple[Any, struct.Struct]:
        layout = struct.Struct("".join("d" if isinstance(f, float) else "q" for f in fields))
        if layout.size != self._constant(f"cairn_{name}_bytes"):
            raise RuntimeError(
                f"The compiled kernel '{name}' does not match its caller. Reinstall vllm-cairn-cpu."
            )
        kernel = self._library[f"cairn_{name}"]
        kernel.argtypes, kernel.restype = [ctypes.c_char_p], None
        self._kernels[name] = kernel, layout
        return kernel, layout

    def _constant(self, name: str) -> int:
        return ctypes.c_int64.in_dll(self._library, name).value
