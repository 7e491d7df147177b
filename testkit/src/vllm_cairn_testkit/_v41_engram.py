"""DeepSeek V4.1's Engram: tables of n-grams, whose rows are added to the residual streams."""

import itertools
import math
import re
from typing import Any

import numpy as np
import torch
from tokenizers import normalizers
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm


def token_classes(tokenizer: Any) -> list[int]:
    """A number for each token, shared by those that differ only in case, accents or spacing."""
    backend, numbers, classes = tokenizer.backend_tokenizer, dict[str, int](), []
    steps = normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents()
    fold, trim = normalizers.Sequence([*steps, normalizers.Lowercase()]), normalizers.Strip()
    for token in range(len(tokenizer)):
        text = backend.decode([token], skip_special_tokens=False)
        folded = re.sub("[ \t\r\n]+", " ", fold.normalize_str(text))
        if "\N{REPLACEMENT CHARACTER}" in text:  # Part of a character has no text to compare.
            spelling = backend.id_to_token(token)
        else:
            spelling = folded if folded == " " else trim.normalize_str(folded) or text
        classes.append(numbers.setdefault(spelling, len(numbers)))
    return classes


def bucket_counts(config: Any) -> Tensor:
    """[Engram layer, n-gram length - 2, head]: consecutive primes, so no two heads hash alike."""
    shape = len(config.engram_layer_ids), config.engram_max_ngram_size - 1, config.engram_n_heads
    numbers = itertools.count(max(config.engram_vocab_size, 2))
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return torch.tensor(list(itertools.islice(primes, math.prod(shape)))).view(shape)


class Engram(nn.Module):
    def __init__(self, config: Any, layer: int, classes: list[int]) -> None:
        super().__init__()
        which, width = config.engram_layer_ids.index(layer), config.engram_head_dim
        self._config, self._classes = config, torch.tensor(classes)
        self._buckets = bucket_counts(config)[which]
        # Checkpoints do not hold the multipliers: they are whatever NumPy draws from this seed.
        limit = (2**63 - 1) // config.engram_compressed_vocab_size // 2
        drawn = np.random.default_rng(10007 * layer).integers(limit, size=len(self._buckets) + 1)
        self._multipliers: list[int] = (2 * drawn + 1).tolist()

        streams, hidden = config.hc_mult, config.hidden_size
        self.embed = nn.Embedding(config.engram_num_embeddings[which], width)
        self.wkv = nn.Linear(self._buckets.numel() * width, (streams + 1) * hidden, bias=False)
        self.q_weight = nn.Parameter(torch.ones(streams, hidden))
        self.k_weight = nn.Parameter(torch.ones(streams, hidden))

    def rows(self, tokens: Tensor) -> Tensor:
        """[token, length and head]: where the table holds the n-grams that end at each token."""
        filler = int(self._classes[self._config.engram_pad_token_id])
        terms = (
            pad(self._classes[tokens], (back, 0), value=filler)[: len(tokens)] * multiplier
            for back, multiplier in enumerate(self._multipliers)
        )
        hashes = torch.stack(list(itertools.accumulate(terms, torch.bitwise_xor))[1:], dim=1)
        sizes = self._buckets.flatten()
        return (hashes[..., None] % self._buckets).flatten(1) + sizes.cumsum(0) - sizes

    def forward(self, streams: Tensor, tokens: Tensor) -> Tensor:
        hidden, eps = streams.shape[-1], self._config.rms_norm_eps
        found = self.wkv(self.embed(self.rows(tokens)).flatten(1)).unflatten(1, (-1, hidden))
        query = rms_norm(streams, [hidden], eps=eps) * self.q_weight
        key = rms_norm(found[:, :-1], [hidden], eps=eps) * self.k_weight
        match = (query * key).sum(-1, keepdim=True) / hidden**0.5
        gate = match.abs().clamp(min=1e-6).sqrt().copysign(match).sigmoid()
        return streams.addcmul(gate, found[:, -1:])
