"""The formats with groups, FP8 and MXFP4 beside the other features, on the device in use."""

import functools
import json
import os
from pathlib import Path

import pytest

if EMULATED := os.environ.get("CAIRN_DEVICE") == "ascend-emulator":
    import vllm_cairn_ascend_emulator

    vllm_cairn_ascend_emulator.install()  # Before anything imports vLLM.

from vllm import SamplingParams

from vllm_cairn_testkit import quantized_checkpoints as formats
from vllm_cairn_testkit.adapters import tiny_adapter
from vllm_cairn_testkit.architectures import ARCHITECTURES
from vllm_cairn_testkit.dequantizing import dequantized_copy
from vllm_cairn_testkit.drafts import tiny_draft
from vllm_cairn_testkit.engines import engine, generate, refusal, statistics
from vllm_cairn_testkit.format_checks import errors_by_layer, tiny_in_groups
from vllm_cairn_testkit.layer_probes import layer_errors, layer_outputs
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.transcripts import SHORT_PROMPTS, check_drafts, check_transcript, difference

host = pytest.mark.host

FORMATS = {
    "awq": formats.awq(),
    "gptq": formats.gptq(symmetric=False),
    "ordered": formats.gptq(ordered=True),
    "w8a16": formats.compressed(bits=8, symmetric=False),
    "mxfp4": formats.mxfp4(),
    "w4a8": formats.modelslim_w4a8(),
    "w4a8 in groups": formats.compressed(int8_inputs=True),
    "fp8": formats.fp8(),
}
# For a layer's worst output. The emulator's kernels take 16 bits, and FP8 is rounded anew.
DTYPE, EXACT, CONVERTED = ("bfloat16", 0.015, 0.03) if EMULATED else ("float32", 1e-5, 0.025)
PARAMS = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=3, seed=0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def make(name, format=None):
        folder = tmp_path_factory.mktemp(name) / "model"
        if format:
            return formats.quantized_copy(make(name), folder, FORMATS[format])
        folder.mkdir()
        return tiny_in_groups(folder, name)

    return make


@pytest.mark.parametrize("format", FORMATS)
def test_every_layer_on_two_ranks(model, format):
    # An expert whose inputs are reordered stays whole.
    spread = {"enable_expert_parallel": format in ("ordered", "w4a8 in groups")}
    errors = errors_by_layer(
        model("deepseek_v3", format), dtype=DTYPE, tensor_parallel_size=2, **spread
    )
    assert len(errors) == 38
    assert max(errors.values()) < (CONVERTED if format == "fp8" else EXACT), errors


@host
@pytest.mark.parametrize(
    ("name", "format", "layout"),
    [
        ("llama", "ordered", "TP2+SP"),
        ("llama", "awq", "TP2+FC"),
        ("deepseek_v3", "awq", "PP2+TP2+SP+EP"),
        ("qwen3_moe", "mxfp4", "DP2+EP+A2A"),
        ("qwen3_5_moe_text", "gptq", "TP2"),
    ],
)
def test_a_layout_gives_one_ranks_tokens(model, name, format, layout):
    first, *_ = check_transcript(model(name, format), **arguments_for(layout))
    assert first["graph_replays"] > 20
    assert {"wna16_linear", "mxfp4_linear"} & first["kernels"].keys()


@host
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_is_quantized_while_loading(model, name):
    outputs = []
    for method in "w4a8", None:
        with engine(
            model(name), quantization=method, enforce_eager=True, tokenizer_mode="hf"
        ) as llm:
            outputs.append(layer_outputs(llm))
            assert len(generate(llm, SHORT_PROMPTS, PARAMS)[-1].outputs[0].token_ids) == 8
    errors = layer_errors(*outputs)
    assert 0.05 < min(errors.values()) <= max(errors.values()) < 0.3, errors


@pytest.mark.parametrize("name", ["deepseek_v4", "deepseek_v41"])
def test_deepseeks_own_fp8_and_fp4(model, tmp_path, name):
    dense, experts = formats.fp8(scale="scale"), formats.mxfp4(deepseek=True)
    path = formats.quantized_copy(
        model(name), tmp_path / "own", dense, lambda n: experts if ".experts." in n else dense
    )
    config = json.loads((file := Path(path, "config.json")).read_text())
    file.write_text(json.dumps(config | {"expert_dtype": "fp4"}))
    errors = errors_by_layer(path, dtype=DTYPE)
    exact = [errors.pop(layer) for layer in list(errors) if ".experts." in layer]
    assert max(exact) < EXACT
    assert max(errors.values()) < CONVERTED, errors
    with engine(path, dtype=DTYPE, tokenizer_mode="hf", enforce_eager=True) as llm:
        generate(llm, SHORT_PROMPTS, PARAMS)
        assert {"grouped_mxfp4", "int8_linear"} <= statistics(llm)["kernels"].keys()


@host
def test_an_mtp_layer_is_quantized_with_its_model(model, tmp_path):
    source = model("deepseek_v3")
    draft = tiny_draft(tmp_path / "float", "mtp", source, Reference(source))
    path = formats.quantized_copy(draft.target, tmp_path / "model", FORMATS["w8a16"])
    kernels = check_drafts(path, draft.spec, **arguments_for("TP1"))["kernels"]
    assert "grouped_linear" not in kernels


