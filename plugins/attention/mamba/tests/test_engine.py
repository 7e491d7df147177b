"""Mamba2, served with no attention plugin installed."""

from unittest import mock

import pytest
from vllm import SamplingParams

from vllm_cairn import StartupError
from vllm_cairn_mamba.states import StateIndex
from vllm_cairn_testkit.architectures import check_architecture, check_states, tiny_architecture
from vllm_cairn_testkit.engines import engine, generate, portable_operations
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.scenarios import CRAMPED, random_prompt


@pytest.fixture(scope="module")
def mamba2(tmp_path_factory):
    return tiny_architecture(tmp_path_factory.mktemp("mamba2"), "mamba2")


def test_it_matches_transformers(mamba2):
    counters = check_architecture(*mamba2, num_gpu_blocks_override=8)
    assert counters["kernels"]["recur"]["cpu"] > 0
    assert portable_operations(counters) == []


def test_state_never_leaks(mamba2):
    check_states(*mamba2)


def test_the_comparison_notices_a_state_that_was_not_cleared(mamba2, monkeypatch):
    build = StateIndex.__init__
    monkeypatch.setattr(StateIndex, "__init__", lambda *arguments: build(*arguments[:-1], []))
    with pytest.raises(AssertionError, match="not finite"):
        check_states(*mamba2)


def test_the_comparison_notices_a_wrong_state_in_the_prefix_cache(mamba2):
    path, reference = mamba2
    prompt = random_prompt(70, 256, seed=1)
    params = SamplingParams(max_tokens=4, logprobs=5, seed=1, ignore_eos=True)

    def clear_the_recurrences(model):
        for layer in model.modules():
            if hasattr(layer, "state_parts"):
                layer.states.parts[0].zero_()

    with engine(path, enable_prefix_caching=True, **CRAMPED) as llm:
        generate(llm, [prompt], params)
        llm.apply_model(clear_the_recurrences)
        outputs = generate(llm, [prompt], params)
    assert outputs[0].num_cached_tokens == 64
    assert reference.worst_error(outputs) > 50 * TOLERANCE


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_each_draft_token_gets_room_for_a_state(mamba2, prefix_caching):
    with engine(mamba2[0], enable_prefix_caching=prefix_caching) as llm:

        def one_request(drafts):
            llm.collective_rpc(lambda worker: vars(worker._state.caches).pop("_groups"))  # Cached.
            with mock.patch.object(
                type(llm.llm_engine.vllm_config), "num_speculative_tokens", drafts
            ):
                return llm.collective_rpc(lambda worker: worker._state.caches.one_context())[0]

        (page,) = llm.collective_rpc(
            lambda worker: max(p.bytes for p in worker._state.caches._planned.values())
        )
        assert one_request(3) - one_request(0) == 3 * 2 * page  # Two layers.


def test_a_block_size_of_its_own_is_refused(mamba2):
    with (
        pytest.raises(StartupError, match="Give --block-size instead"),
        engine(mamba2[0], mamba_block_size=64, block_size=32, enable_prefix_caching=True),
    ):
        pass
