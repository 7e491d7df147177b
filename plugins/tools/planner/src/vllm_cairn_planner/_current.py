"""How the hooks know that this process is a rank of a plan. In any other they offer nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm_cairn_planner._rank import Rank

DEVICE = "planned"

rank: Rank | None = None
