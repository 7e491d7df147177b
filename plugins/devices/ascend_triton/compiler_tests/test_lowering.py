"""Every Triton kernel through Huawei's compiler, as the tests and the plans launch it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PLUGINS = Path(__file__).parents[3]
OWN = PLUGINS / "devices/ascend_triton"
LOWERING = "-m", "vllm_cairn_ascend_emulator.lowering"


def recorded(file, *tests):
    environment = os.environ | {"CAIRN_EMULATOR_RECORD": str(file)}
    subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], env=environment, check=True)
    return file


def lowered(with_huawei, file):
    """The kernels in the record, all of which must have passed for both cards."""
    done = with_huawei(*LOWERING, file)
    lines = done.stdout.splitlines()
    print(f"{len(lines)} compilations")
    failed = [line for line in lines if not line.startswith("ok ")]
    assert (done.returncode, failed) == (0, []), "\n".join(failed) or done.stderr
    a2, a3 = ([line.split()[2] for line in lines if line.split()[1] == c] for c in ("a2", "a3"))
    assert a2 == a3
    return {name.partition(":")[2] for name in a2}


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    plans = PLUGINS / "tools/planner/tests/test_published_steps.py"
    return recorded(tmp_path_factory.mktemp("plans") / "record", plans)


@pytest.fixture(scope="session")
def edge_shapes(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("edges") / "record", "-m", "not slow", OWN / "tests")


def test_every_kernel_at_the_edge_shapes_of_its_tests(with_huawei, edge_shapes):
    sources = "".join(file.read_text() for file in (OWN / "src").rglob("*.py"))
    defined = re.findall(r"(?ms)^@kernel\(.*?^def (\w+)", sources)
    assert lowered(with_huawei, edge_shapes) == set(defined)


def test_published_sizes(with_huawei, published):
    assert len(lowered(with_huawei, published)) > 10


@pytest.mark.parametrize(("kernel", "tile"), [("draw", "TILE"), ("penalize", "LOW")])
def test_a_planted_overflow(with_huawei, edge_shapes, tmp_path, kernel, tile):
    entries = map(json.loads, edge_shapes.read_text().splitlines())
    entry = next(each for each in entries if each.get("triton", "").endswith(f":{kernel}"))
    entry["constants"] |= {"VOCABULARY": 151936, tile: {"TILE": 16384, "LOW": 1024}[tile]}
    (file := tmp_path / "record").write_text(json.dumps(entry))
    with pytest.raises(AssertionError, match="overflow, requires"):
        lowered(with_huawei, file)
