"""A model with each variant against transformers: in chunks, with prefix hits and preemption."""

from unittest import mock

import attrs
import pytest
from vllm import EngineArgs, SamplingParams
from vllm.config import get_current_vllm_config

from vllm_cairn_testkit.architectures import check_architecture
from vllm_cairn_testkit.engines import engine, generate, portable_operations, refusal
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.variants import VARIANTS, tiny_variant
from vllm_cairn_variants._layer import VariantAttention

# A model with windows has two groups of layers, and each takes blocks.
BLOCKS = {"sinks": 24, "shared": 24}
FAULTS = {
    "sinks": lambda shape: {"sinks": None},
    "alibi": lambda shape: {"alibi_slopes": shape.alibi_slopes[1:] + shape.alibi_slopes[:1]},
    "chunks": lambda shape: {"extras": {}, "window": 21},
    "shared": lambda shape: {"kv_source": earlier_of_its_kind(shape.kv_source)},
}


def earlier_of_its_kind(source):
    layers = get_current_vllm_config().compilation_config.static_forward_context.values()
    attentions = [getattr(layer.impl, "attention", None) for layer in layers]
    return attentions[attentions.index(source) - 2]


@pytest.fixture(scope="module", params=VARIANTS)
def model(request, tmp_path_factory):
    return request.param, *tiny_variant(tmp_path_factory.mktemp(request.param), request.param)


def test_it_matches_transformers(model):
    variant, path, reference = model
    counters = check_architecture(path, reference, num_gpu_blocks_override=BLOCKS.get(variant, 13))
    assert counters["graph_replays"]
    assert set(portable_operations(counters)) <= {"add_by_expert"}
    assert ("add_sinks" in counters["kernels"]) == (variant == "sinks")


def test_a_planted_fault_shows(model):
    (variant, path, reference), build = model, VariantAttention.__init__

    def faulty(layer, shape):
        build(layer, attrs.evolve(shape, **FAULTS[variant](shape)))

    params = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=5, seed=0)
    with (
        mock.patch.object(VariantAttention, "__init__", faulty),
        engine(path, enforce_eager=True) as llm,
    ):
        outputs = generate(llm, [random_prompt(50, 256, 0)], params)
    assert not reference.worst_error(outputs) < 10 * TOLERANCE


def test_gpt_oss_gets_the_devices_graphs_and_not_those_for_gpus(tmp_path, tiny_llama):
    def sizes(path, **arguments):
        config = EngineArgs(path, max_model_len=256, **arguments).create_engine_config()
        return config.compilation_config.prefill_cudagraph_capture_token_sizes

    path, _ = tiny_variant(tmp_path, "sinks")
    assert sizes(path) == sizes(tiny_llama)
    assert sizes(path, compilation_config={"prefill_cudagraph_capture_token_sizes": [24]}) == [24]


def test_windows_that_a_class_puts_elsewhere_are_refused_unless_they_hold_the_context(tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    path, reference = tiny_variant(tmp_path, "sinks", layer_types=kinds)
    assert "layer 0 has full_attention, but vLLM's class gives it a window of 21" in refusal(path)
    params = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=5, seed=0)
    with engine(path, enforce_eager=True, max_model_len=21) as llm:
        outputs = generate(llm, [random_prompt(17, 256, 0)], params)
    assert reference.worst_error(outputs) < TOLERANCE
