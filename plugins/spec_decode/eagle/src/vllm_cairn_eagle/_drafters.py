"""A first pass takes in what the step added, and each later one takes the draft before it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from vllm_cairn.drafting import Advance, Borrowing, Drafter, Drafts, Taps, Workshop
from vllm_cairn.passes import Pass
from vllm_cairn.settings import Settings
from vllm_cairn.step import Batch, Kind, Row
from vllm_cairn_eagle._backlog import TokenBacklog
from vllm_cairn_eagle._outlook import Outlook
from vllm_cairn_verify.drafts import FeatureBacklog, Round, configured_taps, is_paced


class _Autoregressive(Drafter):
    _pass: Pass
    _anticipated: Tensor | None = None

    def __init__(self, workshop: Workshop) -> None:
        self._workshop = workshop
        self._width: int = workshop.settings.vllm_config.model_config.get_hidden_size()

    def draft(self, advances: Sequence[Advance], features: Tensor | None, depth: int) -> Drafts:
        this = Round(self._workshop, advances, depth)
        anticipated, self._anticipated = self._anticipated, None
        if features is not None and anticipated is None:
            if self._puts_off(this, advances, features):
                return this.result()
            batch, given = self._first_inputs(this, advances, features)
            output = self._pass.run(batch, given)
        if not this.live:
            for _ in range(int(features is not None), depth if this.in_step else 0):
                self._pass.idle()
            return this.result()

        if anticipated is None:
            output = this.last_of_live(batch, output)
        else:
            lasts = np.array([each.first + each.row.count - 1 for each in this.live])
            output = anticipated[self._workshop.device.upload(lasts)]
        model = self._pass.model
        for offset in range(depth):
            if offset:
                back = 1 + model.token_shift - offset
                rows = tuple(Row(Kind.DECODE, a.request, a.length - back, 1) for a in this.live)
                given = output[:, -self._width :] if model.token_shift else None
                output = self._pass.run(Batch(rows), given)
            logits = model.logits(output[:, : self._width])
            goes_on = this.is_worth_more(logits, offset)
            this.draw(logits, offset)
            if not goes_on:
                break
        return this.result()

    @abstractmethod
    def _puts_off(self, this: Round, advances: Sequence[Advance], features: Tensor) -> bool:
        """Leave the step's tokens unread if that is allowed, or else read what was left before."""

    @abstractmethod
    def _first_inputs(
        self, this: Round, advances: Sequence[Advance], features: Tensor
    ) -> tuple[Batch, Tensor | None]:
        """A row for each advance, and their features."""


class ModelDrafter(_Autoregressive):
    """A language model of its own, with the target's vocabulary."""

    def __init__(self, workshop: Workshop) -> None:
        super().__init__(workshop)
        module = workshop.load("nothing")
        self._pass = workshop.new_pass(
            lambda tokens, positions, _: module(
                input_ids=tokens, positions=positions, intermediate_tensors=None, inputs_embeds=None
            )
        )
        self._backlog = TokenBacklog(self._pass, workshop.settings.max_tokens)
        self._outlook = Outlook(workshop.ledger) if is_paced(workshop.device) else None

    def _puts_off(self, this: Round, advances: Sequence[Advance], features: Tensor) -> bool:
        if this.rests:
            self._backlog.put_off(advances)
        else:
            self._backlog.catch_up(this, advances)
        if self._outlook and advances:
            this.burden = self._outlook.burden(advances, sum(map(self._backlog.unread, advances)))
        return this.rests

    def _first_inputs(
        self, this: Round, advances: Sequence[Advance], features: Tensor
    ) -> tuple[Batch, None]:
        rows = []
        for advance in advances:
            row = attrs.evolve(advance.row, count=advance.row.count + bool(advance.tokens))
            if row.kind is not Kind.PREFILL:  # It has read its own drafts, except for the last.
                row = attrs.evolve(row, start=row.stop - 2, count=2)
            rows.append(row)
        return Batch(tuple(rows)), None


class EagleDrafter(_Autoregressive):
    """From a position's hidden state and the next token, it predicts the next hidden state."""

    _borrowing: Borrowing = "missing"

    def __init__(self, workshop: Workshop) -> None:
        super().__init__(workshop)
        self._module = workshop.load(self._borrowing)
        self._width = getattr(self._module, "feature_width", self._width)
        self._pass = workshop.new_pass(self._forward, feature_width=self._width, token_shift=1)
        self._backlog = FeatureBacklog(workshop, self._read)

    def _read(self, batch: Batch, features: Tensor) -> Tensor:
        return self._pass.run(batch, self._combined(features))

    def _puts_off(self, this: Round, advances: Sequence[Advance], features: Tensor) -> bool:
        return self._backlog.puts_off(this, features)

    def _forward(self, tokens: Tensor, positions: Tensor, features: Tensor) -> Tensor:
        """The state for the head, and beside it that for the next pass if the two differ."""
        output = self._module(input_ids=tokens, positions=positions, hidden_states=features)
        return output if isinstance(output, Tensor) else torch.cat(output, dim=1)

    def _first_inputs(
        self, this: Round, advances: Sequence[Advance], features: Tensor
    ) -> tuple[Batch, Tensor]:
        batch, standing = this.standing(features)
        return batch, self._combined(standing)

    def anticipate(self, batch: Batch, features: Tensor) -> None:
        """What it caches for a draft that fails lies beyond the request's length."""
        self._anticipated = self._read(batch, features)

    def _combined(self, features: Tensor) -> Tensor:
        return features


class MtpDrafter(EagleDrafter):
    """The same, from a layer in the target's checkpoint."""

    _borrowing = "all"


class Eagle3Drafter(EagleDrafter):
    """It starts from several of the target's hidden states."""

    @classmethod
    def taps(cls, settings: Settings) -> Taps:
        config: Any = settings.vllm_config
        if not config.speculative_config.uses_aux_hidden_states:
            return Taps()
        depth = config.model_config.get_total_num_hidden_layers()
        return configured_taps(settings, (2, depth // 2, depth - 3), materialized=False)

    def _combined(self, features: Tensor) -> Tensor:
        combined: Tensor = self._module.combine_hidden_states(features)
        return combined
