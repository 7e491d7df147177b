"""One pass over the newest token and some masks gives all of a request's drafts."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_cairn.drafting import Advance, Drafter, Drafts, Taps, Workshop
from vllm_cairn.settings import Settings
from vllm_cairn.step import Batch, Kind, Row
from vllm_cairn_dspark._config import DraftConfig
from vllm_cairn_verify.drafts import FeatureBacklog, Round, configured_taps


class BlockDrafter(Drafter):
    _has_context = False

    @classmethod
    def taps(cls, settings: Settings) -> Taps:
        # The published drafts for K3 differ in this: the latent one was trained on raw sums.
        return configured_taps(settings, (), not DraftConfig(settings.vllm_config).is_latent)

    def __init__(self, workshop: Workshop) -> None:
        self._workshop = workshop
        self._config = DraftConfig(workshop.settings.vllm_config)
        module = self._module = workshop.load("missing")
        self._targets = module.target_tokens()
        self._context = workshop.new_pass(
            lambda _, positions, taps: module.remember(positions, taps),
            feature_width=self._config.taps * self._config.target_width,
        )
        self._block = workshop.new_pass(
            lambda tokens, positions, _: module(tokens, positions), row_length=self._config.block
        )
        self._backlog = FeatureBacklog(workshop, self._context.run)

    def anticipate(self, batch: Batch, features: Tensor) -> None:
        """What it caches for a draft that fails, the block overwrites."""
        self._context.run(batch, features)
        self._has_context = True

    def draft(self, advances: Sequence[Advance], features: Tensor | None, depth: int) -> Drafts:
        this = Round(self._workshop, advances, depth)
        has_context, self._has_context = self._has_context, False
        if features is not None and not has_context:
            if not self._backlog.puts_off(this, features):
                self._context.run(*this.standing(features))
        elif features is None and this.in_step:
            self._context.idle()
        if not this.live:
            if this.in_step:
                self._block.idle()
            return this.result()

        first = int(not self._config.from_anchor)
        hidden = self._run_blocks(this.live)[:, first : first + depth]
        logits = self._block.model.logits(hidden.flatten(0, 1)).unflatten(0, (-1, depth))
        module, upload = self._module, self._workshop.device.upload
        token, embedded = upload(np.array([each.tokens[-1] for each in this.live])), []
        for offset in range(depth):
            scores = logits[:, offset]
            if module.markov_w1 is not None:  # It tells each place which token came before.
                embedded.append(module.markov_w1(token))
                scores = scores + module.markov_w2(embedded[-1])[0]
            token = this.draw(self._for_the_target(scores), offset)
        if module.confidence is None:
            return this.result()
        if embedded and self._config.get("confidence_head_with_markov"):
            hidden = torch.cat([hidden, torch.stack(embedded, dim=1)], dim=2)
        return this.result(module.confidence(hidden)[0][..., 0].float().sigmoid())

    def _run_blocks(self, live: Sequence[Advance]) -> Tensor:
        """[requests, block, width]. The masks stand in the ledger until the drafts replace them."""
        workshop, block = self._workshop, self._config.block
        rows = tuple(Row(Kind.VERIFY, each.request, each.length - 1, block) for each in live)
        cells = [(each.request.row, each.length + n) for each in live for n in range(block - 1)]
        if cells:
            masks = workshop.device.upload(np.full(len(cells), self._config.mask_token_id))
            ledger_rows, positions = np.array(cells).T
            workshop.ledger.write(ledger_rows, positions, masks)
        return torch.unflatten(self._block.run(Batch(rows)), 0, (-1, block))

    def _for_the_target(self, scores: Tensor) -> Tensor:
        if self._targets is None:
            return scores.contiguous()
        spread = scores.new_full((len(scores), self._config.vocab_size), -torch.inf)
        return spread.index_copy_(1, self._targets, scores)
