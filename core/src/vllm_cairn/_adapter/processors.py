"""vLLM's custom logits processors, as a filter."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor import build_custom_logits_processors
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext

from vllm_cairn.device import Device
from vllm_cairn.ledger import Ledger, Request
from vllm_cairn.sampling import Draw, LogitsFilter


class CustomProcessors(LogitsFilter):
    """Those of `--logits-processors` and of vLLM's entry points. Their slots are ledger rows."""

    order = 600

    def __init__(self, device: Device, ledger: Ledger) -> None:
        config = device.settings.vllm_config
        self._upload, self._ledger = device.upload, ledger
        self._wanted: WeakKeyDictionary[Request, list[Any]] = WeakKeyDictionary()

        def lengths() -> SimpleNamespace:
            values = np.zeros(ledger.spare_row, np.int32)
            return SimpleNamespace(np=values, gpu=device.upload(values.copy()))

        state: Any = SimpleNamespace(
            device=device.torch_device,
            max_num_reqs=ledger.spare_row,
            vocab_size=config.model_config.get_vocab_size(),
            all_token_ids=SimpleNamespace(gpu=ledger.tokens[: ledger.spare_row]),
            prompt_len=lengths(),
            prefill_len=lengths(),
            total_len=lengths(),
        )
        self._state = state
        pools = config.model_config.runner_type == "pooling"
        named = config.model_config.logits_processors or ()
        self.processors = build_custom_logits_processors(config, state, pools, named)

    def wanted_by(self, params: SamplingParams) -> bool:
        return True  # A processor is given every row, and is asked once the request has a slot.

    def apply(self, logits: torch.Tensor, draws: Sequence[Draw], tokens: torch.Tensor) -> None:
        latest = {draw.request: draw.position for draw in draws}
        if not all(request in self._ledger for request in latest):
            return  # A rehearsal.
        self._note_lengths(list(latest))
        if arrivals := [request for request in latest if request not in self._wanted]:
            for request in arrivals:
                self._wanted[request] = self._takers_of(request)
            for each in self.processors:
                each.apply_staged_writes()
        if active := [p for p in self.processors if any(p in self._wanted[r] for r in latest)]:
            context = self._context(draws, latest)
            for each in active:
                if (changed := each.apply(logits, context)) is not logits:
                    logits.copy_(changed)

    def _takers_of(self, request: Request) -> list[Any]:
        try:
            return [p for p in self.processors if p.add_request(request.row, request.params)]
        except Exception as error:  # Its `validate_params` let through what it cannot take.
            self._ledger.fail(request, f"A logits processor refused the request: {error!r}")
            return []

    def _note_lengths(self, requests: Sequence[Request]) -> None:
        state = self._state
        for kept, values in (
            (state.prompt_len, [request.prompt_length for request in requests]),
            (state.prefill_len, [request.arrival_length for request in requests]),
            (state.total_len, [request.length for request in requests]),
        ):
            kept.np[[request.row for request in requests]] = values
            self._upload(kept.np.copy(), kept.gpu)

    def _context(self, draws: Sequence[Draw], latest: dict[Request, int]) -> LogitsContext:
        rows, positions = np.array([(draw.request.row, draw.position - 1) for draw in draws]).T
        offsets = np.array([draw.position - draw.request.length for draw in draws], np.int32)
        slots = np.array([request.row for request in latest], np.int32)
        return LogitsContext(
            expanded_idx_mapping=self._upload(rows.astype(np.int32)),
            idx_mapping=self._upload(slots),
            idx_mapping_np=slots,
            expanded_local_pos=self._upload(offsets),
            input_ids=self._ledger.read(rows, positions),
            pos=self._upload(positions.copy()),
            seq_lens_upper_bound_np=np.array(list(latest.values()), np.int32),
        )
