"""transformers as the oracle."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from vllm import RequestOutput

__all__ = ["TOLERANCE", "Reference"]

TOLERANCE = 2e-3


class Reference:
    """A checkpoint in fp32, with plain attention and no cache. Or a model that is already so."""

    def __init__(self, model: str | torch.nn.Module) -> None:
        self.module: Any = model
        if isinstance(model, str):
            self.module = AutoModelForCausalLM.from_pretrained(
                model, dtype=torch.float32, attn_implementation="eager"
            )
        self.vocabulary: int = self.module.config.get_text_config().vocab_size

    @torch.inference_mode()
    def logits(self, tokens: Sequence[int]) -> torch.Tensor:
        """Row i predicts the token after `tokens[i]`."""
        logits: torch.Tensor = self.module(torch.tensor([tokens]), use_cache=False).logits[0]
        return logits

    @torch.no_grad()
    def taps(self, tokens: Sequence[int], materialized: bool) -> list[torch.Tensor]:
        """The hidden states after 0, 1, ... all layers, and last of all after the final norm."""
        decoder, taken = self.module.model, []
        with ExitStack() as hooks:
            if materialized:
                for norm in *(layer.input_layernorm for layer in decoder.layers), decoder.norm:
                    hooks.enter_context(
                        norm.register_forward_pre_hook(lambda _, x: taken.append(x))
                    )
            for module in (
                *(() if materialized else (decoder.embed_tokens, *decoder.layers)),
                decoder.norm,
            ):
                hooks.enter_context(module.register_forward_hook(lambda _, __, y: taken.append(y)))
            self.module(torch.tensor([tokens]), use_cache=False)
        return [(each[0] if isinstance(each, tuple) else each)[0] for each in taken]

    def tables(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The embedding and the head."""
        return self.module.model.embed_tokens.weight, self.module.lm_head.weight

    def logprobs(self, tokens: Sequence[int]) -> torch.Tensor:
        return self.logits(tokens).log_softmax(dim=-1)

    def worst_error(self, outputs: Iterable[RequestOutput]) -> float:
        """The largest difference over every log-probability reported for a generated position."""
        return float(self.errors(outputs).max())  # Not Python's max(), which can skip a NaN.

    def errors(self, outputs: Iterable[RequestOutput]) -> torch.Tensor:
        """That of each position."""
        errors = []
        for output in outputs:
            prompt = output.prompt_token_ids or []
            for completion in output.outputs:
                assert completion.finish_reason != "error", completion.stop_reason
                assert completion.logprobs, "ask for logprobs"
                expected = self.logprobs([*prompt, *completion.token_ids])[len(prompt) - 1 : -1]
                for row, reported in zip(expected, completion.logprobs, strict=True):
                    assert reported is not None
                    values = torch.tensor([entry.logprob for entry in reported.values()])
                    errors.append((values - row[list(reported)]).abs().max())
        return torch.stack(errors)


def fit_of(samples: torch.Tensor, probabilities: torch.Tensor) -> float:
    """The p-value of Pearson's chi-squared test. It is 0 if an impossible value was drawn."""
    counts = samples.bincount(minlength=len(probabilities)).double()
    expected = probabilities.double() * len(samples)
    if counts[expected == 0].any():
        return 0.0
    # The test holds only where enough are expected, so the rare values are pooled.
    rare = expected < 5
    counts = torch.cat([counts[~rare], counts[rare].sum()[None]])
    expected = torch.cat([expected[~rare], expected[rare].sum()[None]])
    terms = ((counts - expected).square() / expected)[expected > 0]
    return float(torch.special.gammaincc(torch.tensor((len(terms) - 1) / 2), terms.sum() / 2))
