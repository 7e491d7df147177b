"""Turns the plugin sets in pyproject.toml into the root package's requirements and extras.

uv finds Cairn's packages through the workspace. pip knows no workspaces and would ask an index for
them, where the names may be a stranger's. So for pip, each requirement says where its source is.
"""

import os
import subprocess
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement


class PluginSets(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root)
        self._members: dict[str, tuple[Path, dict[str, Any]]] = {}
        for pattern in _read(root)["tool"]["uv"]["workspace"]["members"]:
            for file in root.glob(f"{pattern}/pyproject.toml"):
                project = _read(file.parent)["project"]
                self._members[project["name"]] = file.parent, project
        self._for_pip = "PIP_BUILD_TRACKER" in os.environ
        self._repository = _cloned_by_pip(root) if self._for_pip else None

        usual = self._with_needs(self.config["usual"])
        metadata["dependencies"] = [self._requirement(line) for line in sorted(usual)]
        metadata["optional-dependencies"] = {
            extra: [self._requirement(line) for line in sorted(self._with_needs(lines) - usual)]
            for extra, lines in self.config["extras"].items()
        }

    def _with_needs(self, lines: Iterable[str]) -> set[str]:
        """pip must learn where a package is before another asks for it by name alone."""
        found: set[str] = set()
        for line in lines:
            if line in self.config["extras"]:
                found |= self._with_needs(self.config["extras"][line])
                continue
            name = Requirement(line).name
            if name not in self._members:
                raise ValueError(
                    f"A plugin set has '{line}', which is neither a set nor a package of the "
                    "workspace. Correct [tool.hatch.metadata.hooks.custom] in pyproject.toml."
                )
            needs = {Requirement(need).name for need in self._members[name][1]["dependencies"]}
            found |= {line} | self._with_needs(needs & self._members.keys())
        return found

    def _requirement(self, line: str) -> str:
        folder, project = self._members[Requirement(line).name]
        if self._repository:
            return f"{line} @ {self._repository}#subdirectory={folder.relative_to(self.root)}"
        if self._for_pip:
            return f"{line} @ {folder.as_uri()}"
        return f"{line}~={project['version']}"


def _read(folder: Path) -> dict[str, Any]:
    return tomllib.loads((folder / "pyproject.toml").read_text())


def _cloned_by_pip(root: Path) -> str | None:
    """The URL of this commit, if pip cloned it: pip may cache the wheel, but deletes the clone."""
    temporary = any(part.startswith(("pip-req-build-", "pip-install-")) for part in root.parts)
    if not temporary or not (root / ".git").exists():
        return None

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=root, text=True).strip()

    origin = urlsplit(git("config", "remote.origin.url"))
    if origin.scheme.startswith("http") and origin.username:
        return None  # The URL has a secret, which would end up in the installed metadata.
    host = origin.netloc or "localhost"  # pip 23 takes no URL without one.
    commit = git("rev-parse", "HEAD")
    return f"git+{origin.scheme or 'file'}://{host}{origin.path}@{commit}"
