"""What `cairn check` and a start-up trial run of verification."""

from collections.abc import Callable

import torch
from torch import Tensor

from vllm_cairn.checks import Example, Trial
from vllm_cairn.device import Device
from vllm_cairn_verify.ops import verify_drafts


def _verify(device: Device) -> Callable[[], Tensor]:
    given = torch.randint(3, (32, 64)).int(), torch.randperm(2048)[:128], torch.randint(3, (128,))
    tokens, places, drawn = (each.to(device.torch_device) for each in given)

    def run() -> Tensor:
        after = tokens.clone()
        return torch.cat([verify_drafts(after, places, drawn), after.flatten()])

    return run


EXAMPLES = [Example("verify_drafts", "128 draws", _verify)]
TRIALS = [Trial(verify_drafts, lambda *_: EXAMPLES)]
