"""The drafts inside a DeepSeek V4 or V4.1 checkpoint, from the layers of their oracles."""

import copy
import inspect
import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from vllm_cairn.checks import randomized
from vllm_cairn_testkit import deepseek_v4, deepseek_v41
from vllm_cairn_testkit._streams import StreamsReference
from vllm_cairn_testkit._teaching import Lesson, Oracle, Order, train
from vllm_cairn_testkit._v41_attention import Shared, linear

_NOISE_TOKEN, _RANK, _TAPS = 250, 16, (1, 3, 4)


def make(order: Order) -> Oracle:
    model, folder, target = order.reference.module, order.folder, order.target
    draft = _Predictor(model) if order.kind == "mtp" else _BlockPredictor(model, order.drafts)
    draft.learn([lesson for lesson in order.lessons if len(lesson.tokens) < 100])
    tensors = dict(draft.body.tensors(folder)) | dict(draft.extras.state_dict(prefix="mtp.0."))
    shutil.copytree(target, folder, dirs_exist_ok=True)
    save_file(tensors | load_file(Path(target) / "model.safetensors"), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(draft.keys)
    (folder / "config.json").write_text(json.dumps(config))
    return draft.logits


def _in_draft(tensors: Mapping[str, Tensor], last: int) -> dict[str, Tensor]:
    own = {name: x for name, x in tensors.items() if not name.startswith(("embed.", "head."))}
    return {
        re.sub(r"^layers\.", "mtp.", re.sub("^(?=norm|hc_head)", f"mtp.{last}.", name)): tensor
        for name, tensor in own.items()
    }


class _V4Body(nn.Module):
    """Layers with a window alone, and what lies between them and the target's head."""

    def __init__(self, target: Any, depth: int) -> None:
        super().__init__()
        config = copy.deepcopy(target.config)
        config.num_hidden_layers, config.layer_types = depth, ["sliding_attention"] * depth
        config.mlp_layer_types = ["moe"] * depth
        self.model, self._target = deepseek_v4.v4_model(config), [target]

    def embed(self, tokens: Sequence[int]) -> Any:
        return self._target[0].model.embed_tokens(torch.tensor(tokens)).detach()

    def run(self, streams: Tensor, context: Tensor | None = None) -> Tensor:
        """With a `context`, the tokens are a block that follows it, and sees its window."""
        from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

        decoder, first = self.model.model, 0 if context is None else len(context)
        places, window = torch.arange(first + len(streams)), decoder.config.sliding_window
        cos, sin = decoder.rotary_emb(streams, places[None], "main")
        age = places[first:, None] - places
        seen = (age >= 0) & (age < window) if context is None else places[None] >= first - window
        mask = torch.where(seen, 0.0, -torch.inf)[None, None]
        for layer in decoder.layers:
            cache = None
            if context is not None:
                keys = layer.self_attn.kv_norm(layer.self_attn.kv_proj(context))[None, None]
                keys = apply_rotary_pos_emb(keys, cos[:, :first], sin[:, :first])
                cache = SimpleNamespace(update=lambda x, *_, k=keys, **__: [torch.cat([k, x], 2)])
            own = {"main": (cos[:, first:], sin[:, first:])}
            takes = inspect.signature(layer.self_attn.forward).parameters
            name = "cache" if "cache" in takes else "past_key_values"  # As in transformers 5.22.
            given = {"position_ids": places[None, first:], "attention_mask": mask, name: cache}
            streams = layer(streams[None], position_embeddings=own, **given)[0]
        return streams

    def logits(self, streams: Tensor) -> Any:
        hidden = self.model.model.norm(self.model.model.hc_head(streams[None]))[0]
        return hidden @ self._target[0].lm_head.weight.detach().T

    def block_logits(self, streams: Tensor, context: Tensor) -> Any:
        return self.logits(self.run(streams, context))

    def tensors(self, scratch: Path) -> Mapping[str, Tensor]:
        published = deepseek_v4.published_tensors(self.model, scratch)
        return _in_draft(published, len(self.model.model.layers) - 1)


class _V41Body(nn.Module):
    """With an embedding and a head of its own, as in ModelSlim's checkpoints."""

    def __init__(self, target: Any, depth: int) -> None:
        super().__init__()
        keys = vars(target.config) | {"num_hidden_layers": depth, "compress_ratios": [0] * depth}
        keys |= {f"{role}_layer_ids": [] for role in ("kv_source", "index_source", "engram")}
        keys |= {"n_routed_experts": 4, "num_experts_per_tok": 2}
        self.model = randomized(deepseek_v41.DeepseekV41(keys, []))

    def embed(self, tokens: Sequence[int]) -> Any:
        return self.model.embed(torch.tensor(tokens))

    def block_logits(self, streams: Tensor, context: Tensor) -> Any:
        read = torch.eye(streams.shape[1])[0].expand(len(streams), -1)
        for layer in self.model.layers:
            streams, read = layer(streams, read, None, Shared(context=context))
        return self.model.head(self.model.norm((read[..., None] * streams).sum(1)))

    def tensors(self, scratch: Path) -> Mapping[str, Tensor]:
        tables = {"mtp.0.embed.weight": self.model.embed, "mtp.1.head.weight": self.model.head}
        own = _in_draft(self.model.state_dict(), len(self.model.layers) - 1)
        return own | {name: table.weight.data for name, table in tables.items()}


class _Predictor:
    def __init__(self, target: Any) -> None:
        width, epsilon = target.config.hidden_size, target.config.rms_norm_eps
        parts: dict[str, nn.Module] = {f"{x}norm": nn.RMSNorm(width, epsilon) for x in "eh"}
        parts |= {f"{x}_proj": linear(width, width) for x in "eh"}
        self._streams_after = StreamsReference(target).streams
        self.body: Any = _V4Body(target, 1)
        self.extras, self.keys = randomized(nn.ModuleDict(parts)), {"num_nextn_predict_layers": 1}

    def _predict(self, tokens: Sequence[int], streams: Tensor) -> Any:
        embedded, parts = self.body.embed(tokens), self.extras
        embedded[0] = 0  # As vLLM's class has it.
        mixed = parts.h_proj(parts.hnorm(streams)) + parts.e_proj(parts.enorm(embedded))[:, None]
        return self.body.run(mixed)

    def learn(self, lessons: Sequence[Lesson]) -> None:
        states = [self._streams_after(lesson.tokens)[-1] for lesson in lessons]

        def loss_of(lesson: Lesson, streams: Tensor) -> Tensor:
            first = lesson.prompt_length - 1
            logits = self.body.logits(self._predict(lesson.tokens[1:-1], streams[:-2])[first:])
            return functional.cross_entropy(logits, torch.tensor(lesson.tokens[first + 2 :]))

        both = nn.ModuleList([self.body, self.extras])
        train(both, lambda: torch.stack(list(map(loss_of, lessons[:3], states))).mean())

    def logits(self, text: list[int], drafts: list[int]) -> Any:
        streams = self._streams_after(text[:-1])[-1]
        for count in range(len(drafts)):
            streams = torch.cat([streams, self._predict(text[1:] + drafts[:count], streams)[-1:]])
        return self.body.logits(streams[-len(drafts) :])


class _BlockPredictor:
    """Only its Markov head learns, which is enough for some drafts to stand."""

    def __init__(self, target: Any, block: int) -> None:
        config, is_v41 = target.config, isinstance(target, deepseek_v41.DeepseekV41)
        width, vocabulary = config.hidden_size, config.vocab_size
        self._shape = block, config.hc_mult, width
        self._heads = nn.Embedding(vocabulary, _RANK), linear(_RANK, vocabulary)
        names = ("embed", "head") if is_v41 else ("markov_w1", "markov_w2")
        parts = {
            "main_proj": linear(len(_TAPS) * width, width),
            "main_norm": nn.RMSNorm(width, config.rms_norm_eps),
            "markov_head": nn.ModuleDict(dict(zip(names, self._heads, strict=True))),
            "confidence_head": nn.ModuleDict({"proj": linear(width + _RANK, 1)}),
        }
        self._streams_after = StreamsReference(target).streams
        self.body: Any = (_V41Body if is_v41 else _V4Body)(target, 2)
        self.extras = randomized(nn.ModuleDict(parts))
        self.keys: dict[str, Any] = {
            **{"dspark_block_size": block, "dspark_markov_rank": _RANK, "n_mtp_layers": 2},
            "dspark_noise_token_id": _NOISE_TOKEN,
            "dspark_target_layer_ids": [tap - (not is_v41) for tap in _TAPS],
        }
        if is_v41:
            self.keys |= {"dspark_n_routed_experts": 4, "dspark_num_experts_per_tok": 2}

    def _markov(self, tokens: Sequence[int]) -> Any:
        return self._heads[1](self._heads[0](torch.tensor(tokens)))

    def learn(self, lessons: Sequence[Lesson]) -> None:
        answers = [lesson.tokens[lesson.prompt_length :] for lesson in lessons]
        before = [token for answer in answers for token in answer[:-1]]
        after = torch.tensor([token for answer in answers for token in answer[1:]])
        for _ in range(3):
            train(self.extras, lambda: functional.cross_entropy(self._markov(before), after))

    def logits(self, text: list[int], drafts: list[int]) -> Any:
        streams, parts = self._streams_after(text[:-1]), self.extras
        taps = torch.cat([streams[tap - 1].mean(1) for tap in _TAPS], dim=1)
        block = self.body.embed([text[-1]] + [_NOISE_TOKEN] * (self._shape[0] - 1))
        context = parts.main_norm(parts.main_proj(taps))
        plain = self.body.block_logits(block[:, None].expand(self._shape).contiguous(), context)
        return plain[: len(drafts)] + self._markov([text[-1], *drafts[:-1]])
