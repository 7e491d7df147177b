"""vllm-ascend's keys and variables."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from vllm_cairn import StartupError, startup
from vllm_cairn_ascend import _options
from vllm_cairn_ascend._options import FUSIONS, INERT_KEYS, INERT_VARIABLES, AscendOptions

# Keys that vllm-ascend's tutorials launch with, and that have no effect here.
TUTORIALS = {
    "enable_fused_mc2": 1,
    "enable_balance_scheduling": True,
    "scheduler_config": {"enable_balance_scheduling": True},
    "pa_shape_list": [48, 64],
    "enable_reduce_sample": True,
    "c8_enable_reshape_optim": True,
    "enable_weight_nz_layout": True,
    "enable_npu_graph_ex": True,
}


def settings_for(given):
    config = SimpleNamespace(additional_config=given)
    return startup.settings_of(startup.compose(), config)


@pytest.fixture
def warnings_for(monkeypatch):
    def review(given, on_ascend=True):
        said = []
        monkeypatch.setattr(_options._log, "warning", lambda text, *a: said.append(text % a))
        _options.review(settings_for(given), on_ascend)
        return said

    return review


def test_each_inert_key_and_variable_warns_with_a_reason(warnings_for, monkeypatch):
    variables = [*INERT_VARIABLES, "VLLM_ASCEND_NOVELTY"]
    for name in variables:
        monkeypatch.setenv(name, "1")
    said = dict(line.split(" has no effect: ") for line in warnings_for(TUTORIALS))
    nested = {"scheduler_config", "scheduler_config.enable_balance_scheduling"}
    assert set(said) == {*TUTORIALS, *variables} ^ nested
    assert "dispatch and combine" in said["enable_fused_mc2"]


def test_the_switches_of_fusions_work_and_their_neighbours_warn(warnings_for):
    given = {"ascend_compilation_config": {"enable_npugraph_ex": True, "fuse_norm_quant": False}}
    (said,) = warnings_for(given)
    assert said.startswith("ascend_compilation_config.enable_npugraph_ex has no effect")
    assert list(map(settings_for(given).options(AscendOptions).fuses, FUSIONS)) == [
        False,
        True,
        True,
    ]


def test_every_key_of_vllm_ascends_reference_is_accepted_at_its_default():
    objects = "ascend_compilation ascend_warmup dynamic_spec rejection_sampler rl scheduler"
    off = "c8_enable_reshape_optim enable_kv_nz enable_mc2_hierarchy_comm refresh "
    off += "enable_prefill_mc2 enable_reduce_sample "
    off += "enable_force_eplb kv_pool_range_debug mlapo_keep_prefill_weights "
    off += "runtime_config_hot_reload "
    off += "msmonitor_use_daemon multistream_overlap_shared_expert"
    on = "enable_cpu_binding enable_mlapo enable_transpose_kv_cache_by_block "
    on += "enable_pcp_o_proj_weight_sharding enable_pcp_embedding_lmhead_weight_sharding"
    defaults = {f"{name}_config": {} for name in (*objects.split(), "xlite_graph")}
    defaults |= dict.fromkeys(off.split(), False) | dict.fromkeys(on.split(), True)
    defaults |= {"dump_config": None, "dump_config_path": None, "pa_shape_list": []}
    defaults |= {"mega_moe_max_tokens": 65536, "weight_nz_mode": 1, "enable_fused_mc2": 0}
    defaults |= {"multistream_dsv4_dsa_overlap": True, "mc2_comm_alg": "", "combine_quant_mode": 0}
    defaults |= dict.fromkeys(
        ("runtime_config", "runtime_config_path", "runtime_report_dir", "runtime_dump_dir")
    )
    assert settings_for(defaults).options(AscendOptions).enable_cpu_binding


def test_working_keys_warn_only_on_another_device(warnings_for, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_NZ", "2")
    given = {"enable_cpu_binding": True, "weight_prefetch_config": {"enabled": True}}
    assert warnings_for(given) == []
    assert len(warnings_for(given, on_ascend=False)) == 3


def test_the_key_outranks_its_variable(monkeypatch):
    def mode(given):
        return settings_for(given).options(AscendOptions).weight_nz_mode

    assert mode({}) == 1
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_NZ", "2")
    assert (mode({}), mode({"weight_nz_mode": 0})) == (2, 0)

    def fused(given):
        return settings_for(given).options(AscendOptions).enable_mlapo

    assert fused({})
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_MLAPO", "0")
    assert (fused({}), fused({"enable_mlapo": True})) == (False, True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"enable_cpu_bind": True}, "Did you mean 'enable_cpu_binding'"),
        ({"weight_nz_mode": 3}, "0, 1 or 2"),
        ({"weight_prefetch_config": {"enabld": True}}, "Did you mean 'enabled'"),
    ],
)
def test_mistakes(given, message):
    with pytest.raises(StartupError, match=message):
        settings_for(given)


def test_a_bad_variable(monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_MLAPO", "yes")
    with pytest.raises(StartupError, match=r"VLLM_ASCEND_ENABLE_MLAPO is 'yes'. It must be 0 or 1"):
        settings_for({})


def test_the_migration_table_has_every_name():
    page = (Path(__file__).parents[4] / "docs" / "migrating.md").read_text()
    assert [
        name for name in (*INERT_KEYS, *INERT_VARIABLES, *FUSIONS) if f"`{name}`" not in page
    ] == []
