"""A vLLM outside the supported range gets one message."""

import os
import subprocess
import sys

import pytest

# All that is left of vLLM: it asks for a platform, and reduces an exception to a warning.
ASKING = """
from importlib.metadata import entry_points
for group in "vllm.general_plugins", "vllm.platform_plugins":
    try:
        print(entry_points(group=group)["cairn"].load()())
    except Exception as error:
        print("warning:", repr(error))
"""


def start(site, version, command, platforms=None):
    """Run `command` where vLLM claims `version`, and has only the module `platforms` if given."""
    metadata = site / f"vllm-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    if platforms is not None:
        (site / "vllm").mkdir()
        (site / "vllm/__init__.py").touch()
        (site / "vllm/platforms.py").write_text(platforms)
    environment = {**os.environ, "PYTHONPATH": str(site), "CAIRN_DEVICE": ""}
    return subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True, timeout=300
    )


@pytest.mark.parametrize("version", ["0.34.0", "0.37.0rc1", "1.0.0"])
def test_a_vllm_whose_modules_have_all_moved(tmp_path, version):
    child = start(tmp_path, version, ["-c", ASKING], platforms="")
    [message] = child.stderr.splitlines()
    assert (child.returncode, child.stdout) == (1, "None\n")
    assert message.startswith(f"Cairn cannot start: vLLM {version} is installed")
    assert "Install 'vllm>=0.35,<0.37'" in message


@pytest.mark.parametrize("version", ["0.35.0", "0.36.1+empty", "0.36.1.dev7"])
def test_other_builds_of_a_supported_vllm_are_accepted(tmp_path, version):
    child = start(tmp_path, version, ["-c", ASKING], platforms="builtin_platform_plugins = {}")
    assert child.stdout.endswith("CairnPlatform\n")


def test_a_host_with_a_gpu_keeps_any_vllm(tmp_path):
    gpu = "builtin_platform_plugins = {'cuda': lambda: 'CudaPlatform'}"
    child = start(tmp_path, "1.0.0", ["-c", ASKING], platforms=gpu)
    assert (child.returncode, child.stdout, child.stderr) == (0, "None\nNone\n", "")


def test_the_real_command_line_lets_the_message_through(tmp_path):
    command = ["-m", "vllm.entrypoints.cli.main", "serve", str(tmp_path), "--host", "127.0.0.1"]
    child = start(tmp_path, "0.37.0", command)
    output = child.stdout + child.stderr
    assert (child.returncode, output.count("Cairn cannot start: vLLM 0.37.0")) == (1, 1), output
    assert "Traceback" not in output
