"""The commands of the README and the docs, run in a fresh clone. It needs root and iproute2."""

import json
import os
import re
import subprocess
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest

from vllm_cairn_testkit.manual import Shell, blocks

ROOT = Path(__file__).parents[1]
BLOCKS = blocks(ROOT)
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = SMALL, SMALL.replace("135M", "360M"), "HuggingFaceTB/SmolVLM-256M-Instruct"
MODELS += ("openai/whisper-tiny",)
PLACEHOLDERS = {"./run COMMAND", "./run python", "./run pytest PATH"}
claimed = set()


def block(page, phrase):
    """The commands of the one block that has `phrase`, which some test must then run."""
    page = page if page == "README.md" else f"docs/{page}"
    found = [each for each in BLOCKS if each.page == page and phrase in "\n".join(each.commands)]
    assert len(found) == 1, f"{page} has {len(found)} blocks with '{phrase}'."
    claimed.update(found)
    return found[0].commands


def given(*places):
    found = [block(*place.split(": ", 1)) for place in places]
    return pytest.mark.parametrize("commands", found, ids=places)


def snippet(page, phrase, language="python"):
    found = re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())
    (own,) = (each for each in found if phrase in each)
    return own


def on_this_host(command):
    return re.sub(r"\b(FIRST|HOST|PREFILLER|DECODER)\b", "127.0.0.1", command)


@pytest.fixture(scope="module")
def shell(repository, tmp_path_factory):
    clone, namespace = tmp_path_factory.mktemp("user") / "cairn", f"cairn-manual-{os.getpid()}"
    subprocess.run(["git", "clone", "--quiet", repository, clone], check=True)
    subprocess.run(["git", "fetch", "--quiet", ROOT], cwd=clone, check=True)  # For the release.
    subprocess.run(["ip", "netns", "add", namespace], check=True)
    try:
        subprocess.run(["ip", "-n", namespace, "link", "set", "lo", "up"], check=True)
        made = Shell(clone, namespace)
        download = f"""
from huggingface_hub import snapshot_download
files = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
folders = [snapshot_download(name, allow_patterns=files) for name in {MODELS}]
print(folders[0])
"""
        small = made.run("./run python", online=True, given=download).splitlines()[-1]
        (clone / "MODEL").symlink_to(small)
        yield made
    finally:
        subprocess.run(["ip", "netns", "delete", namespace], check=True)


def post(shell, path, body, port=8000):
    flags = "-sS --fail-with-body -H 'Content-Type: application/json' -d @-"
    return json.loads(shell.run(f"curl {flags} 127.0.0.1:{port}{path}", given=json.dumps(body)))


def check_chat(shell, preamble="", port=8000):
    question = {"role": "user", "content": f"{preamble}What is the capital of France?"}
    body = {"messages": [question], "max_tokens": 16, "temperature": 0}
    assert "Paris" in str(post(shell, "/v1/chat/completions", body, port)["choices"])


def total(shell, series, port=8000):
    """The sum of the samples on /metrics whose name and labels match."""
    page = shell.run(f"curl -sf 127.0.0.1:{port}/metrics")
    return sum(map(float, re.findall(rf"(?m)^{series}.* (\S+)$", page)))


def with_the_client(shell, code):
    start = snippet("README.md", "OpenAI").partition("reply =")[0]
    return shell.run("./run python", given=start + code)


def plugins_in_use(started):
    return re.findall(r"(\S+) \d", re.search("; plugins: (.*)", started.log.read_text())[1])


# Serving.


@given("README.md: vllm serve")
def test_the_quick_start(shell, commands):
    serve, tox = commands
    with shell.serve(serve):
        assert shell.run("./run python", given=snippet("README.md", "OpenAI")).strip()
        check_chat(shell)
    assert "core: OK" in shell.run(f"{tox} -e core", online=True)  # CI runs all of it.


@given("quantization.md: w8a8", "int8-cache.md: vllm serve")
def test_quantizing(shell, commands):
    for command in commands:
        with shell.serve(command) as started:
            check_chat(shell)
            assert command.split()[-1].replace("int8", "int8_cache") in plugins_in_use(started)


@given("serving.md: serve.yaml")
def test_a_configuration_file(shell, commands):
    (shell.folder / "serve.yaml").write_text(snippet("docs/serving.md", "serve.yaml", "yaml"))
    with shell.serve(*commands) as started:
        check_chat(shell)
        assert '"max_model_len":2048' in shell.run("curl -sf 127.0.0.1:8000/v1/models")
        assert "w8a8" in plugins_in_use(started)
    assert "4,096" in shell.run("./run cairn plan MODEL --config serve.yaml --card cpu")


