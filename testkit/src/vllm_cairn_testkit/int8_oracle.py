"""Each int8 layer of an engine against its format's formula, in numpy's integers."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from vllm import LLM, SamplingParams

from vllm_cairn.deferred import settled
from vllm_cairn_testkit.engines import generate
from vllm_cairn_testkit.int8_checkpoints import DESCRIPTION
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.transcripts import SHORT_PROMPTS, Ask

__all__: list[str] = []

NOISE = 1.0
"""The limit for `typical_error`, which only tells gross faults: another model is off by about 5.

Tiny models are sharp. Rounded to int8 in the same way, Moonshot's own K3 is off by 0.5.
"""

_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
}

Arrays = Mapping[str, np.ndarray]
Calls = dict[str, tuple[np.ndarray, np.ndarray]]


def typical_error(ask: Ask, reference: Reference) -> float:
    """The median error in a log-probability against the float model."""
    params = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=3, seed=0)
    error = float(reference.errors(ask(SHORT_PROMPTS, [params] * len(SHORT_PROMPTS))).median())
    print("typical error:", error)
    return error


def layer_errors(llm: LLM, folder: str, fused: bool = False) -> dict[str, float]:
    """For each int8 layer and expert in an eager engine, its error as a share of its output.

    If norms and gates stay `fused`, a layer may round other floats than the formula does.
    """
    llm.collective_rpc(_record, args=(fused,))
    generate(llm, [random_prompt(41, 256, seed=7)], SamplingParams(max_tokens=1))
    ranks: list[Calls] = llm.collective_rpc(lambda worker: worker.get_model().calls)
    stored, errors = _stored(folder), {}
    for name in ranks[0]:
        home, _, last = name.rpartition(".")
        layers = [f"{home}.{part}" for part in _FUSED.get(last, [last])]
        if f"{home}.w1.weight" in stored:
            layers = [
                f"{home}.{w}" for w in (["w2"] if last in ("w2", "down_proj") else ["w1", "w3"])
            ]
        pairs = list(_compared(stored, layers, [calls[name] for calls in ranks]))
        errors[name] = max(np.abs(got - want).max() / np.abs(want).max() for got, want in pairs)
    return errors


def by_the_formulas(folder: str) -> Reference:
    """transformers' model of a dense checkpoint, with its biases and each int8 layer's formula."""
    stored = _stored(folder)
    config = AutoConfig.from_pretrained(folder)
    config.tie_word_embeddings = "lm_head.weight" not in stored
    vars(config).pop("quantization_config", None)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    def product(layer: str, x: torch.Tensor) -> torch.Tensor:
        return torch.tensor(_formula(stored, layer, [x[0].numpy()]), dtype=torch.float32)[None]

    for name, module in model.named_modules():
        if (weight := stored.get(f"{name}.weight")) is None:
            continue
        if weight.dtype == np.int8:
            module.forward = partial(product, name)
            continue
        module.weight.data = torch.tensor(weight)
        if getattr(module, "bias", None) is not None:
            module.bias.data.zero_()
        bias = torch.tensor(stored.get(f"{name}.bias", 0.0))
        module.register_forward_hook(lambda _, __, y, bias=bias: y + bias)
    return Reference(model.eval())


def _stored(folder: str) -> Arrays:
    """Of a layer with both kinds of scales, only those for dynamic inputs."""
    file = Path(folder, DESCRIPTION)
    labels = json.loads(file.read_bytes()) if file.exists() else {}
    return {
        name: (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        for file in Path(folder).glob("*.safetensors")
        for name, tensor in load_file(file).items()
        if not (name.endswith(".input_scale") and labels.get(name) == "W8A8_MIX")
    }


def _compared(
    stored: Arrays, layers: list[str], ranks: list[tuple[np.ndarray, np.ndarray]]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if ranks[0][0].shape[1] < stored[f"{layers[0]}.weight"].shape[1]:
        yield np.sum([y for _, y in ranks], 0), _formula(stored, layers[0], [x for x, _ in ranks])
        return
    for rank, (x, y) in enumerate(ranks):
        parts = [_formula(stored, layer, [x]) for layer in layers]
        if layers[0].endswith("in_proj_qkv"):  # Each is split by itself. Values are as wide as z.
            keys = (parts[0].shape[1] - parts[1].shape[1]) // 2
            parts[:1] = np.split(parts[0], [keys, 2 * keys], 1)
        if y.shape[1] < sum(part.shape[1] for part in parts):
            parts = [np.split(part, len(ranks), 1)[rank] for part in parts]
        yield y, np.concatenate(parts, 1)


def _formula(stored: Arrays, layer: str, shards: list[np.ndarray]) -> Any:
    """`shards` are the ranks' columns of the input, each of which has its own dynamic scale."""
    own = {name.removeprefix(f"{layer}."): values for name, values in stored.items()}
    weight, bias = own["weight"].astype(np.int64).T, own.get("bias", 0)
    if "input_scale" not in own:
        total: Any = 0
        for x, rows in zip(shards, np.split(weight, len(shards)), strict=True):
            scale = np.abs(x).max(1, keepdims=True) / np.float32(127)
            total += (np.rint(x / scale).astype(np.int64) @ rows) * scale
        return total * own["weight_scale"].flatten() + bias

    offset = own.get("input_offset", own.get("input_zero_point", np.zeros(1, np.float32)))
    steps = np.concatenate(shards, 1) / own["input_scale"] + offset
    codes = np.rint(steps).clip(-128, 127).astype(np.int64)
    if "deq_scale" not in own:
        sums = (codes - offset.astype(np.int64)) @ weight
        return sums * own["input_scale"] * own["weight_scale"].flatten() + bias
    scales = own["deq_scale"]
    if scales.dtype == np.int64:
        scales = scales.astype(np.int32).view(np.float32)
    return (codes @ weight + own["quant_bias"]) * scales


def _record(worker: Any, fused: bool) -> None:
    model = worker.get_model()
    model.calls = {}

    def keep(name: str, x: torch.Tensor, y: torch.Tensor) -> None:
        if len(x):
            model.calls[name] = x.float().cpu().numpy().copy(), y.float().cpu().numpy().copy()

    def dense(name: str, apply: Any) -> Any:
        def watched(layer: Any, x: torch.Tensor, bias: Any = None) -> Any:
            keep(name, x, y := apply(layer, x if fused else settled(x), bias))
            return y

        return watched

    def grouped(home: str, last: str, product: Any) -> Any:
        def watched(x: torch.Tensor, counts: torch.Tensor) -> Any:
            y, sizes = product(x if fused else settled(x), counts), counts.tolist()
            for expert, pair in enumerate(zip(x.split(sizes), y.split(sizes), strict=True)):
                keep(f"{home}.{expert}.{last}", *pair)
            return y

        return watched

    for path, layer in model.named_modules():
        name = re.sub(r"^language_model\.|\.routed_experts$", "", path)
        if type(getattr(layer, "quant_method", None)).__name__ == "Int8Linear":
            layer.quant_method.apply = dense(name, layer.quant_method.apply)
        for stack, part, last in ("w13", "_widen", "gate_up_proj"), ("w2", "_narrow", "down_proj"):
            if type(getattr(layer, "_formats", {}).get(stack)).__name__ == "Int8Experts":
                setattr(layer, part, grouped(name, last, getattr(layer, part)))
