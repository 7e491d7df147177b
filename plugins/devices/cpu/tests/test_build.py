"""Building the libraries, with a stand-in for the compiler, and loading a damaged one."""

import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from vllm_cairn_cpu import _device
from vllm_cairn_cpu._native import intact, library_path
from vllm_cairn_testkit.engines import refusal

# It writes slowly, so that a second build at the same time would truncate its output.
COMPILER = """
import sys, time
with open(sys.argv[-1], "w", buffering=1) as library:
    print("first half", file=library)
    time.sleep(0.2)
    print("second half", file=library)
with open(sys.argv[0] + ".log", "a") as log:
    print(sys.argv[-1], file=log)
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    (tmp_path / "compiler.py").write_text(COMPILER)
    monkeypatch.setenv("CXX", f"{sys.executable} -I -S {tmp_path / 'compiler.py'}")
    for folder in "csrc", "src/vllm_cairn_cpu":
        (tmp_path / folder).mkdir(parents=True)
    hook = runpy.run_path(str(Path(__file__).parents[1] / "hatch_build.py"))["CompileKernels"]
    return lambda *_: hook(str(tmp_path), {}, None, None, "", "wheel").initialize("standard", {})


def test_two_builds_at_once_compile_each_library_once(build, tmp_path):
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(build, range(2)))
    libraries = list(tmp_path.rglob("*.so"))
    assert {intact(each).read_text() for each in libraries} == {"first half\nsecond half\n"}
    assert len((tmp_path / "compiler.py.log").read_text().splitlines()) == len(libraries)


def test_a_truncated_library_is_built_again(build, tmp_path):
    build()
    (library := next(tmp_path.rglob("*.so"))).write_text("first")
    build()
    assert library.read_text() == "first half\nsecond half\n"


@pytest.mark.parametrize("damage", [lambda x: x[:9000], lambda x: x[:9000] + bytes(len(x) - 9000)])
def test_a_damaged_library_is_refused(tiny_llama, tmp_path, monkeypatch, damage):
    folder = shutil.copytree(library_path("portable").parent, tmp_path / "copy")
    library = folder / "portable.so"
    library.write_bytes(damage(library.read_bytes()))
    monkeypatch.setattr(_device, "library_path", lambda _: library)
    assert f"{library} is damaged. Reinstall vllm-cairn-cpu." in refusal(tiny_llama)
