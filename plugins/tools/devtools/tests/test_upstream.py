"""`cairn doctor --upstream`, with a third party's plugin and a small vLLM that then changes."""

import sys
from pathlib import Path

import pytest

from vllm_cairn._cli import main
from vllm_cairn_devtools import _upstream as upstream
from vllm_cairn_devtools import _upstream_fields as upstream_fields

VLLM = """
from dataclasses import dataclass

@dataclass
class Cache:
    block_size: int = 16

@dataclass
class Config:
    cache: Cache | None

def load(path, strict=True): ...

class Llama: ...

class Layer:
    def __init__(self, prefix):
        self.width = 1
    def _plan(self, tokens): ...
    def step(self, batch):
        return self._plan(batch)
"""

PLUGIN = """
from vllm.parts import Config, Layer, load
from vllm import parts

MODEL = "vllm.parts:Llama"

class Ours(Layer):
    def __init__(self, config: Config):
        super().__init__(prefix="ours")
        self.size = config.cache.block_size
        self.cache = parts.Cache(8)
        self.helper(self.width)
    def _plan(self, tokens):
        return load("here", strict=False)
    def helper(self, width): ...
"""


@pytest.fixture
def check(tmp_path, monkeypatch, install_plugin, capsys):
    """check(vllm, plugin) gives the exit status and the lines of `cairn doctor --upstream`."""
    package = tmp_path / "site/vllm"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    every = upstream.installed_packages
    monkeypatch.setattr(upstream, "installed_packages", lambda: {"acme": every()["acme"]})
    monkeypatch.setattr(upstream_fields, "classified", dict)

    def check(vllm, plugin=PLUGIN):
        (package / "parts.py").write_text(vllm)
        install_plugin("acme", plugin, package="acme")
        status = main(["doctor", "--upstream"])
        output = capsys.readouterr()
        return status, (output.out + output.err).splitlines()

    return check


def test_nothing_has_moved(check):
    status, [summary] = check(VLLM)
    assert status == 0
    assert "rely on 10 names" in summary
    assert summary.endswith("Moved: none. Unclassified fields: none.")


def test_a_new_field_is_reported_until_it_is_classified(check, monkeypatch):
    known = {"block_size": "cairn"}
    monkeypatch.setattr(upstream_fields, "classified", lambda: {"vllm.parts.Cache": known})
    more = "= 16\n    offset: int = 0\n    _memo: int = 0\n    LIMIT: ClassVar[int] = 1"
    status, [what, where, summary] = check(VLLM.replace("= 16", more))
    assert (status, what) == (1, "vllm.parts.Cache.offset is a field that Cairn has not classified")
    assert where.endswith("parts.py:7")
    assert summary.endswith("Moved: none. Unclassified fields: 1.")
    known["offset"] = "unused"
    assert check(VLLM.replace("= 16", more))[0] == 0


def test_the_fields_of_a_class_that_moved_are_not_taken_for_classified(check, monkeypatch):
    monkeypatch.setattr(upstream_fields, "classified", lambda: {"vllm.parts.Request": {}})
    status, [what, *_] = check(VLLM)
    assert (status, what.split()[0]) == (1, "vllm.parts.Request.*")


@pytest.mark.parametrize(
    ("old", "new", "report", "user"),
    [
        ("def load", "def read", "load is gone", "import Config"),
        ("Llama", "Alpaca", "Llama is gone", "MODEL"),
        ("block_size", "page_size", "Cache.block_size is gone", "block_size"),
        ("self.width", "self.breadth", "Layer.width is gone", "self.width"),
        ("strict=True", "lax=False", "load now takes (path, lax=...)", "strict=False"),
        ("path,", "path, device,", "load now takes (path, device, strict=...)", "strict=False"),
        ("prefix", "name", "Layer now takes (name)", "super()"),
        ("    block_size:", "    kind: str\n    pages: int\n    block_size:", "Cache now", "(8)"),
        ("tokens", "tokens, drafts=0", "Layer._plan now takes (tokens, drafts=...)", "def _plan"),
        ("_plan", "_arrange", "Layer._plan is gone: nothing calls the override", "def _plan"),
    ],
)
def test_what_moved_is_listed_with_who_uses_it(check, old, new, report, user):
    status, [what, who, summary] = check(VLLM.replace(old, new))
    package, place = who.split()
    file, line = place.split(":")
    assert (status, package) == (1, "acme")
    assert what.startswith(f"vllm.parts.{report}")

    assert user in Path(file).read_text().splitlines()[int(line) - 1]
    assert summary.endswith("Moved: 1. Unclassified fields: none.")


def test_a_module_that_is_gone(check):
    status, lines = check(VLLM, "from vllm.attention.layer import Attention")
    assert (status, lines[0]) == (1, "vllm.attention.layer.Attention is gone")


GUARDED = """
import vllm
from vllm import parts

try:
    from vllm.parts import Newer
except ImportError:
    Newer = None

HAS_READ = hasattr(parts, "read")

def weights():
    if HAS_READ:
        return parts.read("here")
    return parts.load("here")

def model():
    return parts.Alpaca if vllm.__version__ > "1" else parts.Llama
"""


@pytest.mark.parametrize("name", ["load", "read"])
def test_uses_that_are_guarded_by_version(check, name):
    assert check(VLLM.replace("def load", f"def {name}"), GUARDED)[0] == 0


def test_the_branch_that_would_run_is_still_checked(check):
    status, lines = check(VLLM.replace("def load", "def fetch"), GUARDED)
    assert (status, lines[0], len(lines)) == (1, "vllm.parts.load is gone", 3)


def test_a_plugin_that_does_not_parse(check):
    status, [message] = check(VLLM, "def broken(:")
    assert status == 1
    assert ".py:2 is not valid for this Python" in message
