"""The feature matrix tells a wrong scale in each quantized format."""

import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(Path(__file__).parent.parent))  # The matrix is never installed.

from matrix.bench import Bench
from matrix.families import BY_NAME
from matrix.outcomes import Status

VALUES = "model.layers.1.self_attn.v_proj.weight"


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with closing(Bench(tmp_path_factory.mktemp("matrix"), 300)) as made:
        yield made


@pytest.mark.parametrize(
    ("format", "partner", "finding"),
    [
        ("w8a8", "async", "typically off"),
        ("w4a8", "async", "typically off"),
        ("fp8", "async", "typically off"),
        ("int8_cache", "async", "typically off"),
        ("w4a16", "async", "is off by"),
        ("mxfp4", "async", "is off by"),
        ("w4a8", "tp", "A row of model.layers.1.self_attn.qkv_proj is off"),
    ],
)
def test_a_scale_that_is_5_percent_off_fails(bench, tmp_path, format, partner, finding):
    run = frozenset({"llama", format, partner})
    assert bench.attempt(run).status is Status.PASSED  # It keeps the plain engine's answers.

    # Larger weights become larger scales: those of one matrix, and of its values in the cache.
    file = bench._made(BY_NAME["llama"], "model") / "model.safetensors"
    tensors = load_file(shutil.move(file, tmp_path))
    save_file(tensors | {VALUES: 1.05 * tensors[VALUES]}, file)
    outcome = bench.attempt(run)
    shutil.move(tmp_path / file.name, file)
    print(outcome.message)
    assert outcome.status is Status.FAILED
    assert finding in outcome.message
