"""V4.1's Engram: tables of hashed n-grams, whose rows are added to the streams."""

from __future__ import annotations

from collections.abc import Callable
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
from vllm_cairn.loading import Rotation, multiplier
from vllm_cairn.ops import rms_norm
from vllm_cairn.parts import Linears, vector
from vllm_cairn.services import Service, Worker
from vllm_cairn.step import Batch
from vllm_cairn_deepseek_v4._config import DeepseekConfig

_ROTATION_KEY = "engram_rotation_config"
# The values are rotated with the streams, and what the streams are matched against is not.
_ROTATION = {
    "value_projection_rotated": True,
    "value_basis": "quarot_global",
    "key_and_gate_basis": "original",
    "runtime_delta_rotation": False,
}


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
        self._model: Any = engine.model_config
        self._declared = getattr(self._model.hf_config, _ROTATION_KEY, config.get(_ROTATION_KEY))
        self._unrotate: Callable[[Tensor], Tensor] | None = None

    def follow_rotation(self, rotation: Rotation) -> None:
        if self._declared != _ROTATION:
            raise StartupError(
                f"The streams of {self._model.model} are rotated (QuaRot), but the {_ROTATION_KEY} "
                f"in its config.json is {self._declared}, and only {_ROTATION} is implemented.",
                "Quantize the model without that rotation.",
            )
        if (matrix := rotation.matrix()) is not None:
            self._unrotate = multiplier(matrix, self._model.dtype, self.q_weight.device)

    def process_weights_after_loading(self) -> None:
        if self._declared and not self._unrotate:
            raise StartupError(
                f"{self._model.model}/config.json has an {_ROTATION_KEY}, but no description of "
                "the checkpoint names the matrix of that rotation.",
                "Check that the files are whole, and that vllm-cairn-checkpoints is in use.",
            )

    def forward(self, streams: Tensor, classes: Tensor) -> Any:
        """`classes` has those of each token's n-gram."""
        factors, primes, starts = self.buffers(recurse=False)
        _, *hashes = accumulate((classes * factors).unbind(1), torch.bitwise_xor)
        rows = (torch.stack(hashes, dim=1)[..., None] % primes).flatten(1) + starts
        width, epsilon = self._config.hidden_size, self._config.rms_norm_eps
        found = self.wkv(self.embed(rows).flatten(1))[0].unflatten(1, (-1, width))
        original = self._unrotate(streams) if self._unrotate else streams
        queries, keys = (rms_norm(x, None, epsilon) for x in (original, found[:, :-1]))
        match = (queries * self.q_weight * keys * self.k_weight).sum(2, keepdim=True) / width**0.5
        root = match.abs().clamp(min=1e-6).sqrt()
        share = torch.where(match < 0, -root, root).sigmoid()
        return (streams + share * found[:, -1:]).to(streams.dtype)
