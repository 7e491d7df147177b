"""The pins, plugin sets and packages of the commit that this installer was built from."""

import re
import tomllib
from collections.abc import Iterable
from importlib.resources import files

_FILES = files("vllm_cairn_installer")
_TOOLS = tomllib.loads((_FILES / "workspace.toml").read_text())["tool"]

SETS: dict[str, list[str]] = _TOOLS["hatch"]["metadata"]["hooks"]["custom"]["extras"]
PACKAGES: list[str] = ["cairn", *_TOOLS["uv"]["sources"]]
GPU_ONLY: list[str] = [*_TOOLS["uv"]["exclude-dependencies"], "nvtx"]


def members(names: Iterable[str]) -> set[str]:
    """The packages that these sets name, themselves or through other sets."""
    return {each for name in names for each in (members(SETS[name]) if name in SETS else [name])}


def pins(wishes: Iterable[str]) -> list[str]:
    """Lines for a file of constraints. A wish such as `vllm==0.35.0` replaces that pin."""
    exact = (re.fullmatch(r"([\w.-]+)==[\w.]+", wish) for wish in wishes)
    own = {re.sub(r"[_.]", "-", match[1].lower()): match[0] for match in exact if match}
    lines = (_FILES / "constraints.txt").read_text().splitlines()
    return [line for line in lines if line.partition("==")[0] not in own] + list(own.values())
