"""Sharded tokens and FlashComm2, on real ranks."""

import pytest

from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import refusal, tokens_by_rank
from vllm_cairn_testkit.transcripts import checked_engine

SHARDED = {"enable_flashcomm1": True}
NORM = "model.layers.1.input_layernorm"


def ranks(model, size, options, **arguments):
    layout = {"tensor_parallel_size": size, "additional_config": options}
    return checked_engine(model, **layout, enforce_eager=True, **arguments)


def test_each_rank_has_its_share_of_the_tokens_between_blocks(tiny_qwen3):
    with ranks(tiny_qwen3, 2, SHARDED) as llm:
        assert tokens_by_rank(llm, NORM, 37) == [19, 19]


@pytest.mark.slow
def test_in_the_transformers_backend(tiny_qwen3):
    with ranks(tiny_qwen3, 2, SHARDED, model_impl="transformers") as llm:
        assert tokens_by_rank(llm, NORM, 37) == [19, 19]


@pytest.mark.slow
@pytest.mark.parametrize("trades", [0, 1])
def test_biases_and_learned_positions_by_the_variable(tmp_path, monkeypatch, trades):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_FLASHCOMM1", "1")
    model = tiny_checkpoint(tmp_path, "gpt2", num_key_value_heads=4)
    with ranks(model, 2, {"enable_flashcomm2_parallel_size": trades}) as llm:
        assert tokens_by_rank(llm, "transformer.h.1.ln_1", 9) == [5, 5]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "sharded"), [(1, False), (2, False), (2, True)])
def test_flashcomm2_gives_the_output_projection_fewer_tokens_of_more_heads(
    tiny_qwen3, size, sharded
):
    options = {"enable_flashcomm2_parallel_size": size, "enable_flashcomm1": sharded}
    with ranks(tiny_qwen3, 4, options) as llm:
        layer = "model.layers.0.self_attn.o_proj"
        widths = llm.collective_rpc(
            lambda worker: worker.get_model().get_submodule(layer).input_size_per_partition
        )
        assert widths == [4 * 32 // size] * 4
        assert tokens_by_rank(llm, NORM, 37) == [10 if sharded else 37] * 4


def test_a_flashcomm2_size_that_cannot_work(tiny_qwen3):
    options = {"enable_flashcomm2_parallel_size": 3}
    message = refusal(tiny_qwen3, tensor_parallel_size=4, additional_config=options)
    assert "The nearest that works is 2." in message
