"""Building a tower that is left out, which vLLM does on the meta device."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_META = torch.device("meta")


class ReadableIntegers(TorchFunctionMode):
    """Keeps a tensor of one integer on the host, as a constructor may work out a size by it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor and kwargs.get("device") == _META and args and type(args[0]) is int:
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **kwargs)
