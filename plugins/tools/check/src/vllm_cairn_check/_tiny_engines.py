"""Engines on tiny models for `cairn check`, and how far their answers are from transformers'."""

import math
import string
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from vllm import LLM, SamplingParams
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.sampling_params import StructuredOutputsParams

from vllm_cairn import ops
from vllm_cairn.checks import Scenario, random_model
from vllm_cairn.ops import noise_keys

Measurement = tuple[str, float, float]
"""What ran it, the error, and the seconds."""

# The largest error in a log-probability.
_LIMITS = {"float32": 2e-3, "float16": 0.03, "bfloat16": 0.25}
_OUTPUT_TOKENS = 12
_TEMPERATURE = 0.8


class TinyEngine:
    """It starts at its first question. Without a graph `mode`, it has the default one."""

    def __init__(
        self,
        parent: Path,
        dtype: str,
        options: Mapping[str, Any],
        cards: int = 1,
        mode: str | None = None,
        scenario: Scenario | None = None,
    ) -> None:
        self._evidence = scenario.evidence if scenario else None
        scenario = scenario or Scenario("", "")
        model_type = scenario.model_type or "qwen3"
        self.name, self.limit = f"tiny {model_type}", _LIMITS[dtype]
        heads = max(2, cards)
        sizes = {
            **{"vocab_size": 64 * math.lcm(8, cards), "num_hidden_layers": 2},
            **{"hidden_size": 256, "intermediate_size": 256 * heads},
            **{"num_attention_heads": 2 * heads, "num_key_value_heads": heads, "head_dim": 128},
        }
        folder = tempfile.mkdtemp(dir=parent)
        self._model = random_model(model_type, **(sizes | dict(scenario.config)))
        self._model.save_pretrained(folder)
        letters = Tokenizer(models.BPE({c: n for n, c in enumerate(string.ascii_letters)}, []))
        tokenizer: Any = PreTrainedTokenizerFast
        tokenizer(tokenizer_object=letters, eos_token="<end>").save_pretrained(folder)

        graphs: dict[str, Any] = {"cudagraph_mode": mode} if mode else {}
        if mode not in (None, "NONE"):
            graphs["cudagraph_capture_sizes"] = [2, 8]
        own = scenario.arguments(folder)
        self.arguments: dict[str, Any] = {
            **{"model": folder, "dtype": dtype, "use_tqdm_on_load": False},
            **{"max_model_len": 512, "max_num_batched_tokens": 512, "max_num_seqs": 8},
            "num_gpu_blocks_override": 64,  # Memory is still profiled, as in a real start.
            **{"tensor_parallel_size": cards, "compilation_config": graphs, **own},
            "additional_config": {**options, **own.get("additional_config", {})},
        }

    @cached_property
    def llm(self) -> LLM:
        return LLM(**self.arguments)

    def close(self) -> None:
        if llm := vars(self).pop("llm", None):
            llm.llm_engine.engine_core.shutdown()
        destroy_model_parallel()
        destroy_distributed_environment()

    def greedy(self) -> Measurement:
        return self._measure(temperature=0)

    def sampled(self) -> Measurement:
        return self._measure(temperature=_TEMPERATURE)

    def constrained(self) -> Measurement:
        grammar = StructuredOutputsParams(regex="[d-k]{99}")
        return self._measure(range(3, 11), temperature=0, structured_outputs=grammar)

    def _measure(self, allowed: Sequence[int] | None = None, **sampling: Any) -> Measurement:
        """The error against transformers in fp32, and the time per step."""
        # The longest crosses into a second block of 128 while it decodes.
        prompts = [list(range(length, 2 * length)) for length in (3, 40, 122)]
        # They end one by one, so that graphs of both sizes are replayed, with and without padding.
        params = [
            SamplingParams(max_tokens=count, ignore_eos=True, logprobs=3, seed=count, **sampling)
            for count in (_OUTPUT_TOKENS - 6, _OUTPUT_TOKENS - 3, _OUTPUT_TOKENS)
        ]
        requests: Any = [{"prompt_token_ids": prompt} for prompt in prompts]
        before, started = self._count(), time.perf_counter()
        outputs = self.llm.generate(requests, params, use_tqdm=False)
        seconds = (time.perf_counter() - started) / _OUTPUT_TOKENS
        errors = [
            self._error(prompt, own, output.outputs[0], allowed)
            for prompt, own, output in zip(prompts, params, outputs, strict=True)
        ]
        return self._run_by(before), float(torch.stack(errors).max()), seconds

    @torch.inference_mode()
    def _error(
        self, prompt: list[int], params: Any, completion: Any, allowed: Sequence[int] | None
    ) -> torch.Tensor:
        tokens, first = list(completion.token_ids), len(prompt)
        if len(tokens) != params.max_tokens:
            raise ValueError(f"a request ended after {len(tokens)} tokens")
        logits = self._model(torch.tensor([prompt + tokens])).logits[0, first - 1 : -1]
        if allowed:
            logits += torch.full_like(logits[0], -torch.inf).index_fill(0, torch.tensor(allowed), 0)
        rows = logits.log_softmax(dim=-1)

        # With what rounding could give it, each token must be the one that its own noise draws.
        favoured = rows.scatter_add(
            1, torch.tensor(tokens)[:, None], rows.new_full(rows.shape, 2 * self.limit)
        )
        keys = torch.tensor([noise_keys(params.seed, first + n) for n in range(len(tokens))])
        drawn = ops.gumbel_sample.portable(
            favoured / (params.temperature or 1), keys if params.temperature else None
        )
        if drawn.tolist() != tokens:
            raise ValueError(f"the tokens are {tokens}, not {drawn.tolist()}")
        errors = [
            row[token] - entry.logprob
            for row, reported in zip(rows, completion.logprobs, strict=True)
            for token, entry in reported.items()
        ]
        return torch.stack(errors).abs().max()

    def _count(self) -> dict[str, Any]:
        counters: dict[str, Any] = self.llm.collective_rpc("cairn_statistics")[0]
        return counters

    def _run_by(self, before: Mapping[str, Any]) -> str:
        after = self._count()
        if dropped := [name.partition("_")[2] for name in after if name.startswith("dropped_")]:
            raise ValueError(f"the start-up trial dropped the kernels of {', '.join(dropped)}")
        if self._evidence and not (after.get(self._evidence) or self._evidence in after["kernels"]):
            raise ValueError(f"the engine has no {self._evidence}")
        return f"{after.get('graph_replays', 0) - before.get('graph_replays', 0)} replays"
