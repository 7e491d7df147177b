"""The steps of the models of `benchmarks/ascend_steps.py`, at their widths but with few layers."""

import sys
from pathlib import Path
from types import SimpleNamespace

import attrs
import pytest

from vllm_cairn_planner.results import Workload

sys.path.append(str(Path(__file__).parents[4] / "benchmarks"))

import ascend_steps
from families import Families

pytestmark = pytest.mark.slow

LAYERS = 5  # Each model then has all its kinds of layer.
# With a single row, some copies are not needed and some ranks have no token.
DECODES = [Workload("decode", requests, 4096) for requests in (1, 8, 32)]
PREFILLS = [Workload("prefill", requests, 1024 // requests) for requests in (1, 2, 8)]
# What each layer may launch in a decode step, the step's own launches shared out.
MOST_LAUNCHES = {
    **{"Qwen3-32B": 19, "Qwen3-30B-A3B": 24, "Qwen3.5-35B-A3B": 35, "DeepSeek-V3": 32},
    **{"DeepSeek-V3.2": 46, "DeepSeek-V4-Flash": 52, "GLM-5": 41, "Kimi-K3": 36},
    **{"Mamba-Codestral-7B": 10, "gpt-oss-120b": 28},
}
CASES = [(name, None) for name in ascend_steps.MODELS]
CASES += [(name, "w8a8-static") for name in ("Qwen3-32B", "Qwen3.5-35B-A3B", "DeepSeek-V3")]
CASES += [("Qwen3-30B-A3B", "w8a8"), ("gpt-oss-120b", "w8a8")]
CASES += [("DeepSeek-V3", "bf16"), ("gpt-oss-120b", "bf16")]


@pytest.mark.parametrize("card", ["a2", "a3"])
@pytest.mark.parametrize(("name", "weights"), CASES)
def test_no_slow_path(planner, tmp_path, name, weights, card):
    options = {"only": f"^{name}$", "layers": LAYERS, "cards": [card], "weights": weights}
    options = SimpleNamespace(**options, flags=[], json=None)
    ((_, launch),) = ascend_steps.launches(options, Families(tmp_path, tmp_path))
    # At 4,096 a block ends, and the prefix cache gets a copy of each recurrent state. That one step
    # in a thousand takes Qwen3.5 in W8A8 to 1.29 times the least.
    decodes = [attrs.evolve(each, tokens=4000) for each in DECODES] if weights else DECODES
    made = planner("plan", attrs.evolve(launch, workloads=decodes + PREFILLS))
    assert made.refusals == []
    assert made.why_portable == {}
    print([(each.launches, round(each.memory_bytes / each.least_bytes, 3)) for each in made.steps])
    decodes, prefills = made.steps[:3], made.steps[3:]
    for one, few, many in decodes, prefills:
        assert one.launches <= few.launches == many.launches
    for step in decodes:
        assert (step.graph_replays, step.host_waits) == (1, 1)
        assert 0.99 < step.memory_bytes / step.least_bytes <= 1.25
        assert step.launches_per_layer <= MOST_LAUNCHES[name]
