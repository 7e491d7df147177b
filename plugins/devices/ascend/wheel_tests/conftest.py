"""Tests for an environment that has the real torch-npu wheel, and no CANN."""

import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

_CANN_SYMBOL = re.compile(r"acl|rt[A-Z]|Msprof|Hccl|_ZN3atb|_ZN2ge")
# The callers of these use what they return. Every other stub reports failure.
_ANSWERING = {
    "aclGetRecentErrMsg": 'const char *aclGetRecentErrMsg(void) { return "no CANN"; }',
    "aclrtGetSocName": 'const char *aclrtGetSocName(void) { return "Ascend910B1"; }',
    "aclrtGetDeviceCount": "int aclrtGetDeviceCount(unsigned *count) { return *count = 0; }",
}


def _output(*command):
    return subprocess.check_output(command, text=True)


def _library_path():
    return list(filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))


@pytest.fixture(scope="session", autouse=True)
def _no_cann():
    """On a host with a card, ./run has put the real one on the path."""
    others = [each for each in _library_path() if not Path(each, "libascendcl.so").exists()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", os.pathsep.join(others))
        patch.delenv("ASCEND_HOME_PATH", raising=False)
        yield


@pytest.fixture(scope="session")
def stub_cann(tmp_path_factory):
    """Variables under which torch_npu imports, against libraries that do nothing."""
    folder = tmp_path_factory.mktemp("cann")
    ours, torchs = (Path(find_spec(name).origin).parent for name in ("torch_npu", "torch"))
    libraries = [*ours.glob("*.so"), *ours.glob("lib/*.so")]
    shipped = [*libraries, *torchs.glob("lib/*.so*")]

    wanted = set(re.findall(r" U (\w+)", _output("nm", "-D", *libraries)))
    wanted -= set(re.findall(r" [A-Za-z] (\w+)", _output("nm", "-D", "--defined-only", *shipped)))
    failing = {s: f"long {s}(void) {{ return 100000; }}" for s in wanted if _CANN_SYMBOL.match(s)}
    (folder / "stubs.c").write_text("\n".join((failing | _ANSWERING).values()))
    _output("cc", "-shared", "-fPIC", "-o", folder / "stubs.so", folder / "stubs.c")
    needed = re.findall(r"Shared library: \[(\w+\.so)\]", _output("readelf", "-d", *libraries))
    for name in set(needed) - {library.name for library in shipped}:
        (folder / name).symlink_to("stubs.so")
    for part in "runtime", "compiler", "opp":  # torch_npu looks for these as it is imported.
        (folder / part).mkdir()
    return {
        "LD_LIBRARY_PATH": os.pathsep.join([str(folder), *_library_path()]),
        "ASCEND_HOME_PATH": str(folder),
        "ASCEND_OPP_PATH": str(folder / "opp"),
    }


@pytest.fixture(autouse=True)
def _default_autoload(monkeypatch):
    monkeypatch.delenv("TORCH_DEVICE_BACKEND_AUTOLOAD", raising=False)
