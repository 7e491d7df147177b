"""How much a draft model must read, against how much it could then help to generate."""

from collections.abc import Sequence

import attrs

from vllm_cairn.drafting import Advance
from vllm_cairn.ledger import Ledger, Request

_FIRST_GUESS = 256  # The tokens of an answer.
_WEIGHT = 1 / 8  # That of the latest answer, in their usual length.


@attrs.define
class _Progress:
    prompt: int
    """Without what the prefix cache had."""
    generated: int = 0


class Outlook:
    """It expects answers to be as long as recent ones were."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._running: dict[Request, _Progress] = {}
        self._usual_length: float = _FIRST_GUESS

    def burden(self, advances: Sequence[Advance], unread: int) -> float:
        """`Drafts.burden` after a step that leaves so many tokens `unread`.

        Prompts count even once they are read: a batch that goes on drafting reads the next ones.
        """
        for request in [each for each in self._running if each not in self._ledger]:
            generated = self._running.pop(request).generated
            self._usual_length += _WEIGHT * (generated - self._usual_length)
        prompts, answers, remaining = 0, 0.0, 0.0
        for advance in advances:
            request = advance.request
            new = _Progress(request.arrival_length - advance.row.start)
            progress = self._running.setdefault(request, new)
            progress.generated = done = advance.length - request.prompt_length
            # An answer that has outlasted most is likely to go on.
            length = max(self._usual_length, 1.5 * done)
            length = min(length, request.params.max_tokens or length)
            prompts, answers = prompts + progress.prompt, answers + length
            remaining += length - done
        return max(prompts / max(answers, 1), unread / max(remaining, 1))
