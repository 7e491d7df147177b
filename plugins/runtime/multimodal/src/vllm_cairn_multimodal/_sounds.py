"""Refusing a sound without samples, which a processor would pad and a model would hear words in."""

from typing import Any

import numpy as np
from torch.utils._pytree import tree_leaves
from vllm.exceptions import VLLMValidationError


def refuse_empty_sounds(media: Any) -> None:
    parts = tree_leaves(media.get("audio"))
    if any(isinstance(part, np.ndarray) and not part.size for part in parts):
        raise VLLMValidationError("The sound has no samples. Send another.", parameter="audio")
