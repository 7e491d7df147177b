"""DeepSeek V4.1's text model as the oracle, since transformers has none.

It is in fp32 and has no cache. DeepSeek's own rounds activations and keys to FP8 and FP4; this
does not. Parameters have the names of the published tensors.
"""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu, softplus

from vllm_cairn.checks import randomized
from vllm_cairn_testkit._v41_attention import Attention, Shared, linear
from vllm_cairn_testkit._v41_engram import Engram, bucket_counts, token_classes
from vllm_cairn_testkit.checkpoints import END_OF_TEXT, VOCABULARY, byte_tokenizer

__all__: list[str] = []

_TINY: dict[str, Any] = {
    **{"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 6, "rms_norm_eps": 1e-20},
    **{"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32, "sliding_window": 12},
    **{"q_lora_rank": 32, "o_lora_rank": 16, "o_groups": 2, "qk_rope_head_dim": 8},
    **{"max_position_embeddings": 512, "rope_theta": 10000, "compress_rope_theta": 1000},
    "rope_scaling": {
        **{"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 128},
        **{"beta_fast": 32, "beta_slow": 1},
    },
    # Layers 2 and 5 reuse a choice of entries, and 4 makes its own among the candidates of 3.
    # Nothing is shared between the two halves.
    "compress_ratios": [0, 2, 2, 1, 1, 1],
    **{"kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3, 4]},
    **{"candidate_source_layer_id": 3, "candidate_topk_blocks": 3, "candidate_block_size": 4},
    # With few heads, entries would tie at a score of zero.
    **{"index_n_heads": 32, "index_head_dim": 16, "index_topk": 6},
    **{"n_routed_experts": 8, "num_experts_per_tok": 3, "n_shared_experts": 1},
    **{"moe_intermediate_size": 32, "hidden_act": "silu", "swiglu_limit": 2.0},
    **{"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "norm_topk_prob": True},
    **{"routed_scaling_factor": 1.5, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6},
    **{"engram_layer_ids": [1, 3], "engram_max_ngram_size": 4, "engram_vocab_size": 70},
    # The padding is "b", whose class is that of "B" and so not its own number.
    **{"engram_n_heads": 2, "engram_head_dim": 32, "engram_pad_token_id": 65},
}


def tiny_v41(folder: Path, **config: Any) -> nn.Module:
    """Save a `randomized` V4.1 without tower or draft, and return it. `config` is `text_config`."""
    text, tokenizer = _TINY | config, byte_tokenizer()
    classes = token_classes(tokenizer)
    text.setdefault("engram_compressed_vocab_size", max(classes) + 1)
    text.setdefault("engram_num_embeddings", bucket_counts(_Config(**text)).sum((1, 2)).tolist())
    model: nn.Module = randomized(DeepseekV41(text, classes)).requires_grad_(False)
    for name, weight in model.named_parameters():
        # These are not matrices to multiply by, and would be too small to matter.
        if name.endswith(("embed.weight", "q_weight", "k_weight")):
            weight.div_(weight.std())

    outer = {
        **{"architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41"},
        **{"dtype": "float32", "eos_token_id": END_OF_TEXT},
        "text_config": {"model_type": "deepseek_v41_text"} | text,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(outer))
    save_file(model.state_dict(), folder / "model.safetensors")
    tokenizer.save_pretrained(folder)
    return model


class DeepseekV41(nn.Module):
    def __init__(self, text_config: dict[str, Any], classes: list[int]) -> None:
        super().__init__()
        self.config = config = _Config(**text_config)
        self.embed = nn.Embedding(config.vocab_size, config.hidden_size)
        layers = range(config.num_hidden_layers)
        self.layers = nn.ModuleList(_Layer(config, layer, classes) for layer in layers)
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.head = linear(config.hidden_size, config.vocab_size)

    def forward(self, batch: Tensor, use_cache: bool = False) -> SimpleNamespace:
        return SimpleNamespace(logits=torch.stack([self._logits(tokens) for tokens in batch]))

    def _logits(self, tokens: Tensor) -> Any:
        count, shared = self.config.hc_mult, Shared()
        streams = self.embed(tokens)[:, None].expand(-1, count, -1)
        read = torch.eye(count)[0].expand(len(tokens), -1)
        for layer in self.layers:
            streams, read = layer(streams, read, tokens, shared)
        return self.head(self.norm(torch.einsum("ts,tsd->td", read, streams)))


class _Config(SimpleNamespace):
    def get_text_config(self) -> "_Config":
        return self


class _Layer(nn.Module):
    def __init__(self, config: Any, layer: int, classes: list[int]) -> None:
        super().__init__()
        self._config, count, hidden = config, config.hc_mult, config.hidden_size
        self.engram = Engram(config, layer, classes) if layer in config.engram_layer_ids else None
        self.attn, self.ffn = Attention(config, layer), _Experts(config)
        mixes = count * (count + 2)
        for part in "attn", "ffn":
            setattr(self, f"{part}_norm", nn.RMSNorm(hidden, config.rms_norm_eps))
            setattr(self, f"hc_{part}_fn", nn.Parameter(torch.zeros(mixes, count * hidden)))
            setattr(self, f"hc_{part}_base", nn.Parameter(torch.zeros(mixes)))
            setattr(self, f"hc_{part}_scale", nn.Parameter(torch.ones(3)))

    def forward(
        self, streams: Tensor, read: Tensor, tokens: Tensor, shared: Shared
    ) -> tuple[Tensor, Tensor]:
        if self.engram is not None:
            streams = self.engram(streams, tokens)
        for part in "attn", "ffn":
            x = getattr(self, f"{part}_norm")(torch.einsum("ts,tsd->td", read, streams))
            y = self.attn(x, shared) if part == "attn" else self.ffn(x)
            # Unlike in V4, the weights for reading the streams are for the part after this one.
            read, write, carry = self._mixes(part, streams)
            streams = write[..., None] * y[:, None] + carry.mT @ streams
        return streams, read

    def _mixes(self, part: str, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        config, flat = self._config, streams.flatten(1)
        count, eps = config.hc_mult, config.hc_eps
        fn, base, scale = (getattr(self, f"hc_{part}_{x}") for x in ("fn", "base", "scale"))
        sizes = [count, count, count * count]
        raw = rms_norm(flat, flat.shape[1:], eps=config.rms_norm_eps) @ fn.T
        raw = raw * scale.repeat_interleave(torch.tensor(sizes)) + base
        read, write, carry = raw.split(sizes, 1)
        # The softmax is Sinkhorn's first pass over the rows.
        carry = carry.unflatten(1, (count, count)).softmax(2) + eps
        for axis in [1, *[2, 1] * (config.hc_sinkhorn_iters - 1)]:
            carry = carry / (carry.sum(axis, keepdim=True) + eps)
        return read.sigmoid() + eps, 2 * write.sigmoid(), carry


class _Experts(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self._config, width = config, config.moe_intermediate_size
        self.gate = nn.Linear(config.hidden_size, config.n_routed_experts)
        nn.init.zeros_(self.gate.bias)
        self.experts = nn.ModuleList(_Expert(config, width) for _ in range(config.n_routed_experts))
        self.shared_experts = _Expert(config, width * config.n_shared_experts)

    def forward(self, x: Tensor) -> Any:
        config, scores = self._config, softplus(x @ self.gate.weight.T).sqrt()
        chosen = (scores + self.gate.bias).topk(config.num_experts_per_tok).indices
        shares = scores * torch.zeros_like(scores).scatter(1, chosen, 1)
        if config.norm_topk_prob and config.num_experts_per_tok > 1:
            shares = shares / shares.sum(1, keepdim=True)
        routed = sum(shares[:, i, None] * expert(x) for i, expert in enumerate(self.experts))
        return config.routed_scaling_factor * routed + self.shared_experts(x)


class _Expert(nn.Module):
    def __init__(self, config: Any, width: int) -> None:
        super().__init__()
        self._limit = config.swiglu_limit or torch.inf
        self.w1, self.w3 = linear(config.hidden_size, width), linear(config.hidden_size, width)
        self.w2 = linear(width, config.hidden_size)

    def forward(self, x: Tensor) -> Any:
        limit = self._limit
        return self.w2(silu(self.w1(x).clamp(max=limit)) * self.w3(x).clamp(-limit, limit))
