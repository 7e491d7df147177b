"""Asking an engine and transformers the same questions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize
from vllm import LLM, PoolingParams, SamplingParams

from sweep.subjects import Subject
from vllm_cairn_testkit.images import Seeing, picture
from vllm_cairn_testkit.scenarios import random_prompt

CHUNK = 32
# The longer one takes two steps, of which the second is shared.
PROMPTS = [[token + 8 for token in random_prompt(n, 240, n)] for n in (45, 7)]
_TEXTS: Any = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
_PARAMS = SamplingParams(
    max_tokens=6, ignore_eos=True, logprobs=5, seed=0, allowed_token_ids=list(range(8, 248))
)


class FailedError(Exception):
    """The engine took a request, and failed it."""


class UnlikeError(Exception):
    """The two were not asked the same."""


def ask(llm: LLM) -> Sequence[Any]:
    """The outputs for `PROMPTS`."""
    if llm.llm_engine.model_config.runner_type != "pooling":
        return llm.generate(_TEXTS, _PARAMS, use_tqdm=False)
    params = PoolingParams(task=(task := _task(llm)), use_activation="embed" in task)
    return llm.encode(_TEXTS, params, pooling_task=task, use_tqdm=False)


def text_error(llm: LLM, subject: Subject) -> float:
    return _worst(
        *(_gaps(subject, {"input_ids": torch.tensor([x.prompt_token_ids])}, x) for x in ask(llm))
    )


def image_inputs(subject: Subject) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A request about an image, and what transformers makes of it."""
    text, image = f"Look: {subject.placeholder} What is in it?", picture(120, 90)
    inputs = dict(subject.processor(text=text, images=[image], return_tensors="pt"))
    inputs.pop("labels", None)
    return {"prompt": text, "multi_modal_data": {"image": [image]}}, inputs


def image_error(llm: LLM, subject: Subject) -> float:
    request: Any
    request, inputs = image_inputs(subject)
    (output,) = llm.generate(request, _PARAMS, use_tqdm=False)
    if inputs["input_ids"][0].tolist() != output.prompt_token_ids:
        raise UnlikeError("vLLM makes other tokens of the prompt than the tiny processor does")
    return _worst(_gaps(subject, inputs, output), torch.tensor([text_error(llm, subject)]))


def recipe_error(llm: LLM, model: Seeing) -> float:
    requests: Any = [
        model.request("Look: ", picture(48, 32), " What is in it?"),
        model.request("Hi"),
    ]
    outputs = llm.generate(requests, _PARAMS, use_tqdm=False)
    return _worst(torch.tensor([*map(model.error, requests, outputs)]))


@torch.inference_mode()
def pooling_error(llm: LLM, subject: Subject) -> float:
    """In logits, or in the components of unit vectors times the root of their width."""
    task, pooling = _task(llm), llm.llm_engine.model_config.pooler_config
    assert pooling
    gaps = []
    for prompt, output in zip(PROMPTS, ask(llm), strict=True):
        expected = _pooled(subject.model, torch.tensor([prompt]), task, pooling.seq_pooling_type)
        scale = expected.shape[-1] ** 0.5 if "embed" in task else 1
        gaps.append(scale * (output.outputs.data - expected).flatten())
    return _worst(*gaps)


def _task(llm: LLM) -> Any:
    tasks = "classify", "token_classify", "embed", "token_embed"
    return next(each for each in tasks if each in llm.supported_tasks)


def _pooled(model: Any, tokens: Tensor, task: str, pooling: str | None) -> Any:
    if "classify" in task:
        return model(input_ids=tokens).logits[0]
    if hasattr(model, "get_text_features"):
        return normalize(model.get_text_features(input_ids=tokens).pooler_output[0], dim=-1)
    encoder = model.base_model if task == "embed" else model
    output = encoder(input_ids=tokens, attention_mask=torch.ones_like(tokens))
    states = (output.embeddings if "embeddings" in output else output.last_hidden_state)[0]
    if task == "embed":
        states = {"CLS": states[0], "LAST": states[-1], "MEAN": states.mean(0)}[str(pooling)]
    return normalize(states, dim=-1)


def _gaps(subject: Subject, inputs: dict[str, Tensor], output: Any) -> Tensor:
    completion = output.outputs[0]
    if not completion.token_ids:
        raise FailedError(completion.stop_reason)
    rows = subject.logits(inputs, list(completion.token_ids)).log_softmax(-1)
    pairs = zip(rows, completion.logprobs, strict=True)
    return torch.stack([row[t] - each.logprob for row, own in pairs for t, each in own.items()])


def _worst(*gaps: Tensor) -> float:
    return float(torch.cat(gaps).abs().max())  # Not Python's max(), which can skip a NaN.
