"""What `cairn new-plugin` writes, from wheels and in environments that have nothing else of Cairn.

Third-party packages are links to the project's own, which spares installing torch for each.
"""

import functools
import os
import re
import subprocess
import sys
import threading
import venv
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import requests

from vllm_cairn_testkit.servers import server

ROOT = Path(__file__).parents[1]
KINDS = "model", "drafter", "attention", "quant"
PACKAGES = {
    "vllm-cairn": "core",
    "vllm-cairn-cpu": "plugins/devices/cpu",
    "vllm-cairn-devtools": "plugins/tools/devtools",
    "vllm-cairn-graphs": "plugins/runtime/graphs",
    "vllm-cairn-lookup": "plugins/spec_decode/lookup",
    "vllm-cairn-paged": "plugins/attention/paged",
    "vllm-cairn-pp": "plugins/parallel/pp",
    "vllm-cairn-testkit": "testkit",
    "vllm-cairn-verify": "plugins/spec_decode/verify",
}
TOX = sys.executable, "-m", "tox", "-x", "testenv:tests.deps="


def run(*command, cwd=None, status=0, **variables):
    done = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def install(python, wheels, *packages):
    options = "--no-index", "--no-deps", "--no-build-isolation", "--find-links", wheels
    run(python, "-m", "pip", "install", *options, *packages)


def clean_environment(folder, wheels, *packages):
    """Returns its Python."""
    venv.create(folder, symlinks=True)
    run(python := folder / "bin/python", ROOT / "tools/share_packages.py")
    install(python, wheels, *packages)
    return python


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    for source in PACKAGES.values():
        run(sys.executable, "-m", "hatchling", "build", "-twheel", "-d", folder, cwd=ROOT / source)
    return str(folder)


@pytest.fixture(scope="module")
def new_plugin(tmp_path_factory, wheels):
    """The command as the wheels have it."""
    packages = "vllm-cairn", "vllm-cairn-devtools"
    python = clean_environment(tmp_path_factory.mktemp("core"), wheels, *packages)
    return functools.partial(run, python.with_name("cairn"), "new-plugin")


@pytest.fixture
def index():
    """The address of an index that has no package, and the paths that it was asked for."""
    asked = []

    class Empty(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Empty) as listener:
        threading.Thread(target=listener.serve_forever).start()
        yield f"http://127.0.0.1:{listener.server_port}/simple", asked
        listener.shutdown()


def tox_tests(folder, status, **variables):
    run(*TOX, "-e", "tests", "--notest", cwd=folder, VIRTUALENV_NO_SEED="1")
    run(folder / ".tox/tests/bin/python", ROOT / "tools/share_packages.py")
    return run(*TOX, "-e", "tests", cwd=folder, status=status, VIRTUALENV_NO_SEED="1", **variables)


@pytest.mark.parametrize("kind", KINDS)
def test_it_passes_its_own_tests(tmp_path, new_plugin, wheels, index, kind):
    new_plugin(tmp_path / "basalt-rock", "--kind", kind)
    address, asked = index
    output = tox_tests(tmp_path / "basalt-rock", 0, CAIRN_WHEELS=wheels, PIP_INDEX_URL=address)
    print(output)
    assert "vllm-cairn-basalt-rock" in output
    assert " passed" in output
    assert "skipped" not in output
    assert asked == []


def test_without_cairns_wheels_tox_stops_and_asks_no_index(tmp_path, new_plugin, index):
    new_plugin(folder := tmp_path / "basalt", "--kind", "model")
    address, asked = index
    output = tox_tests(folder, 1, CAIRN_WHEELS="", PIP_INDEX_URL=address)
    assert "\nCAIRN_WHEELS is not a folder" in output
    output = tox_tests(folder, 1, CAIRN_WHEELS=str(tmp_path), PIP_INDEX_URL=address)
    assert "No matching distribution found for vllm-cairn" in output
    assert asked == []


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["a", "the_longest_allowed_name"])
def test_it_passes_ruff(tmp_path, new_plugin, kind, name):
    new_plugin(tmp_path, "--kind", kind, "--name", name)
    ruff = ROOT / ".venv/bin/ruff"
    assert "All checks passed" in run(ruff, "check", cwd=tmp_path)
    assert "already formatted" in run(ruff, "format", "--check", cwd=tmp_path)


