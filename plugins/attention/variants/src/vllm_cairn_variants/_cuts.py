"""Failing a request whose step ends inside a span, as a scheduler of the user's might have it."""

from vllm_cairn.ledger import Schedule
from vllm_cairn.model import Model
from vllm_cairn.services import Service, Worker
from vllm_cairn_variants._layer import VariantAttention
from vllm_cairn_variants._span_settings import spans_whole_prompts
from vllm_cairn_variants._spans import spans_of


class FailingCutSpans(Service):
    def __init__(self, worker: Worker) -> None:
        self._ledger, self._config = worker.ledger, worker.device.settings.vllm_config.model_config

    def attach(self, model: Model) -> None:
        layers = (getattr(getattr(x, "impl", None), "attention", x) for x in model.module.modules())
        spans = [each.spans for each in layers if isinstance(each, VariantAttention) and each.spans]
        # A pipeline stage must agree with the others, though it may have no such layer.
        self._whole = spans_whole_prompts(self._config) or any(each.whole for each in spans)
        self._has_spans = self._whole or self._config.is_mm_prefix_lm
        self.stands_by = not self._has_spans

    def begin(self, schedule: Schedule) -> None:
        for name, count in schedule.counts.items() if self._has_spans else ():
            request = self._ledger[name]
            for start, stop in spans_of(request, self._whole):
                if start < request.computed + count < stop:
                    self._ledger.fail(
                        request,
                        f"The prompt's tokens {start} to {stop - 1} see each other, and the "
                        "scheduler ended a step among them.",
                    )
