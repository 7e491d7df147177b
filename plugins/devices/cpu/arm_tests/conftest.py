import functools
import os
from pathlib import Path

import pytest
from qemu import PROCESSORS, EmulatedLibrary, build

from vllm_cairn_cpu import _testing

if "ARM_BUILD" not in os.environ:
    raise pytest.UsageError("These tests need a build of their own: run `tox -e arm`.")

# From here on, the operation tests of the other plugins run on those builds too.
_FOLDER = Path(os.environ["ARM_BUILD"])
build(_FOLDER)
_testing.IMPLEMENTATIONS = "definition", *PROCESSORS
_testing.load = functools.cache(functools.partial(EmulatedLibrary, _FOLDER))


@pytest.fixture
def folder():
    return _FOLDER
