"""A prefiller's leases and a decoder's use of them, over real sockets on loopback."""

import time
from types import SimpleNamespace

import pytest
from vllm import SamplingParams
from vllm.v1.request import Request, RequestStatus

from vllm_cairn import StartupError
from vllm_cairn_kv_transfer.connectors import RequestRefused
from vllm_cairn_kv_transfer.handover import TransferError
from vllm_cairn_kv_transfer.handover._decoder import Decoder
from vllm_cairn_kv_transfer.handover._identity import setup_of
from vllm_cairn_kv_transfer.handover._messages import Ask, Handle, Orders, Status
from vllm_cairn_kv_transfer.handover._prefiller import Prefiller
from vllm_cairn_kv_transfer.handover._wire import Desk, Line
from vllm_cairn_testkit.split import free_port

SETUP = {"dtype": "float32"}


def request(name, tokens=range(20)):
    return Request(name, list(tokens), SamplingParams(max_tokens=1), None)


@pytest.fixture
def prefiller():
    blank = Handle("127.0.0.1", free_port(), "engine", "", 0, "", SETUP, 1)
    desk = Desk(blank.address, (made := Prefiller(blank, [])).answer)
    yield made
    desk.close()


@pytest.fixture
def decoder():
    yield (made := Decoder(SETUP, False, 5, None))
    made.close()


def prefilled(prefiller, status=RequestStatus.FINISHED_LENGTH_CAPPED):
    prefiller.admit(first := request("first"), {})
    first.status = status
    return prefiller.finish(first, ([3, 4],))


def returned(prefiller, within):
    deadline = time.monotonic() + within
    while True:
        prefiller.order(orders := Orders(), None, None)
        if orders.returned or time.monotonic() > deadline:
            return orders.returned
        time.sleep(0.01)


def status_of(params):
    with Line((params["remote_host"], params["remote_port"])) as line:
        return line.ask(Ask(params["remote_request_id"]), Status)


def test_a_lease_that_nobody_renews_ends(prefiller):
    is_held, params = prefilled(prefiller)
    assert (is_held, status_of(params).tables) == (True, [[3, 4]])
    assert returned(prefiller, 30) == {"first"}
    with pytest.raises(TransferError, match="no longer holds"):
        status_of(params)


def test_a_lease_lasts_until_the_last_choice_is_loaded(prefiller, decoder):
    _, params = prefilled(prefiller)
    for choice in request("a"), request("b"):
        decoder.admit(choice, params)
        assert decoder.lookup(choice, 16) == 3
        decoder.allocated(choice.request_id, ([7, 8],), 3)
    assert {load.start for load in decoder.take_orders().loads.values()} == {16}
    decoder.loaded("a")
    assert not returned(prefiller, 1.5)
    decoder.loaded("b")
    assert returned(prefiller, 30) == {"first"}
    decoder.admit(late := request("c"), params)
    assert decoder.lookup(late, 0) == 0


def test_one_choice_does_not_end_the_lease_of_those_on_other_engines(prefiller, decoder):
    _, params = prefilled(prefiller)
    decoder.admit(request("0_call"), params)
    decoder.finish("0_call")
    assert not returned(prefiller, 0.3)
    assert returned(prefiller, 30) == {"first"}


def test_outdated_caches_end_only_the_leases_of_finished_prompts(prefiller):
    prefilled(prefiller)
    prefiller.admit(queued := request("queued"), {})
    prefiller.end_complete()
    assert returned(prefiller, 0) == {"first"}
    queued.status = RequestStatus.FINISHED_LENGTH_CAPPED
    assert status_of(prefiller.finish(queued, ([5],))[1]).tables == [[5]]


def test_lengths_that_choose_other_rotary_factors_are_a_difference():
    def setup(length):
        rotary = {"rope_type": "longrope", "original_max_position_embeddings": 4096}
        text = SimpleNamespace(rope_parameters=rotary)
        model = SimpleNamespace(hf_text_config=text, max_model_len=length, dtype="float32")
        vars(model).update(architectures=["Phi3ForCausalLM"], model="/absent", revision=None)
        config = SimpleNamespace(model_config=model, cache_config=SimpleNamespace(cache_dtype=""))
        return setup_of(config, SimpleNamespace(kv_cache_groups=[], has_mamba_layers=False))

    assert setup(4096) != setup(8192) == setup(16384)


def test_an_aborted_prefill_holds_nothing(prefiller):
    assert prefilled(prefiller, RequestStatus.FINISHED_ABORTED) == (False, None)


def test_another_prompt_gets_none_of_the_cache(prefiller, decoder):
    decoder.admit(other := request("a", range(1, 21)), prefilled(prefiller)[1])
    assert decoder.lookup(other, 0) == 0


def test_sides_that_differ_are_told_how(prefiller, decoder):
    params = prefilled(prefiller)[1] | {"remote_setup": {"dtype": "float16"}}
    with pytest.raises(RequestRefused, match=r"dtype \(float16 there, float32 here\)"):
        decoder.admit(request("a"), params)


def test_a_port_that_is_taken(prefiller):
    params = prefilled(prefiller)[1]
    with pytest.raises(StartupError, match="kv_port of its own"):
        Desk(("127.0.0.1", params["remote_port"]), prefiller.answer)
