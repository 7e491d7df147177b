"""`--additional-config`."""

from types import SimpleNamespace

import pytest

from vllm_cairn import StartupError, startup

PLUGIN = """
    from typing import Literal
    import attrs

    @attrs.frozen
    class Fusion:
        norm: bool = False

    @attrs.frozen
    class Options:
        depth: int = attrs.field(default=1, validator=attrs.validators.ge(1))
        share: float | None = attrs.field(default=None, metadata={"parent": "fusion"})
        mode: Literal["fast", "safe"] = "safe"
        shapes: list[int] = attrs.Factory(list)
        fusion: Fusion = Fusion()

    @hookimpl
    def cairn_options():
        return [Options]
"""


@pytest.fixture
def read(install_plugin, monkeypatch):
    install_plugin("a", PLUGIN)
    monkeypatch.setenv("CAIRN_PLUGINS", "a")

    def options(given):
        settings = startup.settings_of(startup.compose(), SimpleNamespace(additional_config=given))
        return next(iter(settings._options.values()))

    return options


def test_values_and_defaults(read):
    options = read({"share": 1, "shapes": [2, 3], "fusion": {"norm": True}})
    assert (options.depth, options.share, options.mode) == (1, 1, "safe")
    assert options.shapes == [2, 3]
    assert options.fusion.norm


def test_a_key_under_its_parent_outranks_the_one_at_the_top(read):
    given = {"share": 1, "fusion": {"share": 2, "norm": True}}
    options = read(given)
    assert (options.share, options.fusion.norm) == (2, True)
    assert given["fusion"] == {"share": 2, "norm": True}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"fusion": {"share": "all"}}, "It must be a number or null"),
        ({"dept": 2}, "has 'dept', which no plugin in use reads. Did you mean 'depth'"),
        ({"xyz": 2}, "Choose from: depth, fusion, mode, shapes, share"),
        ({"fusion": {"nrom": True}}, "'fusion.nrom'.*Did you mean 'norm'"),
        ({"fusion": 1}, "'fusion' to 1. It must be an object"),
        ({"depth": "2"}, "'depth' to \"2\". It must be an integer"),
        ({"depth": True}, "'depth' to true. It must be an integer"),
        ({"depth": 0}, "'depth' must be >= 1"),
        ({"share": "all"}, "It must be a number or null"),
        ({"mode": "quick"}, 'It must be "fast" or "safe"'),
        ({"shapes": [1, "2"]}, "each item is an integer"),
    ],
)
def test_mistakes(read, given, message):
    with pytest.raises(StartupError, match=message):
        read(given)


def test_one_key_in_two_plugins(read, install_plugin, monkeypatch):
    install_plugin("b", PLUGIN)
    monkeypatch.setenv("CAIRN_PLUGINS", "a,b")
    with pytest.raises(StartupError, match="vllm-cairn-a and vllm-cairn-b both provide the option"):
        read({})
