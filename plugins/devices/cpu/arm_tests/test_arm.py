"""Every kernel's cases in each build for aarch64, and that the project installs there."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from cases import CASES
from qemu import PROCESSORS, EmulatedLibrary
from sampler import Sampler
from test_kernels import (  # noqa: F401
    kernels,
    test_a_kernel_gives_what_the_definition_does,
    test_every_kernel_has_a_case,
    test_sums_and_copies_equal_torchs,
    test_values_that_are_not_finite_give_indexes_in_range,
)

from vllm_cairn.kernels import install_kernels
from vllm_cairn_cpu import _testing
from vllm_cairn_cpu._kernels import kernels_of

ROOT = Path(__file__).parents[4]


@pytest.fixture(params=PROCESSORS)
def library(request):
    return _testing.load(request.param)


@pytest.mark.parametrize(
    ("build", "older", "case"),
    [
        ("dotprod", "a64fx", "int8_linear"),
        ("dotprod", "a64fx", "int4_linear"),
        ("i8mm", "neoverse-n1", "int8_linear"),
        ("i8mm", "neoverse-n1", "linear"),
    ],
)
def test_a_product_uses_the_extension_that_an_older_processor_lacks(folder, build, older, case):
    operation, make = CASES[case]
    install_kernels(kernels_of(EmulatedLibrary(folder, build, older)))
    arguments = make(Sampler(4))  # In bf16.
    with pytest.raises(ChildProcessError, match=f"-{signal.SIGILL:d}"):
        operation(*arguments)
    install_kernels([])


@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_everything_that_run_installs_has_a_wheel(python):
    def resolve(requirements, *options):
        command = ["uv", "pip", "compile", "-", "--python", sys.executable, "--no-header", *options]
        command += ["--python-platform", "aarch64-manylinux_2_34", "--python-version", python]
        text = subprocess.check_output(command, input="\n".join(requirements), cwd=ROOT, text=True)
        return re.findall(r"(?m)^[\w.-]+==\S+", text)

    pins = resolve(["-e .[all,testing]"], "--constraints", "constraints.txt", "--group", "dev")
    assert {"vllm", "torch"} <= {pin.split("==")[0] for pin in pins}
    # Apart, because Cairn's own packages are built from source.
    assert resolve(pins, "--no-deps", "--only-binary", ":all:") == pins
