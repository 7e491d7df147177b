"""EAGLE, MTP and a plain draft model, from transformers' layers."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_cairn.checks import random_model, randomized
from vllm_cairn_testkit._teaching import Lesson, Oracle, Order, train
from vllm_cairn_testkit.reference import Reference

_LIKE_DEEPSEEK = "deepseek_v3", "glm_moe_dsa"
_MINIMAX = "minimax_m3"


def make(order: Order) -> Oracle:
    folder, kind, reference, lessons = order.folder, order.kind, order.reference, order.lessons
    if kind == "draft_model":
        return _language_model(order)
    if kind == "eagle":
        config = AutoConfig.for_model("llama", **order.sizes)
    else:
        # Not read from the folder: vLLM may since have put a class of its own into AutoConfig.
        config = copy.deepcopy(reference.module.config)
    predictor = _Predictor(config, reference, normed=kind == "mtp")
    states = [reference.taps(lesson.tokens, False)[-1] for lesson in lessons]

    def loss_of(lesson: Lesson, state: Tensor) -> Tensor:
        tokens, first = torch.tensor(lesson.tokens), lesson.prompt_length - 1
        guess = predictor(tokens[1:-1], state[:-2])[first:]
        wrong = functional.cross_entropy(predictor.head(guess), tokens[first + 2 :])
        return wrong + 3 * functional.mse_loss(guess, state[first + 1 : -1])

    train(predictor, lambda: torch.stack(list(map(loss_of, lessons, states))).mean())
    predictor.body.save_pretrained(folder)
    (_save_eagle if kind == "eagle" else _save_mtp)(folder, predictor, Path(order.target))

    def logits(text: list[int], drafts: list[int]) -> Tensor:
        state = reference.taps(text[:-1], False)[-1]
        for count in range(len(drafts)):
            guess = predictor(torch.tensor(text[1:] + drafts[:count]), state)
            state = torch.cat([state, guess[-1:]])
        rows: Tensor = predictor.head(state[-len(drafts) :])
        return rows

    return logits


class _Predictor(nn.Module):
    """A model of one layer, which reads a hidden state beside the embedding of the next token."""

    def __init__(self, config: Any, reference: Reference, normed: bool) -> None:
        super().__init__()
        config.update({"num_hidden_layers": 1, "first_k_dense_replace": 0})
        config.tie_word_embeddings = False
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[-1:]
        if getattr(config, "mlp_layer_types", None):
            config.mlp_layer_types = ["sparse"]
        self.body: Any = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        decoder, width = self.body.model, config.hidden_size
        self.enorm, self.hnorm = (
            type(decoder.norm)(width, config.rms_norm_eps) if normed else nn.Identity()
            for _ in "eh"
        )
        if not normed:
            decoder.norm = decoder.layers[0].input_layernorm = nn.Identity()
        self.norm, self.head = decoder.norm, self.body.lm_head
        if config.model_type.startswith(_MINIMAX):  # It passes on the state before its norm.
            self.head, decoder.norm = nn.Sequential(self.norm, self.head), nn.Identity()
        self.fc = nn.Linear(2 * width, width, bias=False)
        randomized(self)
        embedding, head = reference.tables()
        for table, values in (decoder.embed_tokens, embedding), (self.body.lm_head, head):
            table.weight = nn.Parameter(values.detach().clone(), requires_grad=False)

    def forward(self, tokens: Tensor, states: Tensor) -> Any:
        embedded = self.body.model.embed_tokens(tokens)
        if self.body.config.model_type.startswith((*_LIKE_DEEPSEEK, _MINIMAX)):
            embedded[0] = 0  # As vLLM's class has it.
        mixed = self.fc(torch.cat([self.enorm(embedded), self.hnorm(states)], dim=1))
        return self.body.model(inputs_embeds=mixed[None], use_cache=False).last_hidden_state[0]


def _layer_tensors(folder: Path, prefix: str) -> dict[str, Tensor]:
    tensors, old = load_file(folder / "model.safetensors"), "model.layers.0."
    return {k.replace(old, prefix): v.clone() for k, v in tensors.items() if k.startswith(old)}


def _save_eagle(folder: Path, predictor: _Predictor, _: Path) -> None:
    tensors = _layer_tensors(folder, "layers.0.") | {"fc.weight": predictor.fc.weight}
    save_file(tensors, folder / "model.safetensors")


def _save_mtp(folder: Path, predictor: Any, target: Path) -> None:
    """The target's checkpoint, with the layer added under its publisher's names."""
    config = json.loads((target / "config.json").read_text())
    if config["model_type"].startswith(_LIKE_DEEPSEEK):
        key, prefix = "num_nextn_predict_layers", f"model.layers.{config['num_hidden_layers']}."
        layer, names = prefix, ["enorm", "hnorm", "eh_proj", "shared_head.norm"]
    elif config["model_type"].startswith(_MINIMAX):
        key, prefix = "num_mtp_modules", "language_model.model.mtp.layers.0."
        layer, names = (
            f"{prefix}transformer_layer.",
            ["enorm", "hnorm", "eh_proj", "final_layernorm"],
        )
        config["text_config"][key] = 1
    else:
        key, prefix, layer = "mtp_num_hidden_layers", "mtp.", "mtp.layers.0."
        names = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]
    modules = predictor.enorm, predictor.hnorm, predictor.fc, predictor.norm
    tensors = _layer_tensors(folder, layer) | load_file(target / "model.safetensors")
    tensors |= {f"{prefix}{n}.weight": each.weight for n, each in zip(names, modules, strict=True)}
    shutil.copytree(target, folder, dirs_exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {key: 1}))


def _language_model(order: Order) -> Oracle:
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "head_dim": 64}
    model = random_model("qwen3", **(order.sizes | sizes))

    def loss_of(lesson: Lesson) -> Tensor:
        tokens, first = torch.tensor(lesson.tokens), lesson.prompt_length
        return functional.cross_entropy(
            model(tokens[None]).logits[0, first - 1 : -1], tokens[first:]
        )

    train(model, lambda: torch.stack(list(map(loss_of, order.lessons))).mean())
    model.save_pretrained(order.folder)
    return lambda text, drafts: Reference(model).logits(text + drafts[:-1])[-len(drafts) :]
