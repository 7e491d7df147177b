"""Tiny drafts, trained for a moment on a `transcript`'s prompts so that some tokens stand."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import attrs
import torch
from torch import Tensor
from vllm import SamplingParams

from vllm_cairn_testkit._streams import StreamsReference
from vllm_cairn_testkit._teaching import Lesson, Oracle, Order
from vllm_cairn_testkit.checkpoints import SIZES
from vllm_cairn_testkit.engines import engine, generate
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.transcripts import (
    LONG_PROMPT,
    SHORT_PROMPTS,
    check_drafts,
    plain_transcript,
)

__all__: list[str] = []


@attrs.frozen
class TinyDraft:
    target: str
    """The checkpoint to serve."""

    spec: dict[str, Any]
    """Its `speculative_config`."""

    logits: Oracle
    """The oracle: given a text and its drafts, the logits from which each of them was chosen."""


def tiny_draft(
    folder: Path, kind: str, target: str, reference: Reference, drafts: int = 3, **config: Any
) -> TinyDraft:
    """`kind` is a speculative method, or "dspark_deepspec", "dspark_mla" or "dflash_zlab".

    `config` changes the sizes of a draft that is not part of the target's checkpoint.
    """
    from vllm_cairn_testkit import _deepseek_drafts, _predictors, _speculators

    lessons = [Lesson(list(prompt), len(prompt)) for prompt in (*SHORT_PROMPTS, LONG_PROMPT[:299])]
    for lesson, count in zip(lessons, (5, 8, 11, 14, 17, 8), strict=True):
        for _ in range(count):
            lesson.tokens.append(int(reference.logits(lesson.tokens)[-1].argmax()))
    make = _predictors.make if kind in ("eagle", "mtp", "draft_model") else _speculators.make
    if built_in := isinstance(reference, StreamsReference) and kind in ("mtp", "dspark"):
        make = _deepseek_drafts.make
    torch.manual_seed(0)
    sizes = SIZES | {"vocab_size": reference.vocabulary} | config
    logits = make(Order(folder, kind, target, reference, lessons, drafts, sizes))
    method = kind if kind == "draft_model" else kind.partition("_")[0]
    spec = {"method": method, "num_speculative_tokens": drafts}
    if kind == "mtp" or built_in:
        return TinyDraft(str(folder), spec, logits)
    return TinyDraft(target, spec | {"model": str(folder)}, logits)


@contextmanager
def recorded_drafting() -> Iterator[list[tuple[list[int], list[int], list[Tensor]]]]:
    """Each text for which an engine in this process drafts, with the drafts and their logits."""
    from vllm_cairn_verify.drafts import Round

    records: list[tuple[list[int], list[int], list[Tensor]]] = []
    draw = Round.draw

    def record(this: Any, logits: Tensor, offset: int) -> Tensor:
        scores, tokens = logits.clone().cpu(), draw(this, logits, offset)
        if offset == 0:
            texts = this._workshop.ledger.tokens
            records.extend((texts[a.request.row, : a.length].tolist(), [], []) for a in this.live)
        for (_, drafts, rows), token, row in zip(
            records[-len(tokens) :], tokens, scores, strict=True
        ):
            drafts.append(int(token))
            rows.append(row)
        return tokens

    with mock.patch.object(Round, "draw", record):
        yield records


def worst_logit_error(
    draft: TinyDraft, records: Sequence[tuple[list[int], list[int], list[Tensor]]]
) -> float:
    """Against the oracle. A token that the draft lacks must be impossible in both."""
    errors = []
    for text, drafts, rows in records:
        with torch.no_grad():
            ours, theirs = torch.stack(rows), draft.logits(text, drafts)[: len(drafts)]
        errors.append(torch.where(ours == theirs, 0, ours - theirs).abs().max())
    return float(torch.stack(errors).max())


def check_draft_model(draft: TinyDraft, **arguments: Any) -> dict[str, Any]:
    """`check_drafts` on one rank, whose draft logits must also be the oracle's."""
    plain_transcript(draft.target)
    with recorded_drafting() as records:
        counters = check_drafts(draft.target, draft.spec, **arguments)
    print("largest error in a draft's logit:", error := worst_logit_error(draft, records[::6]))
    assert error < TOLERANCE
    return counters


def error_with_late_features(draft: TinyDraft, **arguments: Any) -> float:
    """`worst_logit_error` with a planted fault: each token has the features of the one before."""
    from vllm_cairn_verify.drafts import Round

    def late(this: Any, features: Tensor, standing: Any = Round.standing) -> Any:
        return standing(this, features.roll(1, 0))

    with (
        mock.patch.object(Round, "standing", late),
        engine(draft.target, speculative_config=dict(draft.spec), **arguments) as llm,
        recorded_drafting() as records,
    ):
        generate(llm, SHORT_PROMPTS[-1:], SamplingParams(max_tokens=4, ignore_eos=True))
    return worst_logit_error(draft, records)