@host
@pytest.mark.parametrize("kind", ["eagle", "draft_model"])
def test_a_draft_has_a_format_of_its_own(model, tmp_path, kind):
    target = model("llama", "awq")
    floats = dequantized_copy(target, tmp_path / "target")
    draft = tiny_draft(tmp_path / "float", kind, floats, Reference(floats), intermediate_size=128)
    own = formats.quantized_copy(draft.spec["model"], tmp_path / "draft", FORMATS["fp8"])
    kernels = check_drafts(target, draft.spec | {"model": own}, **arguments_for("TP1"))["kernels"]
    assert {"wna16_linear", "int8_linear"} <= kernels.keys()


def test_an_adapter_adds_to_packed_weights(model, tmp_path):
    path = model("llama", "ordered")
    adapter, reference = tiny_adapter(tmp_path / "lora", dequantized_copy(path, tmp_path / "f"), 1)
    with engine(path, enable_lora=True, **arguments_for("TP1")) as llm:
        prompts = [{"prompt_token_ids": prompt} for prompt in SHORT_PROMPTS]
        outputs = llm.generate(prompts, PARAMS, lora_request=adapter, use_tqdm=False)
    assert reference.worst_error(outputs) < TOLERANCE


@pytest.mark.parametrize("format", ["ordered", "mxfp4", "w4a8", "fp8", None])
def test_sleep_at_both_levels_changes_nothing(model, format):
    arguments = arguments_for("TP1") | {"enable_sleep_mode": True, "dtype": DTYPE}
    method = None if format else "w4a8"
    with engine(model("qwen3_moe", format), **arguments, quantization=method) as llm:
        before = generate(llm, SHORT_PROMPTS, PARAMS)
        for level in 1, 2:
            llm.sleep(level)
            llm.wake_up()
            assert difference(generate(llm, SHORT_PROMPTS, PARAMS), before) == 0


@host
@pytest.mark.parametrize("format", FORMATS)
def test_dummy_weights_have_the_declared_format(model, format):
    counted = []
    for form in "dummy", "auto":
        with engine(model("qwen3_moe", format), load_format=form, enforce_eager=True) as llm:
            generate(llm, SHORT_PROMPTS, PARAMS)
            counted.append(statistics(llm)["kernels"].keys())
    assert counted[0] == counted[1]


@host
@pytest.mark.parametrize(
    ("format", "layer", "cause"),
    [
        (formats.awq(64), "self_attn.o_proj", "group size of 64 does not divide a rank's 96"),
        (formats.gptq(ordered=True), "down_proj", "its inputs are reordered"),
    ],
)
def test_a_matrix_that_two_ranks_cannot_share_is_refused(tmp_path, capfd, format, layer, cause):
    source = tiny_in_groups(tmp_path / "float", "qwen3_moe", head_dim=48, moe_intermediate_size=128)
    path = formats.quantized_copy(source, tmp_path / "model", format)
    with pytest.raises(Exception, match=r"Cairn cannot start|initialization failed"):
        refusal(path, tensor_parallel_size=2)
    log = "".join(capfd.readouterr())
    assert f"{layer} in {path}/model.safetensors cannot load" in log
    assert cause in log
    assert "--tensor-parallel-size" in log


@host
def test_a_matrix_that_is_both_keys_and_values(tmp_path):
    shared = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 32}
    plain = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 257}
    kinds = ["sliding_attention", "full_attention"]
    source = tiny_in_groups(tmp_path / "float", "gemma4_text", **shared, **plain, layer_types=kinds)
    errors = errors_by_layer(formats.quantized_copy(source, tmp_path / "model", FORMATS["awq"]))
    assert len(errors) == 8
    assert max(errors.values()) < EXACT


@host
def test_experts_that_differ_by_layer_under_a_parent_of_another_name(tmp_path):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 16}
    routing = {"scoring_func": "sigmoid", "use_routing_bias": True, "num_hidden_layers": 3}
    source = tiny_in_groups(tmp_path / "float", "minimax_m2", **sizes, **routing)
    narrow, wide = FORMATS["w4a8"], formats.modelslim_int8("W8A8_DYNAMIC")
    path = formats.quantized_copy(
        source, tmp_path / "model", narrow, lambda n: wide if "layers.0." in n else narrow
    )
    errors = errors_by_layer(path)
    assert len(errors) == 12
    assert max(errors.values()) < EXACT


@host
def test_autofp8s_word_for_a_cache_leaves_it_in_floats(model, tmp_path):
    plain = formats.fp8("tensor")
    declared = formats.Format(plain.write, plain.declaration | {"kv_cache_scheme": "static"})
    with engine(formats.quantized_copy(model("llama"), tmp_path, declared)) as llm:
        generate(llm, SHORT_PROMPTS, PARAMS)
        assert {"int8_linear", "cache_write"} <= statistics(llm)["kernels"].keys()