@given("serving.md: hermes")
def test_tool_calls(shell, commands):
    code = snippet("docs/serving.md", "tools=").replace("tools=", "temperature=0, tools=")
    with shell.serve(*commands):
        with_the_client(shell, code)
        # This model calls no tool of its own accord.
        forced = with_the_client(shell, code.replace("tools=", "tool_choice='required', tools="))
    assert "name='weather'" in forced


@given("serving.md: --reasoning-parser")
def test_reasoning(shell, commands, tmp_path):
    from vllm_cairn_testkit.checkpoints import tiny_checkpoint
    from vllm_cairn_testkit.images import special_tokenizer

    tiny_checkpoint(tmp_path, "qwen3", vocab_size=320)
    tokenizer = special_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = "{{ messages[0].content }}<think>"
    tokenizer.save_pretrained(tmp_path)
    body = {"messages": [{"role": "user", "content": "Why?"}], "max_tokens": 8}
    body |= {"thinking_token_budget": 5, "allowed_token_ids": tokenizer.encode("a")}
    with shell.serve(commands[0].replace("MODEL", str(tmp_path))):
        message = post(shell, "/v1/chat/completions", body)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("aaaaa", "aa")


@given("serving.md: SmolVLM")
def test_images(shell, commands):
    from PIL import Image

    Image.new("RGB", (200, 200), "red").save(shell.folder / "photo.png")
    code = snippet("docs/serving.md", "photo.png").replace("messages=", "temperature=0, messages=")
    with shell.serve(*commands):
        assert "red" in with_the_client(shell, f"{code}print(reply.choices[0].message.content)")


@given("serving.md: whisper")
def test_sound(shell, commands):
    from vllm_cairn_testkit.speech import as_file, spoken

    (shell.folder / "speech.wav").write_bytes(as_file(spoken("The weather is nice today."))[1])
    serve, curl = commands
    with shell.serve(serve):
        assert "today" in shell.run(curl)


@given("speculation.md: suffix")
def test_drafts(shell, commands):
    with shell.serve(*commands) as started:
        assert "suboptimal" not in started.log.read_text()
        check_chat(shell, "The capital of France is Paris. ")
        assert total(shell, "vllm:spec_decode_num_accepted_tokens_total")


@given("speculation.md: train_dspark")
def test_training_a_draft(shell, commands):
    train, serve = commands
    shell.run(f"{train} --answers 20 --minutes 0.1")
    with shell.serve(serve):
        check_chat(shell)
        assert total(shell, "vllm:spec_decode_num_draft_tokens_total")


@given("faults.md: soak")
def test_the_soak(shell, commands):
    serve, soak = commands
    with shell.serve(serve.removesuffix("&")) as started:
        assert "canar" in shell.run(soak.replace("$!", str(started.process.pid)))


@given("hosts.md: --nnodes")
def test_two_nodes(shell, commands):
    first, second = (f"./run {on_this_host(each)}" for each in commands)
    with shell.start(second), shell.serve(first):
        check_chat(shell)


# Sharing caches.

LONG = "Stones mark the path. " * 40
LOADED = 'vllm:prompt_tokens_by_source_total.*source="external_kv_transfer"'


@given("split.md: kv_producer")
def test_split_prefill(shell, commands):
    install, prefiller, decoder, router = map(on_this_host, commands)
    shell.run(install, online=True)
    with shell.serve(prefiller, 8100), shell.serve(decoder, 8200), shell.serve(router):
        check_chat(shell, LONG)
        assert total(shell, LOADED, 8200) > 200
        for series in "kv_loads", "kv_loaded_bytes", "kv_load_seconds":
            assert total(shell, f"cairn_{series}_total", 8200)


@given("split.md: --kv-offloading-size")
def test_offloading(shell, commands):
    with shell.serve(f"VLLM_SERVER_DEV_MODE=1 {commands[0]}"):
        check_chat(shell, LONG)
        check_chat(shell)  # A step, in which the last blocks are saved.
        shell.run("curl -sf -X POST 127.0.0.1:8000/reset_prefix_cache")
        check_chat(shell, LONG)
        assert total(shell, LOADED) > 150
        assert all(total(shell, f"cairn_offload_{way}_blocks_total") for way in ("save", "load"))


