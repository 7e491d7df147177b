"""The residual stream. In K3, a sublayer attends over the sums of earlier blocks of layers."""

from collections.abc import Callable

import attrs
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import RMSNorm

from vllm_cairn.parts import vector
from vllm_cairn_kimi_k3._config import KimiConfig
from vllm_cairn_kimi_k3.ops import mix_and_norm, mix_residuals


@attrs.define
class Stream:
    """The running sum is `running + update`, and either may be absent. Entrances add them."""

    running: Tensor | None
    bank: Tensor
    """[entries, tokens, width], of which the first `banked` are the sums of finished blocks."""
    banked: int = 0
    update: Tensor | None = None

    def total(self) -> Tensor:
        """The running sum, between two layers."""
        assert self.running is not None
        return self.running if self.update is None else self.running + self.update


class Entrance(nn.Module):
    """Gives a sublayer its normed input. If it `banks`, it then starts a new block."""

    def __init__(self, config: KimiConfig, banks: bool = False) -> None:
        super().__init__()
        self._attends, self._banks = bool(config.attn_res_block_size), banks
        self._epsilon = config.rms_norm_eps
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.taps: list[Callable[[Tensor], None]] = []
        """They get the mean of the sums, before its norm."""
        if self._attends:
            self.key_scale, self.query = vector(config.hidden_size), vector(1, config.hidden_size)

    def process_weights_after_loading(self) -> None:
        if self._attends:
            self._probe = self.key_scale * self.query[0]

    def forward(self, stream: Stream) -> Tensor:
        running, update = stream.running, stream.update
        if running is None:
            running, update = update, None
        assert running is not None
        normed: Tensor
        if self._attends:
            mixing = stream.bank[: stream.banked], running, update, self._probe, self._epsilon
            # A quantized checkpoint may give a norm a bias.
            if self.taps or getattr(self.norm, "bias", None) is not None:
                mixed, running = mix_residuals(*mixing)
                for keep in self.taps:
                    keep(mixed)
                normed = self.norm(mixed)
            else:
                normed, running = mix_and_norm(*mixing, self.norm.weight)
        elif update is None:
            normed = self.norm(running)
        else:
            normed, running = self.norm(update, running)
        if self._banks:
            stream.bank[stream.banked] = running
            stream.banked += 1
        stream.running, stream.update = None if self._banks else running, None
        return normed
