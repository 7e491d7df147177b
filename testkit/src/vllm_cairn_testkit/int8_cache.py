"""transformers with a cache that is rounded to int8, and checkpoints that declare such a cache."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import DynamicCache
from vllm import RequestOutput

from vllm_cairn_testkit.reference import TOLERANCE, Reference

__all__: list[str] = []

DESCRIPTION = "quant_model_description.json"

Rounding = Callable[[Tensor, int, str], Tensor]
"""It gets [..., heads, tokens, width], the layer's number, and "k" or "v"."""


def by_token(x: Tensor, *_: object) -> Tensor:
    step = x.abs().amax(-1, keepdim=True) / 127
    return (x / step).nan_to_num().round() * step


def by_tile(x: Tensor, *_: object) -> Tensor:
    return by_token(x if x.shape[-1] % 128 else x.unflatten(-1, (-1, 128))).view(x.shape)


def as_stored(path: str) -> Rounding:
    """By the tensors of a checkpoint in any of the formats. A layer without any is left alone."""
    stored = {k: v for file in Path(path).glob("*.safetensors") for k, v in load_file(file).items()}

    def rounded(x: Tensor, layer: int, side: str) -> Tensor:
        for names in (
            (f"{side}_proj.kv_cache_scale", f"{side}_proj.kv_cache_offset"),
            (f"fa_{side}.scale", f"fa_{side}.offset"),
            (f"{side}_scale", f"{side}_zero_point"),
        ):
            step, zero = (stored.get(f"model.layers.{layer}.self_attn.{name}") for name in names)
            if step is not None:
                heads = x.shape[-3] if step.numel() > 1 else 1
                step = step.float().view(heads, 1, -1)
                zero = torch.zeros_like(step) if zero is None else zero.float().view(step.shape)
                return ((x / step + zero).round().clip(-128, 127) - zero) * step
        return x

    return rounded


class RoundedReference(Reference):
    """It attends to rounded keys and values, or in a model with latents to rounded latents."""

    def __init__(self, model: Any, rounding: Rounding, index_keys: bool = False) -> None:
        super().__init__(model)
        self._rounding, self._index_keys = rounding, index_keys

    @torch.inference_mode()
    def logits(self, tokens: Sequence[int]) -> Tensor:
        rounding, index_keys, hooks = self._rounding, self._index_keys, list[Any]()

        class Rounded(DynamicCache):
            def update(self, *given: Any, **more: Any) -> Any:
                key, value, layer, *rest = given
                if not hooks:
                    key, value = rounding(key, layer, "k"), rounding(value, layer, "v")
                return super().update(key, value, layer, *rest, **more)

            def update_indexer(self, key: Any, layer: int) -> Any:
                step = key.abs().amax(-1, keepdim=True) / 127
                return (key / step).round() * step.half() if index_keys else key

        for name, module in self.module.named_modules():
            if name.endswith("kv_a_layernorm"):

                def hook(_: object, __: object, y: Tensor, n: int = int(name.split(".")[2])) -> Any:
                    return rounding(y, n, "k")

                hooks.append(module.register_forward_hook(hook))
        cache = Rounded(config=self.module.config)
        result = self.module(torch.tensor([tokens]), cache=cache, use_cache=True)
        for each in hooks:
            each.remove()
        logits: Tensor = result.logits[0]
        return logits


def assert_follows(outputs: Sequence[RequestOutput], rounded: Reference, floats: Reference) -> None:
    """An fp32 engine must be as near to the `rounded` reference as others are to `floats`.

    A number that is nearly halfway between two codes may get either, which moves a few positions.
    """
    errors, without = rounded.errors(outputs), floats.errors(outputs)
    print("median, nine in ten, worst:", errors.quantile(torch.tensor([0.5, 0.9, 1])).tolist())
    assert errors.median() < TOLERANCE / 10
    assert errors.quantile(0.9) < TOLERANCE
    assert errors.max() < without.max() / 4
    assert 20 * errors.median() < without.median(), "the rounding does not show"


def with_tensors(
    source: str, folder: Path, tensors: Mapping[str, Tensor], entries: Mapping[str, str] | None
) -> str:
    """A copy of a float checkpoint with more `tensors`, and with `entries` ModelSlim's file."""
    shutil.copytree(source, folder)
    floats = load_file(folder / "model.safetensors")
    save_file({**floats, **tensors}, folder / "model.safetensors", {"format": "pt"})
    if entries is not None:
        described = dict.fromkeys([*floats, *tensors, "model_quant_type"], "FLOAT") | dict(entries)
        (folder / DESCRIPTION).write_text(json.dumps(described))
    return str(folder)


def c8_checkpoint(source: str, folder: Path, layers: Sequence[int] = (0, 1)) -> str:
    """With scales that differ by channel and clip a few numbers, and with offsets."""
    config, tensors = json.loads(Path(source, "config.json").read_text()), {}
    size, drawn = config["num_key_value_heads"] * config["head_dim"], torch.Generator()
    drawn.manual_seed(0)
    for name in (f"model.layers.{n}.self_attn.{s}_proj.kv_cache" for n in layers for s in "kv"):
        tensors[f"{name}_scale"] = (0.025 + 0.05 * torch.rand(size, generator=drawn)).bfloat16()
        tensors[f"{name}_offset"] = torch.randint(-20, 20, (size,), generator=drawn).float()
    entries = dict.fromkeys([*tensors, "kv_cache_type", "kv_quant_type"], "C8")
    return with_tensors(source, folder, tensors, entries)


def compressed_checkpoint(source: str, folder: Path, **scheme: object) -> str:
    """compressed-tensors, with one scale for a layer's keys and one for its values."""
    config = json.loads(Path(source, "config.json").read_text())
    tensors = {
        f"model.layers.{layer}.self_attn.{side}_scale": torch.tensor([scale + layer / 100])
        for layer in range(config["num_hidden_layers"])
        for side, scale in (("k", 0.03), ("v", 0.05))
    }
    path = with_tensors(source, folder, tensors, None)
    usual = {"num_bits": 8, "type": "int", "strategy": "tensor", "dynamic": False}
    declared = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
    config["quantization_config"] = declared | {"kv_cache_scheme": usual | scheme}
    (folder / "config.json").write_text(json.dumps(config))
    return path


def fak_checkpoint(source: str, folder: Path, layers: Sequence[int]) -> str:
    """Only `fa_k` matters, so the other scales are far from it."""
    heads = json.loads(Path(source, "config.json").read_text())["num_attention_heads"]
    tensors, types = {}, {"fa_quant_type": "FAKQuant"}
    for layer in layers:
        prefix = f"model.layers.{layer}.self_attn"
        types[f"{prefix}.quant_type"] = "INT8"
        for side, count, scale in ("q", heads, 0.5), ("k", 1, 0.02 + layer / 64), ("v", 1, 0.7):
            tensors[f"{prefix}.fa_{side}.scale"] = torch.full((count, 1), scale)
            tensors[f"{prefix}.fa_{side}.offset"] = torch.zeros(count, 1, dtype=torch.int8)
    return with_tensors(source, folder, tensors, dict.fromkeys(tensors, "FAQuant") | types)
