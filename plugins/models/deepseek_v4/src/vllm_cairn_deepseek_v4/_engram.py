"""V4.1's Engram: tables of hashed n-grams, whose rows are added to the streams."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoTokenizer
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.models.deepseek_v41.common import engram

from vllm_cairn import StartupError
from vllm_cairn.ops import rms_norm
from vllm_cairn.parts import Linears, vector
from vllm_cairn.services import Service, Worker
from vllm_cairn.step import Batch
from vllm_cairn_deepseek_v4._config import DeepseekConfig


class Lookback(Service):
    """Gives the model each token's n-gram, newest first. Before a text's start there is -1."""

    def __init__(self, worker: Worker, length: int) -> None:
        device = worker.device
        self._worker, self._back = worker, np.arange(length)
        shape = device.settings.max_tokens, length
        self._ngrams = torch.zeros(shape, dtype=torch.int64, device=device.torch_device)

    def feed(self, view: Batch, inputs: dict[str, Tensor]) -> None:
        ledger, places = self._worker.ledger, view.positions[:, None] - self._back
        rows = view.ledger_rows(ledger.spare_row).repeat(len(self._back))
        tokens = ledger.read(rows, places.clip(min=0).ravel()).view(places.shape)
        ngrams = inputs["ngrams"] = self._ngrams[: view.size]
        ngrams.copy_(tokens.masked_fill(self._worker.device.upload(places < 0), -1))


def token_classes(config: DeepseekConfig, engine: VllmConfig) -> Tensor:
    """What each token is hashed as, and last of all -1. Spellings that are alike share a class."""
    model = engine.model_config
    tokenizer = AutoTokenizer.from_pretrained(model.tokenizer, revision=model.tokenizer_revision)
    with torch.device("cpu"):
        classes, count = engram.build_compressed_token_map(tokenizer)
    if count != config.engram_compressed_vocab_size:
        raise StartupError(
            f"The tokenizer gives {count} classes of tokens, but the model's n-grams were hashed "
            f"with {config.engram_compressed_vocab_size}.",
            "Use the model's own tokenizer.",
        )
    filler = classes[config.engram_pad_token_id]
    return torch.tensor(classes + [filler] * (1 + config.vocab_size - len(classes)))


class Engram(nn.Module):
    def __init__(
        self, config: DeepseekConfig, number: int, engine: VllmConfig, prefix: str
    ) -> None:
        super().__init__()
        self._config, layout = config, engram.EngramLayout(config)
        which, hidden = layout.layer_ids.index(number), config.hidden_size
        factors = engram.compute_hash_multipliers(
            (number,), layout.max_ngram_size, layout.compressed_vocab_size
        )
        primes = torch.tensor(layout.primes[which])
        if (needed := int(primes.sum())) > layout.num_embeddings[which]:
            raise StartupError(
                f"Layer {number} hashes n-grams into {needed} rows, more than its table has.",
                "Check engram_num_embeddings in the model's config.json.",
            )
        self.register_buffer("factors", factors[0], persistent=False)
        self.register_buffer("primes", primes, persistent=False)
        self.register_buffer("starts", layout.offsets[which], persistent=False)
        self.embed = VocabParallelEmbedding(layout.num_embeddings[which], layout.head_dim)
        inputs, outputs = layout.n_hash_cols * layout.head_dim, (config.hc_mult + 1) * hidden
        self.wkv = Linears(engine, prefix).replicated("wkv", inputs, outputs)
        self.q_weight, self.k_weight = (vector(config.hc_mult, hidden) for _ in "qk")

    def forward(self, streams: Tensor, classes: Tensor) -> Any:
        """`classes` has those of each token's n-gram."""
        factors, primes, starts = self.buffers(recurse=False)
        _, *hashes = accumulate((classes * factors).unbind(1), torch.bitwise_xor)
        rows = (torch.stack(hashes, dim=1)[..., None] % primes).flatten(1) + starts
        width, epsilon = self._config.hidden_size, self._config.rms_norm_eps
        found = self.wkv(self.embed(rows).flatten(1))[0].unflatten(1, (-1, width))
        queries, keys = (rms_norm(x, None, epsilon) for x in (streams, found[:, :-1]))
        match = (queries * self.q_weight * keys * self.k_weight).sum(2, keepdim=True) / width**0.5
        root = match.abs().clamp(min=1e-6).sqrt()
        share = torch.where(match < 0, -root, root).sigmoid()
        return (streams + share * found[:, -1:]).to(streams.dtype)
