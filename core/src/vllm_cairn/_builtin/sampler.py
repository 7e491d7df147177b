"""The default sampler."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch

from vllm_cairn import ops
from vllm_cairn._builtin import logprobs
from vllm_cairn.device import Device
from vllm_cairn.ledger import Request
from vllm_cairn.sampling import Draw, LogitsFilter, Logprobs, Sampler


class KeyedSampler(Sampler):
    """Its randomness is a function of seed and position, so batching cannot change a request."""

    def __init__(self, device: Device, filters: Sequence[LogitsFilter]) -> None:
        self._upload = device.upload
        self._filters = filters
        self._mode: str = device.settings.vllm_config.model_config.logprobs_mode
        self._wanted: WeakKeyDictionary[Request, list[LogitsFilter]] = WeakKeyDictionary()

    def sample(
        self, logits: torch.Tensor, draws: Sequence[Draw], tokens: torch.Tensor
    ) -> tuple[torch.Tensor, Logprobs | None]:
        reporting = any(draw.request.params.num_logprobs is not None for draw in draws)
        values = None
        if reporting and self._mode.startswith("raw"):
            values = logprobs.scores(logits, self._mode)

        self._filter(logits, draws, tokens)
        keys = None
        if any(draw.request.params.temperature > 0 for draw in draws):
            self._truncate(logits, draws)
            keys = self._upload(np.array([_keys_of(draw) for draw in draws], np.int64))
        chosen = ops.gumbel_sample(logits, keys)

        if not reporting:
            return chosen, None
        if values is None:
            values = logprobs.scores(logits, self._mode)
        return chosen, logprobs.report(values, chosen, self._alternatives(values, draws))

    def _filter(self, logits: torch.Tensor, draws: Sequence[Draw], tokens: torch.Tensor) -> None:
        takers: dict[LogitsFilter, list[Draw]] = {each: [] for each in self._filters}
        for draw in draws:
            request = draw.request
            if request not in self._wanted:
                self._wanted[request] = [f for f in self._filters if f.wanted_by(request.params)]
            for wanted in self._wanted[request]:
                takers[wanted].append(draw)
        for logits_filter, its_draws in takers.items():
            if its_draws:
                logits_filter.apply(logits, its_draws, tokens)

    def _truncate(self, logits: torch.Tensor, draws: Sequence[Draw]) -> None:
        params = [draw.request.params for draw in draws]
        cutoffs = ops.Cutoffs(
            temperature=np.array([p.temperature or 1 for p in params], np.float32),
            min_p=np.array([p.min_p for p in params], np.float32),
            top_k=np.array([min(max(p.top_k, 0), logits.shape[1]) for p in params], np.int64),
            top_p=np.array([p.top_p for p in params], np.float32),
            upload=self._upload,
        )
        ops.top_k_top_p(logits, cutoffs)

    def _alternatives(self, values: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
        """For each row, the tokens that its request names, or else the best ones."""
        counts = [draw.request.params.num_logprobs or 0 for draw in draws]
        named = [draw.request.params.logprob_token_ids or [] for draw in draws]
        widest = -1 if -1 in counts else max(*counts, *map(len, named))
        alternatives = logprobs.best_tokens(values, widest)
        for draw, ids in zip(draws, named, strict=True):
            if ids:
                self._upload(np.array(ids, np.int64), alternatives[draw.index])
        return alternatives


def _keys_of(draw: Draw) -> tuple[int, int]:
    request = draw.request
    is_greedy = request.params.temperature <= 0
    return (-1, -1) if is_greedy else ops.noise_keys(request.seed, draw.position)
