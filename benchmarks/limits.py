"""The least time in which this machine could run a dense model.

Quantized weights are multiplied as int8, and attention in floats.
"""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM


@dataclass(frozen=True)
class ModelCost:
    body_weights: int
    head_weights: int
    attention_width: int
    """Layers times query heads times head width."""

    cache_bytes: int
    """A token's keys and values, in 16 bits."""

    bits: int

    @classmethod
    def of(cls, name: str, bits: int) -> "ModelCost":
        config = AutoConfig.from_pretrained(name)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        heads = config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        return cls(
            model.base_model.num_parameters(exclude_embeddings=True),
            model.get_output_embeddings().weight.numel(),
            config.num_hidden_layers * heads * width,
            config.num_hidden_layers * getattr(config, "num_key_value_heads", heads) * width * 4,
            bits,
        )

    @property
    def weight_bytes(self) -> int:
        """4-bit weights have a 16-bit scale for every 32, and a head in int8."""
        body, head = (4.5, 8) if self.bits == 4 else (self.bits, self.bits)
        return int(body * self.body_weights + head * self.head_weights) // 8

    def sums(self, machine: "Machine", tokens: int, context: int) -> float:
        """The seconds for `tokens` after `context` earlier ones, with logits for the last."""
        attention = 4 * self.attention_width * tokens * (context + (tokens + 1) / 2)
        products = 2 * (tokens * self.body_weights + self.head_weights)
        rate = machine.float_operations if self.bits == 16 else machine.int8_operations
        return products / rate + attention / machine.float_operations


@dataclass(frozen=True)
class Machine:
    """Each rate is for a second."""

    bytes_per_second: float
    float_operations: float
    int8_operations: float

    @classmethod
    def measure(cls, threads: int, working_set: int) -> "Machine":
        """Reads are timed over the model's own size, so a large cache counts as it will in use."""
        with tempfile.TemporaryDirectory() as folder:
            probe, source = Path(folder, "machine"), Path(__file__).with_name("machine.cpp")
            flags = "-O3", "-march=native", "-ffp-contract=fast", "-pthread"
            subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", probe], check=True)
            rates = subprocess.check_output([str(probe), str(threads), str(working_set)], text=True)
        return cls(*map(float, rates.split()))

    def least_seconds(
        self, model: ModelCost, requests: int, prompt: int, output: int, cached: bool
    ) -> float:
        """Each step reads the weights and the cache once, or does its sums if they take longer."""
        steps = [
            (1, prompt) if cached else (prompt, 0),
            *((1, prompt + done) for done in range(output - 1)),
        ]
        return sum(
            max(
                (model.weight_bytes + requests * context * model.cache_bytes)
                / self.bytes_per_second,
                requests * model.sums(self, tokens, context),
            )
            for tokens, context in steps
        )
