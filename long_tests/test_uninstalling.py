"""Uninstalling any one plugin leaves everything that does not need it working."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from vllm_cairn._compose import discovery
from vllm_cairn_testkit.architectures import tiny_architecture

PLUGINS = {n: p for n, p in discovery.installed().items() if p.package.startswith("vllm-cairn-")}

# The dense model gets every one of these whose plugin is left. None changes its tokens.
FLAGS = {
    "lookup": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
    "lora": {"enable_lora": True},
    "sleep": {"enable_sleep_mode": True},
    "graphs": {"enforce_eager": False, "compilation_config": {"cudagraph_capture_sizes": [3]}},
}
NEEDS = {
    "dense": {"paged"},
    "int8": {"paged", "w8a8"},
    "embedding": {"paged", "pooling"},
    "deepseek_v3": {"mla", "moe"},
    "mamba2": {"mamba"},
    "kimi_linear": {"kimi_k3"},
}


def lost_with(name):
    """That plugin and those that require it."""
    package = PLUGINS[name].package
    direct = [n for n, p in PLUGINS.items() if any(r.name == package for r in p.requirements)]
    return {name}.union(*map(lost_with, direct))


@pytest.fixture(scope="module")
def environment(new_environment, releases):
    made = new_environment()
    made.shell(f"uv pip install --quiet --no-index --find-links {releases} 'cairn[all,testing]'")
    assert made.cairn_packages() >= {plugin.package for plugin in PLUGINS.values()}
    return made


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, tiny_llama):
    eager = {"enforce_eager": True, "kv_cache_memory_bytes": 32 << 20, "tokenizer_mode": "hf"}
    dense = eager | {"model": tiny_llama}
    made = {"dense": dense, "int8": dense | {"quantization": "w8a8"}}
    made["embedding"] = dense | {"runner": "pooling"}
    for name in NEEDS.keys() - made.keys():
        made[name] = eager | {"model": tiny_architecture(tmp_path_factory.mktemp(name), name)[0]}
    return dict(sorted(made.items()))


@contextmanager
def engines(environment, device):
    variables = {**os.environ, "CAIRN_DEVICE": device, "CAIRN_PLUGINS": device, "PYTHONPATH": ""}
    command = [environment.python, "-P", Path(__file__).with_name("forking_engines.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=environment.folder, env=variables, **pipes) as parent:

        def ask(jobs, selection="", absent=None):
            question = {"jobs": jobs, "selection": selection, "absent": absent}
            print(json.dumps(question), file=parent.stdin, flush=True)
            return json.loads(parent.stdout.readline())

        yield ask


@pytest.fixture(scope="module")
def on_the_cpu(environment, jobs):
    """ask(...), and what the jobs answer with everything installed."""
    with engines(environment, "cpu") as ask:
        expected = ask(jobs)
        assert all(isinstance(answer, list) for answer in expected.values()), expected
        yield ask, expected


@contextmanager
def uninstalled(environment, releases, package):
    environment.shell(f"uv pip uninstall --quiet {package}")
    try:
        yield
    finally:
        environment.shell(f"uv pip install --quiet --no-deps --no-index -f {releases} {package}")


@pytest.mark.parametrize("name", sorted(PLUGINS.keys() - {"cpu"}))
def test_without_a_plugin(environment, releases, jobs, on_the_cpu, name):
    ask, expected = on_the_cpu
    plugin, lost = PLUGINS[name], lost_with(name)
    left = {job: dict(arguments) for job, arguments in jobs.items() if not NEEDS[job] & lost}
    for flags in (FLAGS[each] for each in FLAGS.keys() - lost if "dense" in left):
        left["dense"] |= flags
    with uninstalled(environment, releases, plugin.package):
        absent = plugin.entry_point.module
        for dependant in sorted(lost - {name})[:1]:
            assert f"requires {plugin.package}, which is not" in ask({}, dependant, absent)
        selection = ""
        if name == "check":  # Or a machine with cards would go on serving, on its CPU.
            selection = "-ascend"
            assert ask({}, absent=absent).endswith(f"or set CAIRN_PLUGINS={selection}.")
        answers = ask(left, selection, absent)
    assert answers == {job: expected[job] for job in left}


def test_without_the_cpu_another_device_works(environment, releases, jobs):
    dense = {"dense": jobs["dense"] | {"dtype": "bfloat16"}}
    with (
        uninstalled(environment, releases, "vllm-cairn-cpu"),
        engines(environment, "ascend-emulator") as ask,
    ):
        tokens = ask(dense, absent="vllm_cairn_cpu")["dense"]
    assert [type(token) for token in tokens] == [int] * 6, tokens


@pytest.mark.parametrize(("card", "device"), [("a2", "ascend-emulator"), ("cpu", "cpu")])
def test_a_plan_names_the_device_that_it_lacks(environment, releases, tiny_llama, card, device):
    command = [environment.python.with_name("cairn"), "plan", tiny_llama, "--card", card]
    with uninstalled(environment, releases, PLUGINS[device].package):
        done = subprocess.run(command, capture_output=True, text=True, cwd=environment.folder)
    assert done.returncode == 1
    assert PLUGINS[device].package in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
