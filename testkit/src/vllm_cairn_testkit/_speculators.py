"""EAGLE-3, DFlash and DSpark drafts, from speculators' models."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.losses import resolve_loss_config
from speculators.models import DFlashDraftModel, DSparkDraftModel, Eagle3DraftModel
from speculators.proposals.greedy import GreedyTokenProposalConfig
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

from vllm_cairn.checks import randomized
from vllm_cairn_testkit._teaching import Oracle, Order, train
from vllm_cairn_testkit.checkpoints import SIZES

_MODELS: dict[str, Any] = {
    "eagle3": Eagle3DraftModel,
    "dflash": DFlashDraftModel,
    "dspark": DSparkDraftModel,
}
_INPUTS = (
    "hidden_states",
    "input_ids",
    "loss_mask",
    "verifier_last_hidden_states",
    "document_ids",
    "position_ids",
)
_LATENT = {
    **{"q_lora_rank": 24, "kv_lora_rank": 48, "num_key_value_heads": 4},
    **{"qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 16},
}


def make(order: Order) -> Oracle:
    kind, reference, lessons, drafts = order.kind, order.reference, order.lessons, order.drafts
    depth = len(reference.taps([0], False)) - 2
    layers = sorted({1, depth // 2, depth - 1, depth}) if kind != "eagle3" else [0, 1, depth]
    # In speculators' own format, the draft knows only the tokens that it is taught, and the even.
    taught = {token for each in lessons for token in each.tokens[each.prompt_length :]}
    known = [t for t in range(reference.vocabulary) if t in taught or t % 2 == 0 or "_" in kind]
    model = _build(order, layers, torch.tensor(known))
    materialized = kind not in ("eagle3", "dspark_mla")

    def inputs(texts: Sequence[list[int]], anchors: Sequence[range]) -> dict[str, Any]:
        """Texts side by side, each with room after it. Drafting starts from its `anchors`."""
        columns = []
        for number, (text, own) in enumerate(zip(texts, anchors, strict=True)):
            tokens = torch.tensor(text + [0] * (drafts + 2))
            taps, places = reference.taps(tokens.tolist(), materialized), torch.arange(len(tokens))
            chosen = (places >= own.start) & (places < own.stop)
            row = [
                torch.cat([taps[n] for n in layers], 1),
                tokens,
                chosen,
                taps[-1],
                places * 0 + number,
            ]
            if kind == "eagle3":  # Each state stands beside the token after it.
                row = [row[0][:-1], *(each[1:] for each in row[1:])]
            columns.append([*row, places[: len(row[0])]])
        joined = (torch.cat(column)[None] for column in zip(*columns, strict=True))
        loss = resolve_loss_config("ce", "eager")
        given: dict[str, Any] = dict(zip(_INPUTS, joined, strict=True), loss_config=loss)
        if kind == "eagle3":
            return given | {"ttt_steps": drafts}
        if kind.startswith("dspark"):
            given["tv_loss_fn"] = resolve_loss_config("tv", "eager")["tv"][0]
        return given | {"max_anchors": sum(map(len, anchors))}

    answers = [range(each.prompt_length, len(each.tokens)) for each in lessons]
    batch = inputs([each.tokens for each in lessons], answers)
    train(model, lambda: model(**batch)[1])
    model.save_pretrained(order.folder)
    if "_" in kind:
        _convert(order.folder, kind, model, layers)

    def logits(text: list[int], guessed: list[int]) -> Tensor:
        module, anchor = sys.modules[_MODELS[kind.partition("_")[0]].__module__], len(text) - 1
        with mock.patch.object(module, "compute_metrics", return_value=(0, {})) as seen:
            model(**inputs([text + guessed], [range(anchor, anchor + 1)]))
        rows = [call.args[0][0] for call in seen.call_args_list]
        own = torch.stack([each[anchor - 1] for each in rows]) if kind == "eagle3" else rows[0]
        spread = torch.full((drafts, reference.vocabulary), -torch.inf)
        return spread.index_copy(1, torch.tensor(known), own[-drafts:])

    return logits


def _build(order: Order, layers: list[int], known: Tensor) -> Any:
    kind, drafts, vocabulary = order.kind, order.drafts, order.reference.vocabulary
    method = kind.partition("_")[0]
    sizes: dict[str, Any] = order.sizes | {
        "head_dim": 64,
        "num_hidden_layers": 1 if method == "eagle3" else 2,
    }
    if kind == "dflash":  # Its causal layer sees all of every text here.
        sizes |= {"layer_types": ["sliding_attention", "full_attention"]}
        sizes |= {"use_sliding_window": True, "sliding_window": 400}
    layer = AutoConfig.for_model("llama" if method == "eagle3" else "qwen3", **sizes)
    layer._attn_implementation = "eager"
    options: dict[str, Any] = {"eagle_aux_hidden_state_layer_ids": layers}
    if method != "eagle3":
        options = {"aux_hidden_state_layer_ids": layers, "mask_token_id": 3, "markov_rank": 16}
        options["block_size"] = drafts + (method == "dflash")
    if method == "dflash":
        del options["markov_rank"]
    config = _MODELS[method].config_class(
        transformer_layer_config=layer,
        draft_vocab_size=len(known),
        speculators_config=SpeculatorsConfig(
            algorithm=method,
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=drafts)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path=None, architectures=[]),
        ),
        **options,
    )
    model = _MODELS[method](config)
    if kind == "dspark_mla":
        for each in model.layers:
            each.self_attn = _LatentAttention()
    randomized(model)

    embedding, head = order.reference.tables()
    # It is given the target's states after their norm, so its own changes no best token.
    tensors = {"embed_tokens.weight": embedding, "verifier_norm.weight": torch.ones(head.shape[1])}
    tensors |= dict.fromkeys(("lm_head.weight", "verifier_lm_head.weight"), head[known])
    if len(known) < vocabulary:
        tensors["t2d"] = torch.isin(torch.arange(vocabulary), known)
        tensors["d2t"] = known - torch.arange(len(known))
    model.load_state_dict(tensors, strict=False)
    return model


class _LatentAttention(DeepseekV3Attention):
    """transformers' layer, over the context and the blocks together."""

    def __init__(self) -> None:
        config: Any = AutoConfig.for_model("deepseek_v3", **(SIZES | _LATENT | {"head_dim": 64}))
        config._attn_implementation = "eager"
        super().__init__(config, 0)

    def forward(self, **given: Any) -> Any:
        context, mask = given["target_hidden"], given["attention_mask"]
        both = torch.cat([context, given["hidden_states"]], dim=1)
        mask = functional.pad(mask, (0, 0, context.shape[1], 0))
        out, _ = super().forward(both, given["position_embeddings"], mask)
        return out[:, context.shape[1] :], None


def _convert(folder: Path, kind: str, model: Any, layers: list[int]) -> None:
    """To the formats that have a flat config.json, and name the layer before each tap."""
    config = model.config.transformer_layer_config.to_dict()
    own = {"mask_token_id": 3, "target_layer_ids": [layer - 1 for layer in layers]}
    if kind == "dflash_zlab":
        config |= {"architectures": ["DFlashDraftModel"], "dflash_config": own}
    else:
        config |= own | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 16}
        config |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
    tensors = load_file(folder / "model.safetensors")
    if kind == "dspark_mla":
        config |= _LATENT | {"architectures": ["K3DSparkModel"], "model_type": "k3_dspark"}
        config |= {"target_hidden_size": SIZES["hidden_size"], "num_target_layers": len(layers)}
        for old, new in (
            ("fc", "context_proj"),
            ("hidden_norm", "context_norm"),
            ("norm", "final_norm"),
        ):
            tensors[f"{new}.weight"] = tensors.pop(f"{old}.weight")
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"block_size": model.block_size}))
