"""What is decided before Mooncake is loaded. The tox environment `split` runs the real one."""

import sys

import pytest
from vllm.config import KVTransferConfig

from vllm_cairn import StartupError
from vllm_cairn_mooncake._handover import MooncakeConnector, MooncakeOptions, _Engine
from vllm_cairn_testkit.engines import refusal


def transfer(connector="MooncakeConnectorV1", **extra):
    return {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": extra}


def test_vllm_ascends_options_and_its_variable(monkeypatch):
    sizes = {"dp_size": 2, "tp_size": 8}
    given = KVTransferConfig(**transfer(prefill=sizes, decode=sizes, use_ascend_direct=True))
    monkeypatch.delenv("VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", raising=False)
    assert MooncakeConnector._options_of(given).kv_lease_duration == 30
    monkeypatch.setenv("VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", "480")
    assert MooncakeConnector._options_of(given).kv_lease_duration == 480


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (transfer(time_out=5), "unknown field `time_out`"),
        (transfer("MooncakeLayerwiseConnector", timeout=0), "timeout"),
        (transfer("MultiConnector", connectors=[transfer(prefill=8)]), "prefill"),
        (transfer("MooncakeConnectorV9"), "MooncakeConnectorV9"),
    ],
)
def test_a_wrong_option_is_refused_at_start_up(tiny_llama, config, words):
    assert words in refusal(tiny_llama, kv_transfer_config=config)


@pytest.mark.parametrize(("protocol", "build"), [("tcp", "non-cuda"), ("ascend", "npu")])
def test_a_missing_library_is_named(monkeypatch, protocol, build):
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(StartupError, match=f"Install mooncake-transfer-engine-{build}"):
        _Engine(protocol, [], MooncakeOptions())
