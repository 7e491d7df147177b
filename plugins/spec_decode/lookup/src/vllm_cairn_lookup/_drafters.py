"""The two ways of turning matches into drafts."""

import hashlib
from abc import abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from vllm_cairn.drafting import Advance, Drafter, Drafts, Workshop
from vllm_cairn.ledger import Request
from vllm_cairn_lookup._corpus import END, Corpus

# Shorter matches are frequent, and mostly wrong.
_SHORTEST_SUFFIX = 3


class _Lookup(Drafter):
    """It looks up a request's last `longest` tokens, of which at least `shortest` must match."""

    _shortest: int
    _longest: int

    def __init__(self, workshop: Workshop) -> None:
        self._workshop = workshop
        self._spec: Any = workshop.settings.vllm_config.speculative_config
        self._texts: dict[Request, Corpus] = {}
        self._outputs: dict[Request, list[int]] = defaultdict(list)

    def draft(self, advances: Sequence[Advance], features: Tensor | None, depth: int) -> Drafts:
        ledger = self._workshop.ledger
        for request in [each for each in self._outputs if each not in ledger]:
            self._texts.pop(request, None)
            self._retire(request, self._outputs.pop(request))
        guesses, cells, caught_up = [], [], 0
        for advance in (each for each in advances if each.tokens):
            request, drafts = advance.request, []
            self._outputs[request] += advance.tokens
            if depth:  # Otherwise the indexing is put off.
                text = self._text_of(request)
                unread = self._outputs[request][text.length - request.arrival_length :]
                caught_up += len(unread) - len(advance.tokens)
                text.extend(unread)
                ending = text.read(text.length - self._longest, self._longest)
                drafts = self._guess(request, text, ending, depth)
                cells += [(request.row, *cell) for cell in enumerate(drafts, advance.length)]
            guesses.append(drafts)
        if cells:
            rows, positions, tokens = np.array(cells).T
            ledger.write(rows, positions, self._workshop.device.upload(tokens.copy()))
        return Drafts(list(map(len, guesses)), tokens=guesses, caught_up=caught_up)

    @abstractmethod
    def _guess(
        self, request: Request, text: Corpus, ending: list[int], depth: int
    ) -> list[int]: ...

    def _retire(self, request: Request, output: list[int]) -> None:
        """The request has left, with `output` after the tokens that it arrived with."""

    def _text_of(self, request: Request) -> Corpus:
        if request not in self._texts:
            settings = self._workshop.device.settings
            longest = request.prompt_length + (request.params.max_tokens or settings.max_length)
            # A step that was already on its way may run past the request's end.
            capacity = min(longest, settings.max_length) + 4 * (1 + settings.max_drafts)
            self._texts[request] = Corpus(capacity, self._shortest)
            self._texts[request].extend(request.arrival_tokens)
        return self._texts[request]


def _going_on(text: Corpus, place: int, depth: int) -> list[int]:
    """What follows `place` in a request's own text. If that soon ends, the text is in a loop."""
    return (text.read(place, depth) * depth)[:depth]


class NgramDrafter(_Lookup):
    """What followed the latest of the longest matches."""

    def __init__(self, workshop: Workshop) -> None:
        super().__init__(workshop)
        self._shortest, self._longest = self._spec.prompt_lookup_min, self._spec.prompt_lookup_max

    def _guess(self, request: Request, text: Corpus, ending: list[int], depth: int) -> list[int]:
        matches = text.matches(ending)
        return _going_on(text, max(matches)[1], depth) if matches else []


class SuffixDrafter(_Lookup):
    """What most often followed the longest matches, in the request or in earlier responses."""

    def __init__(self, workshop: Workshop) -> None:
        super().__init__(workshop)
        self._longest = self._spec.suffix_decoding_max_tree_depth
        self._shortest = min(_SHORTEST_SUFFIX, self._longest)
        self._starts: deque[int] = deque(maxlen=self._spec.suffix_decoding_max_cached_requests)
        capacity = getattr(self._spec, "suffix_decoding_corpus_tokens", 1 << 20)
        self._store = Corpus(capacity, self._shortest) if capacity and self._starts.maxlen else None

    def _guess(self, request: Request, text: Corpus, ending: list[int], depth: int) -> list[int]:
        own = text.matches(ending)
        stored = self._store.matches(ending, _owner_of(request)) if self._store else []
        if not own and not stored:
            return []
        longest, _ = max(own + stored)
        depth = min(depth, int(longest * self._spec.suffix_decoding_max_spec_factor))
        sequels = [_going_on(text, place, depth) for length, place in own if length == longest]
        if store := self._store:
            sequels += [store.read(place, depth) for length, place in stored if length == longest]
        return most_frequent(sequels, self._spec.suffix_decoding_min_token_prob)

    def _retire(self, request: Request, output: list[int]) -> None:
        if store := self._store:
            self._starts.append(store.length)
            earlier = request.arrival_tokens[request.prompt_length :]  # From before a preemption.
            store.extend([*earlier, *output, END], _owner_of(request))
            store.start = max(store.start, self._starts[0])


def _owner_of(request: Request) -> int:
    """The speed of an answer would tell whether its text is in the store."""
    if (salt := request.attached.cache_salt) is None:
        return 0
    return int.from_bytes(
        hashlib.sha256(salt.encode(errors="surrogatepass")).digest()[:8], signed=True
    )


def most_frequent(sequels: Sequence[Sequence[int]], least_share: float) -> list[int]:
    """Follow the commonest next token, while enough of the `sequels` go that way."""
    drafts: list[int] = []
    total = len(sequels)
    while votes := Counter(each[len(drafts)] for each in sequels if len(each) > len(drafts)):
        ((token, count),) = votes.most_common(1)
        if count < least_share * total:
            break
        sequels = [each for each in sequels if token in each[len(drafts) : len(drafts) + 1]]
        drafts.append(token)
    return drafts
