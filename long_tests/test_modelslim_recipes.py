"""Every recipe that msmodelslim ships, run by the real tool, on the device in use.

Only its adapters for Qwen's text models run on a tiny model without a card. Of each other recipe,
the tool writes every kind of matrix into a tiny Qwen, and the steps for its cache are described.
"""

import copy
import functools
import json
import os
import re
import subprocess
import sys
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import pytest
import yaml

if EMULATED := os.environ.get("CAIRN_DEVICE") == "ascend-emulator":
    import vllm_cairn_ascend_emulator

    vllm_cairn_ascend_emulator.install()  # Before anything imports vLLM.

import attrs
import torch
from safetensors.torch import load_file
from vllm import EngineArgs, SamplingParams

from vllm_cairn import StartupError
from vllm_cairn.checks import random_model
from vllm_cairn_testkit.checkpoints import SIZES, byte_tokenizer
from vllm_cairn_testkit.drafts import check_draft_model, tiny_draft
from vllm_cairn_testkit.engines import engine, generate, refusal, statistics
from vllm_cairn_testkit.format_checks import errors_by_layer
from vllm_cairn_testkit.int8_checkpoints import DESCRIPTION, modelslim_copy
from vllm_cairn_testkit.int8_oracle import NOISE, by_the_formulas, layer_errors, typical_error
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.transcripts import SHORT_PROMPTS

SHIPPED = Path(distribution("msmodelslim").locate_file("msmodelslim/lab_practice"))
RECIPES = {
    f"{file.parent.name}/{file.stem}": yaml.safe_load(file.read_bytes())
    for file in sorted(SHIPPED.glob("*/*.yaml"))
}
# Its adapters expect a module for each expert, which later releases of transformers lack.
OLDER_TRANSFORMERS = "transformers==4.57.6", "huggingface-hub==0.36.0", "tokenizers==0.22.1"

ADAPTERS = {"qwen2": "Qwen2.5-7B-Instruct", "qwen3": "Qwen3-32B", "qwen3_moe": "Qwen3-30B"}
MODELS = {
    **dict.fromkeys(["deepseek-r1-distill", "qwen1_5", "qwen2", "qwen2_5"], "qwen2"),
    **dict.fromkeys(["default", "qwen3", "qwq"], "qwen3"),
    "qwen3_moe": "qwen3_moe",
}
"""By a recipe's folder: the model that it runs on as it is."""

TRAINS = "qwen3/qwen3-32b-dense-w4a4"  # For hundreds of steps, on a card.
FOR_MINDIE = [name for name, recipe in RECIPES.items() if "mindie_format_saver" in str(recipe)]
WHOLE = [name for name in RECIPES if name.partition("/")[0] in MODELS and name != TRAINS]
IN_PARTS = [name for name in RECIPES if name not in (*WHOLE, *FOR_MINDIE)]

