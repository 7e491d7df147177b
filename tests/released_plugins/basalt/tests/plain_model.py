"""The model in plain PyTorch, without a cache. Put the code that you trained with in its place.

`python plain_model.py FOLDER` writes a tiny checkpoint.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from vllm_cairn.checks import randomized
from vllm_cairn_testkit.checkpoints import SIZES, byte_tokenizer

from vllm_cairn_basalt._config import Config


def linears(**shapes):
    return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


class PlainLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        hidden, inner = config.hidden_size, config.intermediate_size
        wide = config.num_attention_heads * config.head_dim
        narrow = config.num_key_value_heads * config.head_dim
        self.norm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.attention = linears(
            q=(hidden, wide),
            k=(hidden, narrow),
            v=(hidden, narrow),
            gate=(hidden, wide),
            out=(wide, hidden),
        )
        self.mlp = linears(up=(hidden, inner), down=(inner, hidden))

    def rotate(self, x):
        half = self.config.head_dim // 2
        speeds = self.config.rotary_base ** -(torch.arange(half) / half)
        angles = torch.arange(x.shape[-2])[:, None] * speeds
        turned = torch.complex(*x.chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    def forward(self, hidden):
        x, attention = self.norm(hidden), self.attention
        query, key, value = (
            attention[part](x).unflatten(-1, (-1, self.config.head_dim)).transpose(1, 2)
            for part in "qkv"
        )
        heads = functional.scaled_dot_product_attention(
            self.rotate(query), self.rotate(key), value, is_causal=True, enable_gqa=True
        )
        gated = heads.transpose(1, 2).flatten(2) * attention.gate(x).sigmoid()
        return hidden + attention.out(gated) + self.mlp.down(self.mlp.up(x).relu().square())


class PlainModel(nn.Module):
    """It is called like a model of transformers, which is what the test kit's `Reference` does."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.Sequential(*(PlainLayer(config) for _ in range(config.num_hidden_layers)))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, tokens, use_cache=False):
        hidden = self.layers(self.embed_tokens(tokens))
        return SimpleNamespace(logits=self.lm_head(self.norm(hidden)))


def save_tiny(folder):
    """Write a checkpoint with seeded weights, and return its model."""
    config = Config(**SIZES, architectures=["BasaltForCausalLM"])
    model = randomized(PlainModel(config))
    config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    save_file(model.state_dict(), Path(folder, "model.safetensors"))
    return model


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python plain_model.py FOLDER")
    save_tiny(sys.argv[1])
