"""Which scheme a layer gets. The plugins with schemes test real checkpoints."""

import pytest
from vllm.model_executor.models.utils import WeightsMapper

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import StoredTensor
from vllm_cairn_checkpoints._schemes import Choices
from vllm_cairn_checkpoints.methods import CompressedTensors

FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}


def described(settings, layers, **bits_by_target):
    groups = {
        target: {"targets": [target], "weights": {"num_bits": bits}}
        for target, bits in bits_by_target.items()
    }
    tensors = {f"{name}.weight_scale": StoredTensor(None, "F32", ()) for name in layers}
    return Choices(CompressedTensors({"config_groups": groups}).reader(settings).by_layer(tensors))


def bits(choices, prefix):
    return [each.format.weights.bits for each in choices.of(prefix, FUSED)]


def test_layers_are_found_through_fusing_renaming_and_experts(settings):
    layers = "m.0.q_proj", "m.0.k_proj", "m.1.q_proj", "m.1.experts.7.up_proj", "m.2.down_proj"
    targets = {"lm_head": 4, "Linear": 8, r"re:m\.0\.|.*experts": 4, "m.2.down_proj": 4}
    choices = described(settings, layers, **targets)
    choices.rename(WeightsMapper(orig_to_new_prefix={"m.": "text.m."}))
    prefixes = "m.0.qkv_proj", "text.m.0.qkv_proj", "m.1.qkv_proj", "m.1.experts", "m.2.down_proj"
    assert [bits(choices, prefix) for prefix in prefixes] == [[4], [4], [8], [4], [4]]
    assert bits(choices, "elsewhere") == [8]


def test_an_unlisted_layer_stays_in_floats_unless_a_scheme_takes_it(settings):
    assert bits(described(settings, ["a.b"], Linear=4), "a.c") == []


def test_a_fused_layer_has_one_scheme(settings):
    choices = described(settings, ["a.q_proj", "a.v_proj"], **{"Linear": 8, "a.v_proj": 4})
    with pytest.raises(StartupError, match=r"parts of a\.qkv_proj"):
        bits(choices, "a.qkv_proj")


def test_priorities_and_ties(using):
    (choice,) = described(using(a=[4], b=[4, 2]), ["x"], Linear=4).by_layer.values()
    assert choice.scheme.priority == 2
    with pytest.raises(StartupError, match="vllm-cairn-c and vllm-cairn-d both provide a scheme"):
        described(using(c=[4], d=[4]), ["x"], Linear=4)
