"""Finds Cairn's packages where the installer came from. On an index they would be a stranger's."""

import json
import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from email import message_from_bytes
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

from vllm_cairn_installer import release
from vllm_cairn_installer.stack import InstallError


@dataclass(frozen=True)
class Origin:
    url: str
    """Of the root package."""
    options: Sequence[str] = ()
    constraints: Sequence[str] = ()


def find(sets: Sequence[str]) -> Origin:
    # Installers write this file for a package that was given by its URL or path (PEP 610).
    record = json.loads(distribution("vllm-cairn-installer").read_text("direct_url.json") or "{}")
    if "vcs_info" in record:
        return Origin(f"git+{record['url']}@{record['vcs_info']['commit_id']}")
    url = urlsplit(record.get("url", ""))
    if url.scheme != "file":
        raise InstallError(
            "The installer takes Cairn from where it came from itself, which is not known. Run it "
            "from a git URL, or by its path in a clone or in a local folder of Cairn's wheels."
        )
    folder = Path(unquote(url.path)).parent
    if "dir_info" in record:
        # uv's cache would not notice a change to their source.
        rebuilt = [f"--reinstall-package={name}" for name in release.PACKAGES]
        return Origin(folder.as_uri(), ["--no-editable", *rebuilt])
    return _wheels(folder, sets)


def _wheels(folder: Path, sets: Sequence[str]) -> Origin:
    usable, newest = set(sys_tags()), dict[str, Path]()
    for file in sorted(folder.glob("*.whl"), key=lambda each: parse_wheel_filename(each.name)[1]):
        name, _, _, tags = parse_wheel_filename(file.name)
        if name in release.PACKAGES and tags & usable:
            newest[name] = file
    needed = _required_by(newest["cairn"], sets) if "cairn" in newest else {"cairn"}
    if missing := needed - newest.keys():
        raise InstallError(
            f"{folder} has no wheel of {', '.join(sorted(missing))} for {os.uname().machine}. Put "
            "there what `./run uv build --all-packages` writes on such a machine."
        )
    places = [f"{name} @ {file.as_uri()}" for name, file in newest.items()]
    return Origin(newest["cairn"].as_uri(), constraints=places)


def _required_by(root: Path, sets: Sequence[str]) -> set[str]:
    """The root package lists all of Cairn that a set needs, however indirectly."""
    with zipfile.ZipFile(root) as wheel:
        (name,) = (each for each in wheel.namelist() if each.endswith(".dist-info/METADATA"))
        lines = message_from_bytes(wheel.read(name)).get_all("Requires-Dist", [])
    return {
        wanted.name
        for wanted in map(Requirement, lines)
        if not wanted.marker or any(wanted.marker.evaluate({"extra": each}) for each in sets)
    }
