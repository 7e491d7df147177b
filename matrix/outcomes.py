"""How a run can end."""

import enum

import attrs


class Status(enum.Enum):
    PASSED = "passed"
    CONFIGURED = "configured"
    """A trial of the configuration alone met no obstacle."""

    VLLM_REFUSED = "refused by vLLM"
    CAIRN_REFUSED = "refused by Cairn"
    IDLE = "not proved"
    """The answers were right, but a feature was not active."""

    FAILED = "failed"


REFUSALS = Status.VLLM_REFUSED, Status.CAIRN_REFUSED
OBSTACLES = *REFUSALS, Status.IDLE, Status.FAILED
"""From the mildest to the worst."""


@attrs.frozen
class Outcome:
    status: Status
    message: str = ""
    idle: frozenset[str] = frozenset()
    early: bool = False
    """Whether it came while the configuration was built, before any engine started."""

    def is_like(self, other: "Outcome") -> bool:
        """Whether both seem to have one cause. A failure's words vary with the layout."""
        same_words = self.status not in REFUSALS or self.message == other.message
        return self.status is other.status and same_words and self.idle >= other.idle


@attrs.frozen
class Finding:
    """Features that meet an obstacle together. Without a family among them, two families did."""

    culprits: frozenset[str]
    run: frozenset[str]
    """The smallest that shows it."""

    outcome: Outcome
