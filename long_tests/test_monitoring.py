"""The shipped alerts and dashboard against live servers, under Prometheus's own promtool."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from openai import OpenAI

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.balancing import skew
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.scraping import Scrape
from vllm_cairn_testkit.servers import server

ROOT = Path(__file__).parents[1]
ALERTS = ROOT / "deploy" / "monitoring" / "alerts.yaml"
DASHBOARD = ALERTS.with_name("dashboard.json")
EMULATOR = {"CAIRN_DEVICE": "ascend-emulator", "CAIRN_PLUGINS": "-ascend-triton"}


def scraped_after_requests(model, *flags, environment=None):
    with server(model, "--max-model-len", "256", *flags, environment=environment) as running:
        running.wait_until_ready()
        client = OpenAI(base_url=f"{running.url}/v1", api_key="none")
        prompts = [[5, 6, 7] * 4] * 4
        client.completions.create(model=model, prompt=prompts, max_tokens=8, temperature=0)
        for _ in range(30):  # An engine that is still in a step reports at a later scrape.
            if (scrape := Scrape.of(running.url)).total("cairn_report_age_seconds") < 0.5:
                return scrape
    raise AssertionError("The workers never reported.")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With heads of a size that Ascend's attention takes."""
    return tiny_checkpoint(tmp_path_factory.mktemp("qwen3"), "qwen3", head_dim=128)


@pytest.fixture(scope="module")
def slow(model):
    flags = "--dtype", "bfloat16", "--block-size", "16"
    return scraped_after_requests(model, *flags, environment=EMULATOR)


def assert_firing(folder, series, alerts):
    """`series` has the values of each, for ten minutes. Exactly these `alerts` must then fire."""
    query = 'count by (alertname) (ALERTS{alertstate="firing"}) ^ 0'
    expected = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts]
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": own} for name, own in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "10m", "exp_samples": expected}],
    }
    (file := folder / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [case]})
    )
    subprocess.run(["promtool", "test", "rules", file], check=True)


def steady(scrape):
    lines = (line.rpartition(" ") for line in scrape.text.splitlines() if line.startswith("cairn_"))
    return {name: f"{float(value):f}+0x10" for name, _, value in lines}


def test_a_flag_that_forces_the_slow_path_fires_the_alerts(slow, tmp_path):
    (sample,) = slow.named("cairn_slow_path_info", operation="paged_attention")
    assert "--block-size 128" in sample.labels["reason"]
    assert_firing(tmp_path, steady(slow), ["CairnPortableAttention", "CairnSlowPath"])


def test_default_flags_fire_nothing(model, tmp_path):
    scrape = scraped_after_requests(model, "--dtype", "bfloat16", environment=EMULATOR)
    assert scrape.total("cairn_operation_calls_total", operation="paged_attention") > 0
    assert_firing(tmp_path, steady(scrape), [])


def test_the_other_alerts_fire(tmp_path):
    series = {"cairn_kernels_dropped": "1+0x10", "cairn_report_age_seconds": "0+60x10"}
    series |= {"cairn_kv_loads_total": "0+100x10", "cairn_kv_failed_loads_total": "0+10x10"}
    alerts = "CairnKernelsDropped", "CairnTransfersFailing", "CairnWorkersSilent"
    assert_firing(tmp_path, series, alerts)


def test_the_dashboard_the_alerts_and_the_manual_name_live_series(slow):
    live = {sample.name for sample in slow.samples if sample.name.startswith("cairn_")}
    for file in DASHBOARD, ALERTS:
        assert set() < set(re.findall(r"cairn_\w+", file.read_text())) <= live
    rows = re.findall(r"^\| (`[a-z].*?) \|", (ROOT / "docs" / "metrics.md").read_text(), re.M)
    assert {f"cairn_{name}" for name in re.findall(r"`(\w+)`", " ".join(rows))} == live


def test_promtool_accepts_the_series_and_the_dashboards_queries(slow, tmp_path):
    ours = "".join(line for line in slow.text.splitlines(keepends=True) if "cairn_" in line)
    subprocess.run(["promtool", "check", "metrics"], input=ours, text=True, check=True)
    panels = json.loads(DASHBOARD.read_text().replace("$__rate_interval", "5m"))["panels"]
    rules = [{"record": "panel", "expr": t["expr"]} for each in panels for t in each["targets"]]
    (file := tmp_path / "rules.yaml").write_text(
        yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]})
    )
    subprocess.run(["promtool", "check", "rules", "--lint=none", file], check=True)


def test_every_engine_and_rank_reports_through_any_api_server(tiny_qwen3):
    spec = '{"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}'
    flags = "-dp", "2", "-tp", "2", "--api-server-count", "2", "--speculative-config", spec
    scrape = scraped_after_requests(tiny_qwen3, *flags)
    workers = {(s.labels["engine"], s.labels["rank"]) for s in scrape.named("cairn_steps_total")}
    assert workers == {(engine, rank) for engine in "01" for rank in "01"}
    drafted = scrape.total("vllm:spec_decode_num_draft_tokens_total")
    assert scrape.total("cairn_drafts_verified_total", rank="0") >= drafted > 0


def test_the_balance_of_the_experts_shows(tmp_path):
    model, _ = tiny_architecture(tmp_path, "qwen3_moe", num_experts=16, num_experts_per_tok=2)
    balancing = '{"window_size": 2, "step_interval": 2, "num_redundant_experts": 2}'
    flags = "-tp", "2", "--enable-expert-parallel", "--enable-eplb", "--eplb-config", balancing
    scrape = scraped_after_requests(skew(model, range(2, 6)), *flags)
    choices, busiest, moved = (
        scrape.total(f"cairn_{name}_total", rank="0")
        for name in ("expert_choices", "expert_busiest_rank_choices", "experts_moved")
    )
    assert scrape.total("cairn_expert_ranks", rank="0") == 2
    assert choices >= busiest > choices / 2 > 0
    assert moved + scrape.total("cairn_experts_moved_total", rank="1") > 0