def test_the_tutorial(tmp_path, new_plugin, wheels):
    page = (ROOT / "docs/plugins.md").read_text()
    plain_norm, norm, use = re.findall(r"```python\n(.*?)\n```", page, re.DOTALL)
    new_plugin(folder := tmp_path / "basalt", "--kind", "model")
    python = clean_environment(tmp_path / "venv", wheels, *PACKAGES)
    run("uv", "pip", "install", "--python", python, "--no-deps", "--editable", folder)
    test = functools.partial(run, python, "-m", "pytest", "-x", folder)

    def replace(name, old, new):
        text = (folder / name).read_text()
        assert text.count(old) == 1
        (folder / name).write_text(text.replace(old, new))

    mlp, rotary = "self.mlp = linears(", "self.rotary = get_rope("
    replace("tests/plain_model.py", mlp, f"{plain_norm}\n        {mlp}")
    replace("tests/plain_model.py", "rotate(query)", "rotate(attention.q_norm(query))")
    assert "q_norm" in test(status=1)
    layers, rotation = "src/vllm_cairn_basalt/_layers.py", "query, key = self.rotary("
    replace(layers, rotary, f"{norm}\n        {rotary}")
    replace(layers, rotation, f"{use}\n        {rotation}")
    assert " passed" in test()
    run("uv", "build", "--no-build-isolation", "--python", python, folder)
    assert list(folder.glob("dist/vllm_cairn_basalt-*.whl"))


def answers(*arguments):
    """A server's tokens for greedy and seeded requests, and its counters of drafts."""
    small = "--dtype=float32", "--max-model-len=128", "--max-num-seqs=4"
    request = {"max_tokens": 64, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    request["prompt"] = ["a cairn, a cairn, a cairn", "x", "stone upon stone upon stone"]
    tokens = []
    with server(*arguments, *small, f"--kv-cache-memory-bytes={32 << 20}") as started:
        started.wait_until_ready()
        for heat in 0, 0.7:
            body = request | {"temperature": heat}
            reply = requests.post(f"{started.url}/v1/completions", json=body, timeout=300)
            assert reply.ok, reply.text
            tokens += [choice["token_ids"] for choice in reply.json()["choices"]]
        metrics = requests.get(f"{started.url}/metrics", timeout=60).text.splitlines()
    prefix = "vllm:spec_decode_num_"
    drafts = (line.removeprefix(prefix) for line in metrics if line.startswith(prefix))
    return tokens, {line.partition("{")[0]: float(line.split()[-1]) for line in drafts}


def test_a_model_is_served_in_a_pipeline_with_drafts(tmp_path, new_plugin, wheels, monkeypatch):
    new_plugin(folder := tmp_path / "basalt", "--kind", "model")
    python = clean_environment(tmp_path / "venv", wheels, *PACKAGES, folder)
    run(python, folder / "tests/plain_model.py", checkpoint := str(tmp_path / "tiny"))
    monkeypatch.setattr(sys, "executable", str(python))  # Which `server` starts.

    plain, _ = answers(checkpoint, "--enforce-eager")
    drafted, counters = answers(
        checkpoint,
        "--pipeline-parallel-size=2",
        '--speculative-config={"method": "ngram", "num_speculative_tokens": 3, '
        '"prompt_lookup_min": 1, "prompt_lookup_max": 3}',
    )
    print(counters)
    assert [len(tokens) for tokens in plain] == [64] * 6
    assert drafted == plain
    assert 0 < counters["accepted_tokens_total"] < counters["draft_tokens_total"]
