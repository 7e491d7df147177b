"""The scheduler's part in drafting."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import RequestStatus


class HoldingDrafts(Scheduler):
    """Keeps drafts back until the token before them is there.

    In a pipeline, vLLM's synchronous scheduler learns of a step's drafts before it has that step's
    output, and would run them.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._kept_back: dict[str, list[int]] = {}

    def update_draft_token_ids(self, draft_token_ids: DraftTokenIds) -> None:
        drafts = zip(draft_token_ids.req_ids, draft_token_ids.draft_token_ids, strict=True)
        self._kept_back.update(drafts)
        self._hand_over()

    def update_from_output(self, *arguments: Any, **options: Any) -> Any:
        outputs = super().update_from_output(*arguments, **options)
        self._hand_over()
        return outputs

    def _hand_over(self) -> None:
        for name in list(self._kept_back):
            request = self.requests.get(name)
            if request is None or request.status != RequestStatus.RUNNING:
                del self._kept_back[name]
            elif request.num_computed_tokens < request.num_tokens:
                super().update_draft_token_ids(DraftTokenIds([name], [self._kept_back.pop(name)]))
