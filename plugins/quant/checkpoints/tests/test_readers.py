"""What each kind of `quantization_config` says of a layer. The entries are as the tools write."""

import json

import pytest

from vllm_cairn import StartupError
from vllm_cairn.quantization import NumberFormat
from vllm_cairn_checkpoints.methods import AutoRound, Awq, CompressedTensors, Fp8, Gptq, Mxfp4

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
W4A16 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}


def words(source, bits=4, group=128, inputs=256, outputs=64):
    """The tensors of a layer "a"."""
    shape = (inputs, outputs * bits // 32) if source == "awq" else (inputs * bits // 32, outputs)
    return {
        "a.qweight": ("I32", *shape),
        "a.qzeros": ("I32", inputs // group, outputs * bits // 32),
        "a.scales": ("F16", inputs // group, outputs),
        "b.weight": ("F16", outputs, inputs),
    }


def groups(weights=W4A16, **others):
    group = {"targets": ["Linear"], "weights": weights} | others.pop("group", {})
    return {"format": "pack-quantized", "config_groups": {"group_0": group}} | others


def formats(reader, tensors):
    return {name: choice.format for name, choice in reader.by_layer(tensors).items()}


@pytest.mark.parametrize(
    ("method", "source", "storage", "symmetric"),
    [
        (Awq(AWQ), "awq", "gemm", False),
        (Gptq(GPTQ), "gptq", "gptq", True),
        (Gptq(GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}), "gptq", "gptq_v2", False),
        (AutoRound(GPTQ | {"packing_format": "auto_round:auto_gptq"}), "gptq", "gptq", True),
        (AutoRound(GPTQ | {"packing_format": "auto_round"}), "gptq", "gptq_v2", True),
        (AutoRound(GPTQ | {"packing_format": "auto_round:auto_awq"}), "awq", "gemm", False),
    ],
)
def test_integers_in_words(settings, stored, method, source, storage, symmetric):
    found = formats(method.reader(settings), stored(words(source)))
    assert found.keys() == {"a"}
    assert found["a"].weights == NumberFormat(4, "int", "group", 128, symmetric)
    assert (found["a"].source, found["a"].storage, found["a"].inputs) == (source, storage, None)


@pytest.mark.parametrize("key", ["dynamic", "extra_config"])
def test_a_layer_with_bits_and_groups_of_its_own(settings, stored, key):
    reader = Gptq(GPTQ | {key: {"a": {"bits": 8, "group_size": 32}}}).reader(settings)
    weights = formats(reader, stored(words("gptq", 8, 32)))["a"].weights
    assert (weights.bits, weights.group_size) == (8, 32)


@pytest.mark.parametrize(
    ("method", "file", "entries"),
    [
        (Gptq, "quantize_config.json", {"bits": 4, "group_size": 64}),
        (Awq, "quant_config.json", {"w_bit": 4, "q_group_size": 64}),
    ],
)
def test_a_description_in_a_file_of_its_own(settings, tmp_path, method, file, entries):
    (tmp_path / file).write_text(json.dumps(entries))
    reader = method().reader(settings)
    assert (reader.file, reader.declared("a").format.weights.group_size) == (
        str(tmp_path / file),
        64,
    )


@pytest.mark.parametrize(
    "method",
    [
        Awq(AWQ | {"modules_to_not_convert": ["mlp.gate"]}),
        Fp8(FP8 | {"ignored_layers": ["model.0.mlp.gate"]}),
        CompressedTensors(groups(ignore=["re:.*gate$"])),
    ],
)
def test_dummy_weights_leave_out_what_is_declared_so(settings, method):
    choices = method.reader(settings).believed()
    assert [len(choices.of(f"model.0.mlp.{last}", {})) for last in ("gate", "gate_proj")] == [0, 1]


def test_fp8_beside_floats_stacks_and_mxfp4(settings, stored):
    tensors = {
        "a.weight": ("F8_E4M3", 256, 256),
        "a.weight_scale_inv": ("F32", 2, 2),
        "b.weight": ("BF16", 256, 256),
        "c.experts.0.w1.weight": ("I8", 256, 128),
        "d.experts.down_proj": ("F8_E4M3", 4, 256, 256),
    }
    found = formats(Fp8(FP8).reader(settings), stored(tensors))
    assert {name: (str(each.weights), each.storage) for name, each in found.items()} == {
        "a": ("float8 symmetric by block", "matrix"),
        "c.experts.0.w1": ("float4 symmetric by group", "matrix"),
        "d.experts.down_proj": ("float8 symmetric by block", "stack"),
    }
    assert found["a"].weights.block == (128, 128)


def test_mxfp4_is_for_stacks_of_experts(settings, stored):
    with pytest.raises(StartupError, match="does not declare MXFP4"):
        Mxfp4().reader(settings)
    settings.vllm_config.model_config.model_arch_config.quantization_config = {"quant_method": ""}
    tensors = {"experts.down_blocks": ("U8", 4, 64, 2, 16), "experts.down_scales": ("U8", 4, 64, 2)}
    found = formats(Mxfp4().reader(settings), stored(tensors | {"a.weight": ("BF16", 8, 8)}))
    assert {name: each.weights for name, each in found.items()} == {
        "experts.down": NumberFormat(4, "float", "group", 32)
    }


def test_compressed_tensors_with_inputs_and_blocks(settings, stored):
    weights = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": "128x64"}
    inputs = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
    group = {"input_activations": inputs, "format": "float-quantized"}
    cache = {"num_bits": 8, "type": "float"}
    reader = CompressedTensors(groups(weights, group=group, kv_cache_scheme=cache)).reader(settings)
    format = formats(reader, stored({"a.weight": ("F8_E4M3", 128, 64)}))["a"]
    assert (format.weights.block, format.storage) == ((128, 64), "float-quantized")
    assert format.inputs == NumberFormat(8, "float", "token", dynamic=True)


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        (Awq(), "the bits and the group_size of AWQ"),
        (Gptq(GPTQ | {"bits": "4"}), "the bits and the group_size of GPTQ"),
        (Gptq(GPTQ | {"bits": 3}), "int3 symmetric by group"),
        (AutoRound(GPTQ | {"data_type": "mx_fp"}), "data_type"),
        (AutoRound(GPTQ | {"act_bits": 8}), "act_bits"),
        (Fp8(), "does not declare FP8"),
        (Fp8(FP8 | {"weight_block_size": [128]}), "weight_block_size of [128]"),
        (CompressedTensors(), "no config_groups"),
        (CompressedTensors(groups(W4A16 | {"num_bits": 2})), "Linear: weights that are int2"),
        (CompressedTensors(groups(group={"output_activations": {"num_bits": 8}})), "outputs"),
        (CompressedTensors(groups(transform_config={"config_groups": {}})), "transform_config"),
        (CompressedTensors(groups(sparsity_config={"format": "sparse-bitmask"})), "sparsity"),
    ],
)
def test_what_is_refused(settings, tmp_path, method, cause):
    with pytest.raises(StartupError) as caught:
        method.reader(settings)
    assert all(part in str(caught.value) for part in (str(tmp_path / "config.json"), cause))
