"""Which scheme a layer gets. The plugins with schemes test real checkpoints."""

import json
from types import SimpleNamespace

import pytest
from vllm.model_executor.models.utils import WeightsMapper

from vllm_cairn import StartupError, startup
from vllm_cairn.checkpoints import StoredTensor
from vllm_cairn_checkpoints import _compressed_tensors, _modelslim
from vllm_cairn_checkpoints._schemes import Choices

FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}


def scheme(bits, priority=0):
    return f"""
        from vllm_cairn.quantization import QuantScheme

        class Scheme(QuantScheme):
            priority, takes_unlisted = {priority}, {bits == 8}

            def accepts(self, format):
                return format.weights.bits == {bits}

            def method(self, format, layer):
                return {bits}, {priority}

        @hookimpl
        def cairn_quant_schemes():
            return [Scheme()]
    """


@pytest.fixture
def using(install_plugin):
    def settings(**sources):
        for name, source in sources.items():
            install_plugin(name, source)
        return SimpleNamespace(plugins=startup.compose(",".join(sources)))

    return settings


def described(settings, layers, **bits_by_target):
    groups = {
        target: {"targets": [target], "weights": {"num_bits": bits}}
        for target, bits in bits_by_target.items()
    }
    by_target = _compressed_tensors.targets(settings, {"config_groups": groups}, "model")
    tensors = {f"{name}.weight_scale": StoredTensor(None, "F32", ()) for name in layers}
    return Choices(_compressed_tensors.choices(by_target, tensors), [])


def bits(choices, prefix):
    return [each.scheme.method(each.format, None)[0] for each in choices.of(prefix, FUSED)]


def test_layers_are_found_through_fusing_renaming_and_experts(using):
    layers = "m.0.q_proj", "m.0.k_proj", "m.1.q_proj", "m.1.experts.7.up_proj", "m.2.down_proj"
    targets = {"lm_head": 4, "Linear": 8, r"re:m\.0\.|.*experts": 4, "m.2.down_proj": 4}
    choices = described(using(four=scheme(4), eight=scheme(8)), layers, **targets)
    choices.rename(WeightsMapper(orig_to_new_prefix={"m.": "text.m."}))
    prefixes = "m.0.qkv_proj", "text.m.0.qkv_proj", "m.1.qkv_proj", "m.1.experts", "m.2.down_proj"
    assert [bits(choices, prefix) for prefix in prefixes] == [[4], [4], [8], [4], [4]]
    assert bits(choices, "elsewhere") == [8]


def test_an_unlisted_layer_stays_in_floats_unless_a_scheme_takes_it(using):
    assert bits(described(using(four=scheme(4)), ["a.b"], Linear=4), "a.c") == []


def test_a_fused_layer_has_one_scheme(using):
    settings = using(four=scheme(4), eight=scheme(8))
    choices = described(settings, ["a.q_proj", "a.v_proj"], **{"Linear": 8, "a.v_proj": 4})
    with pytest.raises(StartupError, match=r"parts of a\.qkv_proj"):
        bits(choices, "a.qkv_proj")


def test_priorities_and_ties(using, tmp_path):
    (file := tmp_path / "description").write_text(
        json.dumps({"a.weight": "W4A16", "group_size": 8})
    )
    (choice,) = _modelslim.choices(using(a=scheme(4), b=scheme(4, 2)), file, None).values()
    assert (choice.scheme.priority, choice.format.weights.group_size) == (2, 8)
    with pytest.raises(StartupError, match="vllm-cairn-c and vllm-cairn-d both provide a scheme"):
        _modelslim.choices(using(c=scheme(4), d=scheme(4)), file, None)
