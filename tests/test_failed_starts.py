"""A start that fails ends in one message, with the cause and the remedy."""

import subprocess
import sys

import pytest

from vllm_cairn_testkit.images import tiny_seeing
from vllm_cairn_testkit.servers import server


def last_words(*arguments, **environment):
    with server(*arguments, environment=environment) as failing:
        return failing.last_words()


def test_a_feature_whose_plugin_is_absent(tiny_llama):
    message = last_words(tiny_llama, CAIRN_PLUGINS="cpu")
    assert "uses 'decoder' attention" in message
    assert "vllm-cairn-paged" in message


@pytest.mark.slow
def test_an_architecture_whose_plugin_is_absent(tmp_path):
    model = tiny_seeing(tmp_path, "kimi_k3").path
    assert "vllm-cairn-kimi-k3" in last_words(model, CAIRN_PLUGINS="-kimi_k3")


@pytest.mark.slow
def test_a_flag_whose_plugin_is_absent(tiny_llama):
    message = last_words(tiny_llama, "--enable-lora", CAIRN_PLUGINS="-lora")
    assert "'lora', which no plugin in use provides. vllm-cairn-lora is installed but" in message


@pytest.mark.slow
def test_a_misspelt_option(tiny_llama):
    message = last_words(tiny_llama, "--additional-config", '{"cpu_treads": 1}')
    assert "'cpu_treads', which no plugin in use reads. Did you mean 'cpu_threads'?" in message


@pytest.mark.slow
def test_a_cache_too_small_for_the_context(tiny_llama):
    message = last_words(tiny_llama, "--kv-cache-memory-bytes", "20000")
    assert "one request of 512 tokens needs" in message
    assert "Lower --max-model-len" in message


@pytest.mark.slow
def test_a_plugin_that_fails_to_import(tiny_llama, install_plugin):
    install_plugin("broken", "import a_missing_library")
    message = last_words(tiny_llama)
    assert "(vllm-cairn-broken 1.0) failed to import" in message
    assert "a_missing_library" in message
    assert "CAIRN_PLUGINS=-broken" in message


@pytest.mark.slow
def test_a_layout_that_vllm_itself_refuses(tiny_llama):
    message = last_words(tiny_llama, "--tensor-parallel-size", "3")
    assert "The nearest that works is --tensor-parallel-size 2." in message


@pytest.mark.parametrize("device", ["cpu", "ascend-emulator"])
def test_loading_a_device_imports_nothing_of_vllm(device):
    """Or it would fail, whenever vLLM asks for its platform in the middle of such a module."""
    program = (
        "import sys; from vllm_cairn import startup;"
        f"startup.device_offers(startup.compose())['{device}'].load();"
        "assert 'vllm' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
