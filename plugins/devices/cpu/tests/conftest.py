import pytest

from vllm_cairn.kernels import install_kernels
from vllm_cairn_cpu import _testing
from vllm_cairn_cpu._kernels import kernels_of


@pytest.fixture(params=_testing.IMPLEMENTATIONS[1:])
def library(request):
    """Each build that this processor can run."""
    loaded = _testing.load(request.param)
    install_kernels(kernels_of(loaded))
    yield loaded
    install_kernels([])
