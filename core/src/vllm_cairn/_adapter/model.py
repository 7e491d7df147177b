"""Calling one of vLLM's model classes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context

from vllm_cairn._adapter.boundaries import StageInputs, columns_of
from vllm_cairn.collectives import from_every_rank
from vllm_cairn.device import Device
from vllm_cairn.model import Model


@contextmanager
def forward_context(config: VllmConfig) -> Iterator[None]:
    """What vLLM's layers need around each forward pass of the model with this configuration."""
    with (
        # Given the token count, vLLM would exchange it with the other engines once more.
        set_forward_context(None, config),
        torch.compiler.set_stance("force_eager"),  # vLLM marks a few helpers for Inductor.
    ):
        yield


class VllmModel(Model):
    module: Any

    def __init__(self, device: Device, module: Any) -> None:
        self._config = device.settings.vllm_config
        model_config, stage = self._config.model_config, get_pp_group()
        self.module = module
        self.indexes = ()
        self.has_head = stage.is_last_rank

        # Taps follow a stage's own output, and each stage passes on those that it was given.
        taps = from_every_rank(getattr(module, "num_taps", 0), stage)
        self._tap_width = sum(taps) * model_config.get_hidden_size()
        given = sum(taps[: stage.rank_in_group])
        self._inputs = None
        if not stage.is_first_rank:
            self._inputs = StageInputs(module, device, given * model_config.get_hidden_size())
            self.input_buffer = self._inputs.buffer
        reserved = model_config.masked_token_ids
        self._reserved = device.upload(np.array(reserved, np.int64)) if reserved else None

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, **others: torch.Tensor
    ) -> torch.Tensor:
        received, given = self._inputs.unpacked(len(tokens)) if self._inputs else (None, [])
        embedded = others.pop("inputs_embeds", None)
        raw = embedded is None or self._config.model_config.requires_raw_input_tokens
        with forward_context(self._config):
            outputs = self.module(
                input_ids=tokens if raw else None,
                positions=positions,
                intermediate_tensors=received,
                inputs_embeds=embedded,
                **others,
            )
        own, *taps = outputs if self._tap_width else (outputs,)
        parts = [own, *given, *taps] if self.has_head else [*columns_of(own), *given, *taps]
        hidden: torch.Tensor = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        return hidden

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        final = hidden[:, : -self._tap_width] if self._tap_width else hidden
        logits: torch.Tensor = self.module.compute_logits(final)
        return logits.float()

    def features(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden[:, -self._tap_width :] if self._tap_width else hidden

    def hide_reserved(self, logits: torch.Tensor) -> None:
        if self._reserved is not None:
            logits.index_fill_(1, self._reserved, -torch.inf)
