"""The series of a real server, with a stranger's plugin that is the manual's example."""

import os
import re
import signal
from pathlib import Path

import psutil
from openai import OpenAI

from vllm_cairn_testkit.scraping import Scrape
from vllm_cairn_testkit.servers import server

MANUAL = Path(__file__).parents[4] / "docs" / "metrics.md"
NAME = 'a "quoted"\\name'


def test_a_server_reports_what_its_worker_did_even_while_that_is_stuck(tiny_llama, install_plugin):
    install_plugin("arrivals", re.search("```python\n(.*?)```", MANUAL.read_text(), re.S)[1])
    with server(tiny_llama, "--served-model-name", NAME, "--no-async-scheduling") as running:
        running.wait_until_ready()
        before = Scrape.of(running.url)
        OpenAI(base_url=f"{running.url}/v1", api_key="none").completions.create(
            model=NAME, prompt=[5, 6, 7], max_tokens=10, extra_body={"ignore_eos": True}
        )
        after = Scrape.of(running.url)

        children = psutil.Process(running.process.pid).children()
        (engine,) = (each for each in children if "EngineCor" in each.name())
        os.kill(engine.pid, signal.SIGSTOP)
        try:
            stuck = Scrape.of(running.url)
        finally:
            os.kill(engine.pid, signal.SIGCONT)

    def gain(name):
        return after.total(name, model_name=NAME, engine="0", rank="0") - before.total(name)

    assert gain("cairn_steps_total") == 10
    assert gain("cairn_graph_replays_total") + gain("cairn_graph_misses_total") == 10
    assert gain("cairn_graph_replays_total") >= 9
    assert gain("cairn_step_host_seconds_total") > 0
    assert gain("cairn_arrivals_total") == 1
    assert after.total("cairn_operation_calls_total", operation="linear", provider="cpu") > 0
    assert after.total("cairn_portable_calls_total", operation="linear") == 0
    assert after.total("cairn_plugin_info", plugin="arrivals", version="1.0") == 1
    assert after.total("vllm:generation_tokens_total") == 10

    assert stuck.total("cairn_steps_total") == after.total("cairn_steps_total")
    assert stuck.total("cairn_report_age_seconds") >= 1
