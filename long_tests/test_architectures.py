"""Every architecture with experts, latent attention or recurrent layers, against its oracle."""

import functools

import pytest
from transformers import AutoConfig, AutoModelForImageTextToText

from vllm_cairn.checks import randomized
from vllm_cairn_testkit.architectures import (
    ARCHITECTURES,
    check_architecture,
    check_states,
    tiny_architecture,
)
from vllm_cairn_testkit.checkpoints import byte_tokenizer
from vllm_cairn_testkit.engines import engine, portable_operations
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.scenarios import CRAMPED, errors_by_scenario

# Those with sparse attention have a file of their own.
DENSE = [name for name in ARCHITECTURES if not name.startswith(("deepseek_v32", "deepseek_v4"))]
RECURRENT = [name for name in DENSE if not name.startswith(("deepseek", "qwen3_moe"))]

eager_and_replayed = pytest.mark.parametrize("eager", [True, False], ids=["eager", "replayed"])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda name: tiny_architecture(tmp_path_factory.mktemp(name), name))


@eager_and_replayed
@pytest.mark.parametrize("name", DENSE)
def test_every_scenario(tiny, name, eager):
    # Without attention, a request takes so few blocks that the usual pool may never run out.
    pool = {"num_gpu_blocks_override": 8} if name == "mamba2" else {}
    counters = check_architecture(*tiny(name), enforce_eager=eager, **pool)
    assert portable_operations(counters) == []
    assert (counters.get("graph_replays", 0) > 50) != eager


@eager_and_replayed
@pytest.mark.parametrize("name", RECURRENT)
def test_state_never_leaks(tiny, name, eager):
    check_states(*tiny(name), enforce_eager=eager)


@pytest.mark.parametrize("mode", ["FULL_DECODE_ONLY", "PIECEWISE", "FULL_AND_PIECEWISE"])
@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_moe_text", "kimi_k3"])
def test_the_other_graph_modes(tiny, name, mode):
    counters = check_architecture(*tiny(name), compilation_config={"cudagraph_mode": mode})
    assert counters["graph_replays"] > 50


@pytest.mark.parametrize("name", ["qwen3_next", "kimi_k3"])
def test_synchronous_scheduling(tiny, name):
    check_architecture(*tiny(name), async_scheduling=False)


def test_deepseek_in_fp16_which_scales_its_residual(tmp_path):
    # Every expert is chosen, or rounding could tip a choice.
    every = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
    path, reference = tiny_architecture(tmp_path, "deepseek_v3", **every)
    with engine(path, dtype="float16", **CRAMPED) as llm:
        errors = errors_by_scenario(llm, reference)
    assert all(1e-4 < error < 0.06 for error in errors.values()), errors


def test_the_language_model_of_qwen3_5_as_published_with_its_vision_tower(tiny, tmp_path):
    text = AutoConfig.from_pretrained(tiny("qwen3_5_text")[0]).to_dict()
    text["rope_parameters"] |= {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 16}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    model = randomized(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    check_architecture(str(tmp_path), Reference(model), language_model_only=True)