# By the types of the weights and of the inputs.
REFUSED = {
    ("mxfp8", "mxfp8"): "W8A8_MXFP8",
    ("mxfp4", "mxfp4"): "W4A4_MXFP4",
    ("int4", "int4"): "W4A4_DYNAMIC",
}
ROUNDING = "linear_quant", "autoround_quant"
FOLDED_IN = "quarot", "adapt_rotation", "iter_smooth", "flex_smooth_quant", "flex_awq_ssz"
CACHE = "fa3_quant", "dynamic_cache"


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    @functools.cache
    def make(model_type, dtype):
        folder = tmp_path_factory.mktemp(model_type)
        sizes = SIZES | {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
        if model_type == "qwen3_moe":
            sizes |= {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
        random_model(model_type, **sizes).to(getattr(torch, dtype)).save_pretrained(folder)
        tokenizer = byte_tokenizer()
        tokenizer.pad_token = tokenizer.eos_token
        tokenizer.save_pretrained(folder)
        for file, newer, older in (
            ("config.json", "num_local_experts", "num_experts"),
            ("tokenizer_config.json", "TokenizersBackend", "PreTrainedTokenizerFast"),
        ):
            (folder / file).write_text((folder / file).read_text().replace(newer, older))
        return str(folder)

    return make


@pytest.fixture(scope="module")
def written(tmp_path_factory, floats):
    """written(recipe, model_type): the float checkpoint, and the tool's."""
    folder = tmp_path_factory.mktemp("tool")
    install = ["uv", "pip", "install", "--quiet", "--python", sys.executable, "--no-deps"]
    subprocess.run([*install, "--target", folder / "site", *OLDER_TRANSFORMERS], check=True)
    command = [sys.executable, Path(__file__).with_name("run_recipes.py")]
    variables = os.environ | {"PYTHONPATH": str(folder / "site")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    @functools.cache
    def run(recipe, model_type):
        # On the CPU, these steps mix fp32 into a model of another type, and fail.
        source = floats(
            model_type, "float32" if re.search("iter_smooth|dynamic_cache", recipe) else "bfloat16"
        )
        target = tmp_path_factory.mktemp("recipe") / "quantized"
        job = json.loads(recipe), ADAPTERS[model_type], source, str(target)
        print(json.dumps(job), file=tool.stdin, flush=True)
        assert tool.stdout.readline() == "0\n", Path(f"{target}.log").read_text()[-3000:]
        return source, str(target)

    with subprocess.Popen(command, cwd=folder, env=variables, **pipes) as tool:
        yield lambda recipe, model_type: run(json.dumps(recipe), model_type)


def for_two_layers(recipe):
    """The first kind of recipe names layers, and insists that the model has each."""
    spec = copy.deepcopy(recipe["spec"])
    for part, key in ("calib_cfg", "disable_names"), ("anti_cfg", "disable_anti_names"):
        if names := (spec.get(part) or {}).get(key):
            spec[part][key] = [each for each in names if not re.search(r"\.([2-9]|\d\d)\.", each)]
    spec.get("calib_params", {}).pop("disable_level", None)
    return recipe | {"spec": spec}


def of_steps(*process):
    save = [{"type": "ascendv1_saver", "part_file_size": 4}]
    return {"apiversion": "modelslim_v1", "spec": {"process": process, "save": save}}


def steps_of(process):
    for step in process:
        yield from steps_of(step["configs"]) if step["type"] == "group" else [step]


def tensors_of(path):
    files = Path(path).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def check(source, path, clips=False, **arguments):
    """Each W8A8 layer and the whole follow the formulas, and all stays near the float model."""
    entries = json.loads(Path(path, DESCRIPTION).read_text())
    labels = {label for name, label in entries.items() if name.endswith(".weight")}
    int8 = {label for label in labels if label.startswith("W8A8")}
    dtype = "bfloat16" if EMULATED else "float32"
    with engine(path, dtype=dtype, enforce_eager=True, **arguments) as llm:
        ask = partial(generate, llm)
        is_coarse = clips or labels & {"W4A8_DYNAMIC", "W8A8S", "W16A16S"}
        assert typical_error(ask, Reference(source)) < (2 * NOISE if is_coarse else NOISE)
        is_plain = not any(".experts." in name or name == "kv_cache_type" for name in entries)
        if is_plain and labels - int8 <= {"FLOAT", "W16A16S"} and not EMULATED:
            assert typical_error(ask, by_the_formulas(path)) < TOLERANCE
        if int8 and not arguments:
            worst = max(layer_errors(llm, path).values())
            print("worst layer:", worst)
            assert worst < (2e-2 if EMULATED else 1e-5)
    return labels


def test_only_the_recipes_for_images_and_video_are_left_out():
    assert [
        n for n, each in RECIPES.items() if each["apiversion"].startswith("multimodal_sd")
    ] == FOR_MINDIE
    assert (len(WHOLE), len(IN_PARTS), len(FOR_MINDIE)) == (30, 49, 10)


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_recipe(written, name):
    assert check(*written(for_two_layers(RECIPES[name]), MODELS[name.partition("/")[0]])) - {
        "FLOAT"
    }


def test_each_w4a8_expert_follows_the_formula(written):
    _, path = written(for_two_layers(RECIPES["qwen3_moe/qwen3-30b-w4a8-v1"]), "qwen3_moe")
    assert "W4A8_DYNAMIC" in Path(path, DESCRIPTION).read_text()
    errors = errors_by_layer(path, dtype="bfloat16" if EMULATED else "float32")
    assert sum(".experts." in name for name in errors) == 4
    assert max(errors.values()) < (1.5e-2 if EMULATED else 1e-5), errors


@pytest.fixture(scope="module")
def check_matrices(written):
    @functools.cache
    def check_once(qconfig):
        weight, act = map(dict, qconfig)
        experts = [] if act["scope"] == "per_tensor" else ["*mlp.experts*"]
        include = experts + ["*self_attn*"] * (weight["dtype"] != "int4")
        step = {"type": "linear_quant", "qconfig": {"weight": weight, "act": act}}
        step["include"] = include
        if act["dtype"] == "int4":  # Only the step that trains writes these.
            trained = step["qconfig"] | {"weight": weight | {"method": "autoround"}}
            strategy = {"qconfig": trained, "include": ["*self_attn*"]}
            step = {"type": "autoround_quant", "iters": 2, "strategies": [strategy]}
        source, path = written(of_steps(step), "qwen3_moe")
        if label := REFUSED.get((weight["dtype"], act["dtype"])):
            file, message = re.escape(f"{path}/{DESCRIPTION}"), refusal(path)
            assert re.search(
                rf"{file}.* model\.layers\.0\.\S+ the format {label}: not supp", message
            )
        else:
            assert check(source, path) - {"FLOAT"}

    def stored_so(numbers):
        """How the tool searches for scales does not change what it stores."""
        kept = [(key, numbers[key]) for key in ("dtype", "scope", "symmetric")]
        return (*kept, ("method", "minmax"))

    return lambda qconfig: check_once((stored_so(qconfig["weight"]), stored_so(qconfig["act"])))


@pytest.mark.parametrize("name", IN_PARTS)
def test_the_parts_of_a_recipe(check_matrices, floats, tmp_path, name):
    steps = list(steps_of(RECIPES[name]["spec"]["process"]))
    assert {step["type"] for step in steps} <= {*ROUNDING, *FOLDED_IN, *CACHE}
    assert not any(step.get("online") for step in steps)
    for step in steps:
        for each in step.get("strategies", [step]) if step["type"] in ROUNDING else ():
            check_matrices(each["qconfig"])
        if step["type"] == "fa3_quant" and "fp8_e4m3" in str(step):
            path = modelslim_copy(floats("qwen3", "float32"), tmp_path)
            entries = json.loads((tmp_path / DESCRIPTION).read_text())
            entries["model.layers.0.self_attn.quant_type"] = "Q_FP8_DYNAMIC_KV_FP8"
            (tmp_path / DESCRIPTION).write_text(json.dumps(entries | {"fa_quant_type": "FAKQuant"}))
            with pytest.raises(StartupError, match=rf"{DESCRIPTION}.*FP8.*layers\.0\.self_attn"):
                EngineArgs(path).create_engine_config()


def rounding(scope, **others):
    def numbers(scope, symmetric):
        return {"scope": scope, "dtype": "int8", "symmetric": symmetric, "method": "minmax"}

    act = numbers(scope, scope == "per_token")
    qconfig = {"weight": numbers("per_channel", True), "act": act}
    return {"type": "linear_quant", "qconfig": qconfig, "include": ["*"]} | others


@pytest.mark.parametrize(
    ("scope", "label", "layout"),
    [
        ("per_tensor", "W8A8", {}),
        ("per_token", "W8A8_DYNAMIC", {}),
        ("pd_mix", "W8A8_MIX", {}),
        ("per_tensor", "W8A8", {"tensor_parallel_size": 2}),
        ("pd_mix", "W8A8_MIX", {"pipeline_parallel_size": 2}),
    ],
)
def test_smoothing_that_shifts(written, scope, label, layout):
    shifting = {"type": "iter_smooth", "symmetric": False, "enable_subgraph_type": ["norm-linear"]}
    source, path = written(of_steps(shifting, rounding(scope, exclude=["*down_proj"])), "qwen3")
    assert tensors_of(path)["model.layers.1.input_layernorm.bias"].abs().max() > 0.1
    # A shifted input fills its fixed range, which tokens unlike the calibration's then exceed.
    assert check(source, path, clips=label == "W8A8", **layout) == {"FLOAT", label}


def test_an_int8_head(written):
    recipe = for_two_layers(RECIPES["qwen2/qwen2-7b-w8a8"])
    recipe["spec"]["calib_cfg"] |= {"disable_last_linear": False, "disable_names": []}
    source, path = written(recipe, "qwen2")
    assert tensors_of(path)["lm_head.weight"].dtype is torch.int8
    assert check(source, path) == {"FLOAT", "W8A8"}


def test_online_rotation_is_refused(written):
    _, path = written(of_steps({"type": "quarot", "online": True}, rounding("per_token")), "qwen3")
    assert re.search(rf"{path}/\S+ has model\.layers\.\S+, which is for online rot", refusal(path))


def accepted(target, spec):
    with engine(target, dtype="float16", speculative_config=dict(spec)) as llm:
        generate(llm, SHORT_PROMPTS, SamplingParams(max_tokens=12, temperature=0, ignore_eos=True))
        count = statistics(llm)["drafts_accepted"]
    print("accepted:", count)
    return count


@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_a_draft_follows_the_tools_rotation(written, tmp_path, kind):
    smoothing = {"type": "iter_smooth"}
    source, path = written(of_steps({"type": "quarot", "block_size": 32}, smoothing), "qwen3")
    sizes = {"hidden_size": 128, "head_dim": 32}
    draft = tiny_draft(tmp_path, kind, source, Reference(source), **sizes)
    assert accepted(path, draft.spec) > 0.7 * accepted(source, draft.spec) > 10
    if not EMULATED:  # It needs fp32.
        check_draft_model(attrs.evolve(draft, target=path))
