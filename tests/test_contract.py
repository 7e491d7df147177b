"""What authors of plugins rely on: the public API, and the reference of the hooks."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_cairn import hookspecs

ROOT = Path(__file__).parents[1]

FILES = {
    "core/src/base/_hidden.py": """
def shown(size): ...
def secret(): ...
""",
    "core/src/base/tools.py": """
from base._hidden import shown
__all__ = ["shown"]
LIMIT = 3
def _helper(): ...
class Base:
    def reset(self, hard): ...
class Tool(Base):
    weight: int
    def __init__(self, length): self.edge = length
    def cut(self, depth, *, gently=True, **others): ...
""",
    "plugins/group/extra/src/extra/__init__.py": """
def offer(): ...
@hookimpl
def cairn_stages(settings): ...
""",
}


@pytest.mark.parametrize("tool", ["public_api", "hook_reference"])
def test_what_is_committed_holds(tool):
    command = sys.executable, ROOT / f"tools/{tool}.py", "--check"
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_reference_has_every_hook():
    page = (ROOT / "docs/hooks.md").read_text()
    hooks = [name for name in vars(hookspecs) if name.startswith("cairn_")]
    assert hooks
    assert [hook for hook in hooks if f"### `{hook}`" not in page] == []


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("LIMIT", "MOST", ["base.tools.LIMIT is gone"]),
        ("weight", "_weight", ["base.tools.Tool.weight is gone"]),
        ("edge", "blade", ["base.tools.Tool.edge is gone"]),
        ("Tool(Base)", "Tool", ["base.tools.Tool.reset is gone"]),
        ("offer", "give", ["extra.offer is gone"]),
        ("length", "size", ["base.tools.Tool lacks the argument length"]),
        ("gently", "softly", ["base.tools.Tool.cut lacks the argument gently"]),
        (", **others", "", ["base.tools.Tool.cut lacks the argument **"]),
        ("shown(size)", "shown()", ["base.tools.shown lacks the argument size"]),
        ("depth,", "depth, angle=0,", []),
        ("LIMIT = 3", "LIMIT = MOST = 3", []),
        ("secret", "other", []),
        ("_helper", "_other", []),
        ("cairn_stages(settings)", "cairn_runner()", []),
    ],
)
def test_a_loss_is_noticed_and_nothing_else(tmp_path, old, new, lost):
    tool = runpy.run_path(str(ROOT / "tools/public_api.py"))

    def api_of(files):
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        return tool["Sources"](tmp_path).api()

    changed = {path: text.replace(old, new) for path, text in FILES.items()}
    assert changed != FILES
    snapshot = tool["as_text"](api_of(FILES))
    assert tool["losses"](snapshot, api_of(changed)) == lost
