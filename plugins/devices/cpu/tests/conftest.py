import pytest

from vllm_cairn.kernels import install_kernels
from vllm_cairn_cpu import _host
from vllm_cairn_cpu._kernels import kernels_of
from vllm_cairn_cpu._native import Library, library_path


@pytest.fixture(params=_host.instruction_sets())
def library(request):
    """Each build that this processor can run, with more threads than tasks divide among evenly."""
    loaded = Library(library_path(request.param), threads=3)
    install_kernels(kernels_of(loaded))
    yield loaded
    install_kernels([])