@given("split.md: mooncake_master")
def test_the_store(shell, commands):
    shell.run(block("split.md", "kv_producer")[0], online=True)
    master, serve = map(on_this_host, commands)
    with shell.start(master), shell.serve(f"VLLM_SERVER_DEV_MODE=1 {serve}"):
        check_chat(shell, LONG)
        check_chat(shell)
        shell.run("curl -sf -X POST 127.0.0.1:8000/reset_prefix_cache")
        check_chat(shell, LONG)
        assert total(shell, LOADED) > 150
        assert all(total(shell, f"cairn_store_{way}_blocks_total") for way in ("save", "load"))


# Tools.


@given("planning.md: cairn plan", "operating.md: cairn plan", "README.md: cairn plan")
def test_planning(shell, commands):
    families = tomllib.loads((ROOT / "benchmarks/families.toml").read_text())["family"]
    for name in "DeepSeek-V3", "Qwen3-32B":
        family = next(each for each in families if each.get("published") == name)
        (shell.folder / name).mkdir(exist_ok=True)
        config = json.dumps(family["otherwise"]).replace('"null"', "null")
        (shell.folder / name / "config.json").write_text(config)
    for command in commands:
        assert "tokens" in shell.run(command)


@given("README.md: cairn plugins", "architecture.md: cairn plugins", "README.md: cairn doctor")
def test_looking_at_the_installation(shell, commands):
    assert "cpu" in shell.run(*commands)


@given(
    "plugins.md: tools/public_api.py",
    "api.md: tools/",
    "hooks.md: tools/",
    "development.md: catalogue.py",
    "development.md: count_reliance.py",
)
def test_generated_files_are_current(shell, commands):
    for command in commands:
        shell.run(command)
    assert shell.run("git diff --stat") == ""


@given("development.md: pip freeze")
def test_listing_the_versions(shell, commands):
    assert f"vllm=={version('vllm')}" in shell.run(*commands)


@given("development.md: vllm==VERSION")
def test_fetching_another_vllm(shell, commands, tmp_path):
    command = commands[0].replace("VERSION", "0.35.0").replace("/tmp/new", str(tmp_path))
    shell.run(command, online=True)
    assert (tmp_path / "vllm-0.35.0.dist-info").is_dir()


TUTORIAL = [block("plugins.md", phrase) for phrase in ("new-plugin", "tiny-basalt", "tox -c")]


@given("architecture.md: --editable FOLDER")
def test_writing_a_plugin(shell, commands):
    (new, install, test), (save, serve), building = TUTORIAL
    shell.run(new)
    shell.run(install, online=True)
    shell.run(commands[0].replace("FOLDER", "../basalt"), online=True)
    assert " passed" in shell.run(test)
    shell.run(save)
    with shell.serve(serve):
        body = {"prompt": "a cairn, a cairn", "max_tokens": 9, "ignore_eos": True}
        assert post(shell, "/v1/completions", body)["usage"]["completion_tokens"] == 9
    assert " passed" in shell.run("\n".join(building), online=True)
    assert list(shell.folder.glob("../basalt/dist/*.whl"))


# Benchmarks, cut short.


@given("performance.md: llama-3b", "performance.md: speech.py")
def test_a_benchmark_beside_a_server(shell, commands):
    serve, benchmark = commands
    with shell.serve(serve):
        assert re.search(r"\| cairn \| \d|, ratio \d", shell.run(f"{benchmark} --rounds 1"))


SHORTENED = {
    "drafts.py": "--rounds 1 --workloads document",
    "architectures.py": "--rounds 1",
    "sparse.py": "--rounds 1 --contexts 16",
    "ascend_steps.py": "--only Qwen3-32B --layers 2",
}


@given(*(f"performance.md: benchmarks/{name}" for name in SHORTENED))
def test_a_benchmark(shell, commands):
    command = commands[0].removesuffix(" [CONFIGS]")
    flags = SHORTENED[re.search(r"\w+\.py", command)[0]]
    assert re.search(r"\| .*\d\.\d", shell.run(f"{command} {flags}"))


def test_every_command_is_run_or_says_what_it_needs():
    tox = (ROOT / "tox.ini").read_text()
    for each in BLOCKS - claimed:
        words = each.commands[0].split()
        # test_installing.py and test_deploying.py read that page.
        if each.needs or each.page == "docs/installing.md" or each.commands[0] in PLACEHOLDERS:
            continue
        assert len(each.commands) == 1, each
        if words[:2] == ["./run", "tox"]:
            for name in re.split("[,-]", words[3]) if words[2:] else ():
                assert re.search(rf"(?m)^ +{name}: ", tox), each
        elif words[:2] == ["./run", "pytest"]:
            assert (ROOT / next(word for word in words if "/" in word[2:])).exists(), each
        else:
            assert f"matrix: {' '.join(words[1:])} " in tox, each
