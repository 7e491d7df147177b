"""For the tests of plugins whose operations have kernels here."""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm_cairn.kernels import install_kernels, kernel_calls
from vllm_cairn_cpu import _host
from vllm_cairn_cpu._kernels import kernels_of
from vllm_cairn_cpu._native import Library, library_path

IMPLEMENTATIONS = ("definition", *_host.instruction_sets())


def load(instruction_set: str) -> Library:
    """That build, with more threads than tasks divide among evenly."""
    return Library(library_path(instruction_set), threads=3)


@contextmanager
def running_only(implementation: str) -> Iterator[None]:
    """Assert that operations are called in this block, and that `implementation` ran them all."""
    native = implementation != "definition"
    install_kernels(kernels_of(load(implementation)) if native else [])
    try:
        yield
        runners = {name for calls in kernel_calls().values() for name in calls}
        assert runners == {"cpu" if native else "portable"}, kernel_calls()
    finally:
        install_kernels([])
