"""Digests of what results and checkpoints depend on."""

import hashlib
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parent.parent

_PRODUCT = "core/src/**/*.py", "plugins/*/*/src/**/*.py", "plugins/*/*/csrc/*"
_MAKERS = "testkit/src/**/*.py", "core/src/vllm_cairn/checks.py", "matrix/engine/checkpoints.py"


def versions() -> str:
    return f"vLLM {version('vllm')} and torch {version('torch')}"


def of_results() -> str:
    return _digest(*_PRODUCT, *_MAKERS, "matrix/**/*.py")


def of_checkpoints(family: object) -> str:
    return _digest(*_MAKERS, salt=repr(family))


def _digest(*patterns: str, salt: str = "") -> str:
    digest = hashlib.sha256(f"{versions()} {version('transformers')} {salt}".encode())
    for file in sorted(file for pattern in patterns for file in ROOT.glob(pattern)):
        digest.update(bytes(file.relative_to(ROOT)) + file.read_bytes())
    return digest.hexdigest()[:12]
