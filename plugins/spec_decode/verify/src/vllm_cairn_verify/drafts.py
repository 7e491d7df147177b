"""What drafters with a model of their own have in common."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from vllm_cairn import StartupError, ops
from vllm_cairn.drafting import Advance, Drafts, Taps, Workshop
from vllm_cairn.ledger import Request
from vllm_cairn.sampling import Draw
from vllm_cairn.settings import Settings
from vllm_cairn.step import Batch
from vllm_cairn_verify._backlog import FeatureBacklog
from vllm_cairn_verify._options import DraftOptions, is_paced

__all__ = ["FeatureBacklog", "Round", "configured_taps", "is_paced", "tapped_layers"]

# Once a request's drafts are less likely than this to stand, another seldom repays its pass.
_LEAST_CHANCE = 0.2


def tapped_layers(hf_config: Any) -> list[int]:
    """After how many layers each tap comes, going by a draft's config.json."""
    keys = vars(hf_config)
    keys = keys | (keys.get("eagle_config") or {}) | (keys.get("dflash_config") or {})
    layers = keys.get("eagle_aux_hidden_state_layer_ids") or keys.get("layer_ids")
    # The second kind of key names the layer before the tap.
    before = keys.get("target_layer_ids") or keys.get("dspark_target_layer_ids") or ()
    shift = hf_config.model_type != "deepseek_v41"  # Except there.
    return list(layers or [layer + shift for layer in before])


def configured_taps(settings: Settings, default: Sequence[int], materialized: bool) -> Taps:
    """Those that the draft's config.json names, of the kind that it was probably trained on."""
    config: Any = settings.vllm_config
    draft = config.speculative_config.draft_model_config
    layers = tapped_layers(draft.hf_config) or default
    depth = config.model_config.get_total_num_hidden_layers()
    if not layers or len(set(layers) & set(range(depth + 1))) < len(layers):
        raise StartupError(
            f"{draft.model} reads the hidden states after {list(layers)} layers, which are not "
            f"different places in a model of {depth}.",
            "Use a draft that was made for this model.",
        )
    if (kind := settings.options(DraftOptions).draft_taps) != "auto":
        materialized = kind == "materialized"
    elif variable := os.environ.get("VLLM_KIMI_K3_AUX_ATTN_RES_STREAM"):
        materialized = variable == "1"
    return Taps(tuple(sorted(layers)), materialized)


class Round:
    """One step's drafting. The requests in `live` have room for drafts, and get `depth` each."""

    def __init__(self, workshop: Workshop, advances: Sequence[Advance], depth: int) -> None:
        self._workshop = workshop
        self._advances = advances
        self._depth = depth
        self._left_out: set[Request] = set()
        self._chances: dict[Request, float] = {}
        self._cut_at: dict[Request, int] = {}
        self.caught_up = 0
        """What `result` reports as `Drafts.caught_up`."""
        self.burden: float | None = None
        """What `result` reports as `Drafts.burden`."""

    def leave_out(self, request: Request) -> None:
        """Give it no drafts. This must precede any use of `live`."""
        self._left_out.add(request)

    @cached_property
    def live(self) -> list[Advance]:
        return [advance for advance in self._advances if self._has_room(advance)]

    @cached_property
    def _places(self) -> np.ndarray:
        return np.array([(each.request.row, each.length) for each in self.live]).T

    @property
    def in_step(self) -> bool:
        """Engines that share the draft's experts run every pass together, with or without work."""
        config = self._workshop.settings.vllm_config
        return bool(config.model_config.is_moe and config.parallel_config.data_parallel_size > 1)

    @property
    def rests(self) -> bool:
        """Whether no drafts are wanted, so that a draft model may put its reading off."""
        return not self._depth and not self.in_step

    def standing(self, features: Tensor) -> tuple[Batch, Tensor]:
        """The step without the drafts that failed, and those rows of its `features`."""
        batch = Batch(tuple(advance.row for advance in self._advances))
        if batch.size == len(features):
            return batch, features
        tokens = np.concatenate([each.first + np.arange(each.row.count) for each in self._advances])
        return batch, features[self._workshop.device.upload(tokens)]

    def last_of_live(self, batch: Batch, rows: Tensor) -> Tensor:
        """From `rows` for a batch with a row for each advance, the last of each live one."""
        live = [self._has_room(advance) for advance in self._advances]
        return rows[self._workshop.device.upload(batch.query_starts[1:][live] - 1)]

    def draw(self, logits: Tensor, offset: int) -> Tensor:
        """Choose draft number `offset` of each live request from its fp32 row, and write it down.

        A sampled draft gets the noise that the target will get there, so the two tend to agree.
        """
        workshop = self._workshop
        spec: Any = workshop.settings.vllm_config.speculative_config
        if spec.draft_sample_method == "probabilistic":
            draws = [Draw(n, a.request, a.length + offset) for n, a in enumerate(self.live)]
            tokens, _ = workshop.sampler.sample(logits, draws, workshop.ledger.tokens)
        else:
            tokens = ops.gumbel_sample(logits, None)
        workshop.ledger.write(self._places[0], self._places[1] + offset, tokens)
        return tokens

    def is_worth_more(self, logits: Tensor, offset: int) -> bool:
        """Whether to go on after draft number `offset`. Call it before `draw` changes `logits`.

        A request gets no further drafts once the model has too little confidence in those so far.
        """
        if offset + 1 < self._depth and is_paced(self._workshop.device):
            for advance, top in zip(self.live, logits.softmax(1).amax(1).tolist(), strict=True):
                request = advance.request
                self._chances[request] = chance = self._chances.get(request, 1.0) * top
                if not chance >= _LEAST_CHANCE:
                    self._cut_at.setdefault(request, offset + 1)
        return offset + 1 < self._depth and len(self._cut_at) < len(self.live)

    def result(self, confidences: Tensor | None = None) -> Drafts:
        sampling = (each for each in self._advances if each.tokens)
        counts = [self._cut_at.get(a.request, self._depth) * self._has_room(a) for a in sampling]
        return Drafts(counts, confidences, caught_up=self.caught_up, burden=self.burden)

    def _has_room(self, advance: Advance) -> bool:
        if not (advance.tokens and self._depth) or advance.request in self._left_out:
            return False
        settings = self._workshop.device.settings
        spec: Any = settings.vllm_config.speculative_config
        limit = min(settings.max_length, spec.max_model_len or settings.max_length)
        return bool(advance.length + settings.max_drafts <= limit)
