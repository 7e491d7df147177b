"""Readers outside an engine, with schemes that only say what they accept."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from vllm_cairn import startup

SCHEME = """
    from vllm_cairn.quantization import QuantScheme

    class Scheme(QuantScheme):
        priority, takes_unlisted = {priority}, {bits} == 8

        def accepts(self, format):
            return format.weights.bits == {bits}

        def method(self, format, layer):
            return None

    @hookimpl
    def cairn_quant_schemes():
        return [Scheme()]
"""


@pytest.fixture
def install_scheme(install_plugin):
    def install(name, bits, priority=0):
        install_plugin(name, SCHEME.format(bits=bits, priority=priority))

    return install


@pytest.fixture
def using(install_scheme, tmp_path):
    """using(name=(bits, priority), ...): settings for a model in `tmp_path`."""

    def settings(**schemes):
        for name, arguments in schemes.items():
            install_scheme(name, *arguments)
        model = SimpleNamespace(
            model=str(tmp_path),
            revision=None,
            model_arch_config=SimpleNamespace(quantization_config=None),
            hf_text_config=SimpleNamespace(),
        )
        plugins = startup.compose(",".join(schemes))
        return SimpleNamespace(plugins=plugins, vllm_config=SimpleNamespace(model_config=model))

    return settings


@pytest.fixture
def settings(using):
    return using(four=[4], eight=[8])


@pytest.fixture
def stored():
    """stored({name: (dtype, *shape)}): a checkpoint's tensors."""
    from vllm_cairn.checkpoints import StoredTensor

    file = Path("weights.safetensors")
    return lambda given: {k: StoredTensor(file, v[0], tuple(v[1:])) for k, v in given.items()}
