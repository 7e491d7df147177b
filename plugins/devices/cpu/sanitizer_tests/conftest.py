import os
from pathlib import Path

import pytest
import torch

from vllm_cairn_cpu import _testing
from vllm_cairn_cpu._kernels import _panels

if "SANITIZED_KERNELS" not in os.environ:
    raise pytest.UsageError("These tests need a build of their own: run `tox -e sanitizers`.")

# From here on, the operation tests of the other plugins run on that build too.
_LIBRARY = Path(os.environ["SANITIZED_KERNELS"])
_testing.IMPLEMENTATIONS = "definition", _LIBRARY.stem
_testing.library_path = lambda _: _LIBRARY
# The sanitizer sees the ends of what is on the heap, but not of a matrix inside a mapping.
_panels.allocate_weights = lambda size: torch.zeros(size, dtype=torch.uint8)


@pytest.fixture
def library_file():
    return _LIBRARY
