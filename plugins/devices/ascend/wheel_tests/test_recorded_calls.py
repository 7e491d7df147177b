"""What the plugin asked of the emulator must be valid for Huawei's package.

The plugin runs on the emulator, so the emulator's names include every name that it uses there.
Those in its source are checked as well, for the paths that no recording takes.
"""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

EVERYTHING_ON = json.dumps(
    {"weight_nz_mode": 2, "weight_prefetch_config": {"enabled": True}, "enable_mlapo": True}
)
# The Meta kernel of MC2's dispatch would start CANN to ask for the chip. 222 is Ascend910B3.
AS_AN_A2 = """
import runpy, sys
from torch_npu.op_plugin.meta import _meta_registrations

_meta_registrations.get_soc_version = lambda: 222
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    file = tmp_path_factory.mktemp("recording") / "calls.jsonl"
    variables = {"CAIRN_DEVICE": "ascend-emulator", "CAIRN_EMULATOR_RECORD": str(file)}
    variables["CAIRN_PLUGINS"] = "-ascend-triton"  # Its kernels would hide calls of torch_npu.
    for dtype in "bfloat16", "float16", "float32":
        command = ["cairn", "check", "--dtype", dtype, "--additional-config", EVERYTHING_ON]
        subprocess.run(command, env=os.environ | variables, check=True)
    # The operators that exchange need several cards, and the widest heads a model that has them.
    tests = Path(__file__).parents[2] / "ascend_emulator" / "tests"
    names = "defaults", "exchanges", "narrow_weights", "int8_cache"
    files = [tests / f"test_{name}.py" for name in names]
    python = Path(__file__).parents[4] / ".venv/bin/python"
    files.append(Path(__file__).parents[4] / "long_tests/test_variants.py")
    chosen = "fused or mc2 or (mtp and a3) or _inputs or the_flag or c8_with or sinks-auto"
    command = [python, "-m", "pytest", *files, "-k", chosen]
    subprocess.run(command, env=os.environ | variables, check=True)
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture
def replay(stub_cann, tmp_path):
    def run(entries):
        file = tmp_path / "entries.jsonl"
        file.write_text("\n".join(map(json.dumps, entries)))
        command = [sys.executable, "-c", AS_AN_A2, Path(__file__).with_name("replay.py"), file]
        output = subprocess.check_output(command, env=os.environ | stub_cann, text=True)
        return json.loads(output.splitlines()[-1])

    return run


def test_every_call_and_name_fits_the_wheel(recording, replay):
    sources = Path(find_spec("vllm_cairn_ascend").origin).parent.rglob("*.py")
    used = {n for file in sources for n in re.findall(r"torch_npu(?:\.\w+)+", file.read_text())}
    entries = [*recording, *({"name": name, "parameters": []} for name in used)]
    # The real `config` takes a setting by assignment alone: there is nothing to look up.
    report = replay([e for e in entries if "config.allow_internal_format" not in e.get("name", "")])
    print(json.dumps(report["checked"], indent=1))

    assert report["faults"] == []
    operators = {name.split(".")[1] for name in used if re.search(r"\._?npu_", name)}
    assert operators <= {entry["operator"] for entry in recording if "operator" in entry}
    assert report["checked"]["npu_fused_infer_attention_score: meta"] > 5
    assert report["checked"]["npu_fused_infer_attention_score.out: schema"] > 5


def test_the_recording_has_the_arguments_that_few_calls_take(recording):
    def values(operator, key):
        calls = (entry for entry in recording if entry.get("operator") == f"npu_{operator}")
        return [call["kwargs"].get(key) for call in calls]

    assert {tuple(each) for each in values("mrope", "mrope_section")} == {(0, 0, 0)}
    assert set(values("mm_reduce_scatter_base", "comm_mode")) == {"aiv"}
    assert [0, 0, 256] in values("quant_matmul", "group_sizes")
    assert 32 in values("weight_quant_batchmatmul", "antiquant_group_size")
    for key in "antiquant_offset", "bias", "tuning_config":
        assert any(values("grouped_matmul", key))
    for half, weights in ("dispatch", "expert_scales"), ("combine", "expand_scales"):
        assert {"fullmesh", "hierarchy"} <= set(values(f"moe_distribute_{half}_v2", "comm_alg"))
        assert any(values(f"moe_distribute_{half}_v2", weights))
    attention = "npu_fused_infer_attention_score"
    for name in attention, f"{attention}.out":
        assert 256 in {e["args"][0]["shape"][2] for e in recording if e.get("operator") == name}


def test_the_recording_has_each_form_of_an_int8_cache(recording):
    def calls(operator):
        """A default is not recorded."""
        return [e["kwargs"] for e in recording if e.get("operator") == f"npu_{operator}"]

    for attention in "fused_infer_attention_score", "fused_infer_attention_score.out":
        scaled = [call for call in calls(attention) if "key_antiquant_scale" in call]
        assert {call.get("key_antiquant_mode", 0) for call in scaled} == {0, 5}
        assert any("key_antiquant_offset" in call for call in scaled)
        assert any("atten_mask" in call for call in scaled)
    sparse = calls("kv_quant_sparse_flash_attention")
    assert {call.get("sparse_block_size", 1) for call in sparse} == {1, 16}
    assert calls("quant_lightning_indexer")


def test_hccls_own_options_take_a_buffer_size(stub_cann):
    program = """
from types import SimpleNamespace
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from vllm_cairn_ascend import _hccl

assert isinstance(ProcessGroupHCCL.options, property) and ProcessGroupHCCL.get_hccl_comm_name
options = ProcessGroupHCCL.Options()
options.hccl_config = {"group_name": "kept"}
group = SimpleNamespace(_get_backend=lambda device: SimpleNamespace(options=options))
for change in _hccl.hold_to_default, _hccl.release:
    change(group)
    print(sorted(options.hccl_config.items()))
"""
    variables = os.environ | stub_cann | {"HCCL_BUFFSIZE": "1024"}
    output = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    assert output.splitlines()[-2:] == [
        "[('group_name', 'kept'), ('hccl_buffer_size', 200)]",
        "[('group_name', 'kept')]",
    ]


def test_the_wheel_notices_planted_faults(recording, replay):
    def call(name):
        return next(entry for entry in recording if entry.get("operator") == name)

    into, norm = call("npu_fused_infer_attention_score.out"), call("npu_add_rms_norm")
    planted = [
        into | {"kwargs": into["kwargs"] | {"spars_mode": 3}},
        norm | {"result": norm["result"][:2]},
        {"name": "torch_npu.npu.graph_task_update_start", "parameters": []},
        {"name": "torch_npu.npu.NPUGraph.capture_begin", "parameters": ["pol"]},
    ]
    assert len(replay(planted)["faults"]) == len(planted)
