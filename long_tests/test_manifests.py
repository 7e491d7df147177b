"""deploy/kubernetes, without a cluster: against Kubernetes' schemas and the programs it starts."""

import json
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Event, Thread

import httpx
import kubernetes_validate
import pytest
import yaml

from vllm_cairn_testkit.checkpoints import tiny_checkpoint

FOLDER = Path(__file__).parents[1] / "deploy/kubernetes"
FILES = {file.stem: list(yaml.safe_load_all(file.read_text())) for file in FOLDER.glob("*.yaml")}
DEPLOYMENTS = {
    f"{file}/{each['metadata']['name']}": each["spec"]
    for file in sorted(FILES)
    for each in FILES[file]
    if each["kind"] == "Deployment"
}
ROUTER = "split/cairn-router"
SERVERS = [name for name in DEPLOYMENTS if name != ROUTER]
PROBES = "startupProbe", "readinessProbe", "livenessProbe"


def container(name):
    (only,) = DEPLOYMENTS[name]["template"]["spec"]["containers"]
    return only


def flags(name):
    return dict(each.split("=", 1) for each in container(name)["args"] if "=" in each)


@pytest.mark.parametrize("version", ["1.30", "1.37"])
@pytest.mark.parametrize("file", sorted(FILES))
def test_every_resource_fits_its_schema(file, version):
    for resource in FILES[file]:
        assert kubernetes_validate.validate(resource, version, strict=True) == version


def test_the_schema_notices_a_misspelt_field():
    misspelt = json.loads(json.dumps(FILES["cpu"][0]).replace("livenessProbe", "livelinessProbe"))
    with pytest.raises(kubernetes_validate.ValidationError, match="livelinessProbe"):
        kubernetes_validate.validate(misspelt, "1.37", strict=True)


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_names_and_ports_lead_somewhere(name):
    file, own = name.split("/")
    pod, (port,) = DEPLOYMENTS[name]["template"], container(name)["ports"]
    (service,) = (r for r in FILES[file] if (r["kind"], r["metadata"]["name"]) == ("Service", own))
    for selector in service["spec"]["selector"], DEPLOYMENTS[name]["selector"]["matchLabels"]:
        assert selector.items() <= pod["metadata"]["labels"].items()
    assert port["containerPort"] == int(flags(name)["--port"])
    targets = {container(name)[probe]["httpGet"]["port"] for probe in PROBES}
    assert targets | {each["targetPort"] for each in service["spec"]["ports"]} == {port["name"]}
    mounts, volumes = container(name).get("volumeMounts", []), pod["spec"].get("volumes", [])
    assert {each["name"] for each in mounts} == {each["name"] for each in volumes}


@pytest.mark.parametrize("name", SERVERS)
def test_kubernetes_waits_for_a_start_and_for_a_drain(name):
    start = container(name)["startupProbe"]
    patience = DEPLOYMENTS[name]["progressDeadlineSeconds"]
    assert patience > start["periodSeconds"] * start["failureThreshold"]
    pause = container(name)["lifecycle"]["preStop"]["sleep"]["seconds"]
    grace = DEPLOYMENTS[name]["template"]["spec"]["terminationGracePeriodSeconds"]
    assert grace >= pause + int(flags(name)["--shutdown-timeout"]) + 30


@pytest.mark.parametrize("name", [name for name in SERVERS if not name.startswith("cpu/")])
def test_a_command_for_cards_would_start(name, tmp_path):
    """The CPU's really starts, in test_deploying.py."""
    program, verb, _, *words = container(name)["args"]
    assert (program, verb) == ("vllm", "serve")
    cards = container(name)["resources"]["limits"]["huawei.com/Ascend910"]
    assert cards == int(flags(name)["--tensor-parallel-size"])
    model = tiny_checkpoint(tmp_path, "qwen3", head_dim=128, max_position_embeddings=16384)
    command = ["cairn", "plan", model, *words, "--card=a2", "--weights=bf16", "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    plan = json.loads(done.stdout)
    assert (plan["refusals"], plan["starts"], done.returncode) == ([], True, 0)


def test_the_documented_plans_start():
    page = (FOLDER.parents[1] / "docs/operating.md").read_text()
    commands = re.findall(r"(?m)^\./run (cairn plan .*)", page)
    assert [subprocess.call(command.split()) for command in commands] == [0, 0]


def test_only_the_router_and_prometheus_reach_the_sides_from_outside():
    (policy,) = (each["spec"] for each in FILES["split"] if each["kind"] == "NetworkPolicy")

    def chosen(selector):
        labels = {
            name: spec["template"]["metadata"]["labels"] for name, spec in DEPLOYMENTS.items()
        }
        wanted = selector["podSelector"]["matchLabels"].items()
        return {name for name in labels if wanted <= labels[name].items()}

    any_port, api = policy["ingress"]
    sides = {"split/cairn-prefill", "split/cairn-decode"}
    assert chosen(policy) == chosen(*any_port["from"]) == sides
    assert (chosen(api["from"][0]), api["ports"]) == ({ROUTER}, [{"port": "http"}])


class Side(ThreadingHTTPServer):
    """Stands for a prefiller or a decoder, and answers when it is told to."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Answers)
        self.asked, self.may_answer = Event(), Event()
        Thread(target=self.serve_forever, daemon=True).start()


class Answers(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({"port": self.server.server_port, "kv_transfer_params": {}}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.asked.set()
        self.server.may_answer.wait(60)
        self.do_GET()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def test_the_router_answers_its_probes_and_drains():
    with ExitStack() as undo:
        sides = {name: undo.enter_context(Side()) for name in ("prefill", "decode")}
        port, words = free_port(), " ".join(container(ROUTER)["args"])
        for name, side in sides.items():
            undo.callback(side.shutdown)
            service = f"cairn-{name}:{flags(f'split/cairn-{name}')['--port']}"
            assert f"--{name}=http://{service}" in words
            words = words.replace(service, f"127.0.0.1:{side.server_port}")
        words = re.sub(r"--port=\d+", f"--port={port}", words).replace("0.0.0.0", "127.0.0.1")
        program, *arguments = words.split()
        arguments += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
        router = subprocess.Popen([Path(sys.executable).with_name(program), *arguments])
        undo.callback(router.wait)
        undo.callback(router.kill)

        client = undo.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60))
        paths = [container(ROUTER)[probe]["httpGet"]["path"] for probe in PROBES]
        for _ in range(300):
            with suppress(httpx.ConnectError):
                if client.get(paths[0]).is_success:
                    break
            time.sleep(0.1)
        assert [client.get(path).status_code for path in paths] == [200] * 3

        def stop_midway():
            sides["prefill"].may_answer.set()
            sides["decode"].asked.wait(60)
            router.terminate()
            time.sleep(1)
            sides["decode"].may_answer.set()

        Thread(target=stop_midway, daemon=True).start()
        answer = client.post("/v1/completions", json={"model": "model", "prompt": "Hello"})
        assert sides["prefill"].asked.is_set()
        assert answer.json()["port"] == sides["decode"].server_port
        assert router.wait(60) in (0, -15)
