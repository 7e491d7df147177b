"""Which kernel gets a call, among those of several plugins."""

import attrs
import pytest
import torch

from vllm_cairn import StartupError, ops, startup
from vllm_cairn.kernels import Operation, kernel_calls, other_kernels
from vllm_cairn_testkit.devices import plain_device


@Operation
def rms_norm(x):
    return x + 1


@pytest.fixture
def kernels(install_plugin):
    """kernels(a="Kernel(...)", ...) installs such plugins, and returns what a worker would use."""

    def of_plugins(**sources):
        for name, source in sources.items():
            head = "from vllm_cairn.kernels import Kernel\n@hookimpl\ndef cairn_kernels(): return "
            install_plugin(name, f"{head}[{source}]")
        device = plain_device(1, 1, 1)
        device.settings = attrs.evolve(device.settings, plugins=startup.compose(",".join(sources)))
        return startup.kernels_of(device)

    return of_plugins


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_the_highest_priority_that_accepts_runs(kernels, names):
    wide = "Kernel('rms_norm', 'wide', lambda *_: 2, lambda x, *_: len(x) > 2, priority=1)"
    other = "Kernel('rms_norm', 'other', lambda *_: 1, lambda x, *_: len(x) > 1)"
    with other_kernels(kernels(**dict(zip(names, (wide, other), strict=True)))):
        assert ops.rms_norm(torch.full((1,), -3.0), None, 0) == -1
        assert [ops.rms_norm(torch.ones(n), None, 0) for n in (2, 3)] == [1, 2]
        assert kernel_calls() == {"rms_norm": {"portable": 1, "other": 1, "wide": 1}}


def test_a_plugins_operation_does_not_get_the_kernel_of_its_namesake(kernels):
    with other_kernels(kernels(a="Kernel('rms_norm', 'a', lambda *_: 0)")):
        assert (rms_norm(1), ops.rms_norm(None, None, 0)) == (2, 0)


def test_a_tie_names_both_packages(kernels):
    linear = "Kernel('linear', 'mine', print, priority=3)"
    tie = "vllm-cairn-a and vllm-cairn-b both provide kernels for 'linear' with priority 3"
    with pytest.raises(StartupError, match=tie):
        kernels(b=linear, a=linear)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("lineer", "Did you mean 'linear'"),
        ("vllm_cairn.opps:linear", "no operation 'vllm_cairn.opps:linear'"),
        ("vllm_cairn.opps.x:linear", "no operation"),
        ("own", r"Did you mean 'plugin_\w+:own'.*module:function"),
    ],
)
def test_a_misspelt_operation_names_the_package(kernels, name, remedy):
    own = "]\nfrom vllm_cairn.kernels import Operation\n@Operation\ndef own(): ...\n["
    with pytest.raises(StartupError, match=f"vllm-cairn-a has a kernel .*{remedy}"):
        kernels(a=f"Kernel({name!r}, 'mine', print){own}")


def test_a_kernel_for_a_package_that_is_not_in_use_is_skipped(kernels, install_plugin):
    install_plugin("off", "raise ImportError")
    module = startup.installed()["off"].entry_point.module
    assert kernels(a=f"Kernel('{module}:x', '', print), Kernel('absent.ops:x', '', print)") == []


def test_a_misspelt_package_is_not_taken_for_an_absent_one(kernels):
    own = "]\nfrom vllm_cairn.kernels import Operation\n@Operation\ndef own(): ...\n["
    with pytest.raises(StartupError, match=r"vllm-cairn-a has a kernel .*Did you mean 'plugin_"):
        kernels(a=f"Kernel(__name__[1:] + ':own', 'mine', print){own}")
