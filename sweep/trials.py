"""One architecture's trial, in a process of its own."""

import re
import shutil
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import torch
import transformers
from pydantic import ValidationError
from vllm import LLM

from sweep import comparing
from sweep.outcomes import TOLERANCE, Outcome, Status
from sweep.quirks import quirk_of
from sweep.subjects import Subject, architectures, make
from vllm_cairn import StartupError, startup
from vllm_cairn_testkit.engines import engine, portable_operations, statistics
from vllm_cairn_testkit.images import tiny_seeing
from vllm_cairn_testkit.media import MODELS, tiny_media

__all__ = ["architectures", "compare", "on_ascend"]

_ERRORS = {
    "text": comparing.text_error,
    "image": comparing.image_error,
    "pooling": comparing.pooling_error,
}
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "text": {"max_model_len": 128, "max_num_batched_tokens": comparing.CHUNK},
    "image": {"max_model_len": 512, "limit_mm_per_prompt": {"image": 1, "video": 0, "audio": 0}},
    "pooling": {"max_model_len": 64, "runner": "pooling"},
}
# An embedding is one aten call, which is a card's own kernel. The draw is no part of a model.
_PLAIN = {"embed", "gumbel_sample"}


def compare(architecture: str, kind: str, folder: Path) -> Outcome:
    """A `kind` of "text" leaves a multimodal model's towers out."""
    quirk, family = quirk_of(architecture), getattr(transformers, architecture).config_class
    outcome = Outcome(kind, family.model_type, Status.INCOMPARABLE, quirk.note)
    if quirk.incomparable:
        return outcome
    shutil.rmtree(folder, ignore_errors=True)
    try:
        error_of = _prepared(architecture, kind, folder)
    except Exception as error:
        return attrs.evolve(outcome, message=f"No tiny reference: {_said(error, folder)}")
    try:
        with engine(str(folder), **_arguments(architecture, kind)) as llm:
            gap = error_of(llm)
            status = Status.MATCHES if gap < TOLERANCE else Status.WRONG
            return attrs.evolve(outcome, status=status, error=gap, plugins=_plugins(llm, kind))
    except Exception as error:
        if (refusal := _refusal(error)) and _is_unlike_the_published(architecture, refusal):
            return attrs.evolve(outcome, message=f"No tiny checkpoint: {_said(refusal, folder)}")
        if refusal:
            return attrs.evolve(outcome, status=Status.REFUSED, message=_said(refusal, folder))
        frames = traceback.extract_tb(error.__traceback__)
        if isinstance(error, comparing.FailedError) or any(
            re.search(r"vllm_cairn(?!_testkit)|v1/engine/core", x.filename) for x in frames
        ):
            return attrs.evolve(outcome, status=Status.CRASHES, message=_said(error, folder))
        return attrs.evolve(outcome, message=f"No tiny checkpoint: {_said(error, folder)}")


def on_ascend(architecture: str, kind: str, folder: Path) -> str:
    """Which operations have no kernel on the emulator, in bf16. It must be the process's device."""
    arguments = _arguments(architecture, "text" if kind == "image" else kind)
    arguments |= {"dtype": "bfloat16", "enforce_eager": True}
    try:
        with engine(str(folder), **arguments, additional_config={"kernel_trial": False}) as llm:
            comparing.ask(llm)
            portable = sorted({*portable_operations(statistics(llm))} - _PLAIN)
    except Exception as error:
        is_refused = _refusal(error) or str(error).startswith("Ascend has no")
        status = Status.REFUSED if is_refused else Status.CRASHES
        return f"{status}: {_said(_refusal(error) or error, folder)}"
    return "all but " + ", ".join(f"`{name}`" for name in portable) if portable else "all"


def _arguments(architecture: str, kind: str) -> dict[str, Any]:
    own = {"max_num_seqs": 2, "kv_cache_memory_bytes": 64 << 20, "tokenizer_mode": "hf"}
    if kind == "text" and architectures()[architecture] == "image":
        own["language_model_only"] = True
    return own | _ARGUMENTS[kind] | quirk_of(architecture).engine


def _prepared(architecture: str, kind: str, folder: Path) -> Callable[[LLM], float]:
    quirk = quirk_of(architecture)
    if quirk.recipe:
        folder.mkdir()
        maker = tiny_media if quirk.recipe in MODELS else tiny_seeing
        return partial(comparing.recipe_error, model=maker(folder, quirk.recipe))
    _rehearse(subject := make(architecture, quirk, folder, kind == "image"), kind)
    return partial(_ERRORS[kind], subject=subject)


@torch.inference_mode()
def _rehearse(subject: Subject, kind: str) -> None:
    """So that transformers' own failures are not taken for the engine's."""
    if kind == "image":
        assert subject.logits(comparing.image_inputs(subject)[1], [8, 9]).isfinite().all()
    elif kind == "text":
        assert (
            subject.logits({"input_ids": torch.tensor(comparing.PROMPTS[:1])}, [8]).isfinite().all()
        )


def _plugins(llm: LLM, kind: str) -> list[str]:
    def packages(model: torch.nn.Module) -> set[str]:
        layers = (getattr(getattr(x, "impl", None), "attention", x) for x in model.modules())
        return {type(each).__module__.partition(".")[0] for each in layers}

    own = {
        name.removeprefix("vllm_cairn_")
        for name in llm.apply_model(packages)[0]
        if "cairn_" in name
    }
    # A plugin may only choose another of vLLM's classes.
    architecture = llm.llm_engine.model_config.architecture
    for package, models in startup.compose().call("cairn_models"):
        if architecture in models and package.startswith("vllm-cairn-"):
            own.add(package.removeprefix("vllm-cairn-").replace("-", "_"))
    own |= {"text": set(), "image": {"multimodal"}, "pooling": {"pooling"}}[kind]
    return sorted(own)


def _refusal(error: BaseException) -> StartupError | None:
    if isinstance(error, ValidationError):
        error = error.errors()[0].get("ctx", {}).get("error", error)
    return error if isinstance(error, StartupError) else None


def _is_unlike_the_published(architecture: str, refusal: StartupError) -> bool:
    """vLLM reads many a tower in another format than transformers saves. A text model must load."""
    is_about_files = re.search(r"config\.json lacks|model\.safetensors", refusal.cause)
    return bool(is_about_files) and architectures()[architecture] != "text"


def _said(error: BaseException, folder: Path) -> str:
    traceback.print_exception(error)
    text = error.cause if isinstance(error, StartupError) else f"{type(error).__name__}: {error}"
    return " ".join(text.replace(str(folder), "MODEL").split())[:300]
