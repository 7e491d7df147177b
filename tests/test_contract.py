"""What authors of plugins rely on: the public API, and the reference of the hooks."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_cairn import hookspecs
from vllm_cairn.features import FEATURES

ROOT = Path(__file__).parents[1]

SOURCE = """
import attrs
__all__ = ["Drafter", "Shape"]
class Drafter:
    def draft(self, advances, depth): ...
@attrs.frozen
class Shape:
    heads: int
    width: int
def helper(): ...
"""


@pytest.mark.parametrize("tool", ["catalogue", "hook_reference", "public_api"])
def test_what_is_committed_holds(tool):
    command = sys.executable, ROOT / f"tools/{tool}.py", "--check"
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_reference_has_every_hook_and_feature():
    page = (ROOT / "docs/hooks.md").read_text()
    hooks = [name for name in vars(hookspecs) if name.startswith("cairn_")]
    assert hooks
    assert [hook for hook in hooks if f"### `{hook}`" not in page] == []
    assert [each.name for each in FEATURES if f"| `{each.name}` |" not in page] == []


@pytest.mark.parametrize(
    ("old", "new", "broken"),
    [
        ("advances, depth", "depth, advances", ["Drafter.draft"]),
        ("depth)", "depth, features)", ["Drafter.draft"]),
        ('"Drafter", ', "", ["Drafter"]),
        ("heads: int\n    width", "width: int\n    heads", ["Shape"]),
        ("depth)", "depth, features=None)", []),
        ("width: int", "width: int\n    window: int = 0", []),
        ("helper", "other", []),
    ],
)
def test_a_break_is_noticed_unless_the_changelog_lists_it(tmp_path, old, new, broken):
    tool = runpy.run_path(str(ROOT / "tools/public_api.py"))

    def release(name, text):
        (folder := tmp_path / name / "core/src/vllm_cairn").mkdir(parents=True)
        (folder / "__init__.py").touch()
        (folder / "parts.py").write_text(text)
        return tool["packages"](tmp_path / name)

    found = list(tool["breaks"](release("a", SOURCE), release("b", SOURCE.replace(old, new))))
    assert tool["unlisted"](found, "") == [f"vllm_cairn.parts.{name}" for name in broken]
    assert tool["unlisted"](found, f"| `vllm_cairn.parts` | `{''.join(broken)}` | x |") == []
