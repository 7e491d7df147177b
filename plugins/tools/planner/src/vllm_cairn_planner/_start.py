"""One plan: vLLM's configuration, its engine's start-up, and a report from each rank."""

import functools
import math
import operator
import os
import traceback
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any
from unittest import mock

import attrs
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import configure_logging_from_args
from vllm.model_executor.models import registry
from vllm.v1.engine.core import EngineCore

from vllm_cairn import StartupError
from vllm_cairn_planner import _checkpoint, _configuration
from vllm_cairn_planner._cards import kind_of
from vllm_cairn_planner._executor import Ranks
from vllm_cairn_planner._forks import as_refusal
from vllm_cairn_planner._log import Warnings
from vllm_cairn_planner._meter import Tally
from vllm_cairn_planner._rank import Report
from vllm_cairn_planner._weights import Declaration, declaration_of
from vllm_cairn_planner.results import GB, Cache, Launch, Plan, Share, Step, Workload

_USUAL_TOKENS = 2048
_NO_EFFECT = "no effect"
_ONE_REQUEST = (
    "for one request of full length",
    "Use more cards, smaller weights or a lower --max-model-len.",
)
_GIVEN_SIZE = (
    "of the size that was given",
    "Lower --kv-cache-memory-bytes or --num-gpu-blocks-override, or use more cards.",
)


class Start:
    def __init__(self, launch: Launch, scratch: Path) -> None:
        self._launch, self._scratch, self._kind = launch, scratch, kind_of(launch.card)
        self._plan = Plan(card=launch.card)
        self._faults: list[StartupError] = []
        self._log = Warnings()
        self._warnings = self._log.messages
        self._names: dict[str, str] = {}
        """What the user calls the folders that stand in."""

    def plan(self) -> Plan:
        made = self._plan
        try:
            # To keep CUDA out of this process, vLLM would start another for each model class.
            with mock.patch.object(registry, "_run_in_subprocess", operator.call):
                self._run(self._configure())
        except (Exception, SystemExit) as error:
            self._faults.append(as_refusal(error))
        faults = (str(each) for fault in self._faults for each in fault.faults)
        made.refusals = list(dict.fromkeys(map(self._in_the_users_words, faults)))
        for warning in dict.fromkeys(map(self._in_the_users_words, self._warnings)):
            if warning.split()[0] not in made.portable:
                (made.no_effect if _NO_EFFECT in warning else made.warnings).append(warning)
        made.starts = not made.refusals
        return made

    def _in_the_users_words(self, text: str) -> str:
        for path, name in self._names.items():
            text = text.replace(path, name)
        return text.strip()

    def _configure(self) -> VllmConfig:
        flags, self._faults = _configuration.parse(list(self._launch.words))
        configure_logging_from_args(flags)
        self._log.attach()
        folder = self._stand_in(flags)
        if flags.tokenizer is None and not _checkpoint.has_tokenizer(folder):
            flags.skip_tokenizer_init = True
            # Their names have been checked. They need a tokenizer, and change nothing in a worker.
            flags.reasoning_parser = flags.structured_outputs_config.reasoning_parser = ""
            flags.reasoning_config = None
        flags.load_format, flags.model_loader_extra_config = "dummy", {}
        with _reading(folder):
            config = _configuration.configure(deepcopy(flags))
        media = config.model_config.multimodal_config
        if flags.skip_tokenizer_init and media and not media.language_model_only:
            if config.model_config.is_encoder_decoder:
                raise StartupError(
                    "vLLM sizes an encoder-decoder model's cache by its processor, and the folder "
                    "has none.",
                    "Add the checkpoint's tokenizer and processor files.",
                )
            self._plan.assumptions.append(
                "The towers for images and sound are left out, as the folder has no processor."
            )
            config = _configuration.configure(flags, language_model_only=True)
        draft = getattr(config.speculative_config, "draft_model_config", None)
        if draft and draft.model != config.model_config.model:
            self._plan.assumptions.append(
                "The draft borrows the model's embedding and head where it could. If its weights "
                "include their own, those take memory too."
            )
        parallel = config.parallel_config
        self._plan.cards, self._plan.engines = (
            parallel.world_size_across_dp,
            parallel.data_parallel_size,
        )
        self._plan.has_experts = config.model_config.is_moe
        self._require_cards(parallel)
        return config

    def _stand_in(self, flags: Namespace) -> Path:
        folder = _checkpoint.folder_of(flags.model, flags.revision, flags.hf_token)
        weights, lacks_code = self._launch.weights, _checkpoint.lacks_its_code(folder)
        if lacks_code and flags.trust_remote_code:
            self._plan.assumptions.append(
                "The folder lacks the model's own code, so the libraries' classes read config.json."
            )
        if weights or lacks_code:
            name = f"{flags.model} (as {weights})" if weights else flags.model
            declared = self._declaration(weights, folder, flags) if weights else None
            folder = _checkpoint.stand_in(folder, self._scratch / "model", declared)
            self._names[str(folder)] = name
            if (flags.speculative_config or {}).get("model") == flags.model:
                flags.speculative_config["model"] = str(folder)
        flags.model = str(folder)
        return folder

    def _declaration(self, weights: str, folder: Path, flags: Namespace) -> Declaration:
        @functools.cache
        def in_floats() -> ModelConfig:
            plain = _checkpoint.stand_in(folder, self._scratch / "floats", Declaration())
            self._names[str(plain)] = flags.model
            with _reading(plain):
                changes = {"model": str(plain), "quantization": None, "skip_tokenizer_init": True}
                return _configuration.configure_model(deepcopy(flags), **changes)

        declared = declaration_of(weights, flags.quantization, in_floats)
        if declared.flags:
            vars(flags).update(declared.flags)
            words = (f"--{key.replace('_', '-')} {value}" for key, value in declared.flags.items())
            self._plan.assumptions.append(
                f"The model has no experts, so {weights} stands for floats with {' '.join(words)}."
            )
        return declared

    def _require_cards(self, parallel: Any) -> None:
        """vLLM's launcher would find this out, and the plan has none."""
        visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        needed = parallel.local_world_size * max(1, parallel.data_parallel_size_local)
        if (cards := self._kind.per_host) is None or parallel.use_ray:
            return
        host = f"one of {self._launch.card.upper()} has {cards}"
        if visible is not None and (named := len(visible.replace(",", " ").split())) < cards:
            cards, host = named, f"ASCEND_RT_VISIBLE_DEVICES names {named}"
        if needed > cards:
            self._faults.append(
                StartupError(
                    f"This host would need {needed} cards, but {host}.",
                    "Spread the ranks with --nnodes or --data-parallel-size-local.",
                )
            )

    def _run(self, config: VllmConfig) -> None:
        with closing(Ranks(config, self._kind, self._scratch, self._launch.profile)) as ranks:
            config.kv_transfer_config = None  # The scheduler's connector would look for its peers.
            try:
                EngineCore(config, ranks.executor_class(), False)
            finally:
                self._note_shortfall(ranks.shortfalls(), _ONE_REQUEST)
            cache, length = config.cache_config, config.model_config.max_model_len
            if not self._plan.shortfall_gb:
                self._plan.cache = Cache(
                    *(cache.num_gpu_blocks or 0, cache.block_size),
                    *(cache.kv_cache_size_tokens or 0, length),
                    round(cache.kv_cache_max_concurrency or 0, 2),
                )
            workloads = self._workloads(config)
            layers = config.model_config.get_total_num_hidden_layers()
            self._note(workloads, ranks.reports(workloads), layers)

    def _workloads(self, config: VllmConfig) -> list[Workload]:
        """Each is cut to what the engine would take in one batch."""
        scheduler, length = config.scheduler_config, config.model_config.max_model_len
        row = 1 + config.num_speculative_tokens
        most = min(scheduler.max_num_seqs, max(1, scheduler.max_num_batched_tokens // row))
        wanted = self._launch.workloads
        if wanted is None:
            tokens = max(1, min(_USUAL_TOKENS, length // 2))
            fitting = max(1, (config.cache_config.kv_cache_size_tokens or 0) // tokens)
            wanted = [Workload("decode", count, tokens) for count in (1, fitting)]
            wanted.append(Workload("prefill", 1, tokens))
        cut = (
            Workload(
                each.kind, min(each.requests, most), max(1, min(each.tokens, length - 3 * row))
            )
            for each in wanted
            if each.kind == "prefill" or config.model_config.runner_type == "generate"
        )
        return list(dict.fromkeys(cut))

    def _note_shortfall(self, shortfalls: Sequence[int], cache: tuple[str, str]) -> None:
        if (most := max(shortfalls, default=0)) > 0 and not self._plan.shortfall_gb:
            self._plan.shortfall_gb = math.ceil(100 * most / GB) / 100
            self._faults.append(
                StartupError(
                    f"The model does not fit: a card is {self._plan.shortfall_gb:,.2f} GB short, "
                    f"with a cache {cache[0]}.",
                    cache[1],
                )
            )

    def _note(self, workloads: Sequence[Workload], reports: Sequence[Report], layers: int) -> None:
        made = self._plan
        made.memory = [each.memory for each in reports]
        self._note_shortfall([each.excess for each in reports], _GIVEN_SIZE)
        for report in reports:
            self._warnings += report.warnings
            made.why_portable |= report.portable
            for operation, names in report.kernels.items():
                made.kernels[operation] = sorted({*made.kernels.get(operation, ()), *names})
        made.portable = sorted(made.why_portable)
        for workload, *stages in zip(workloads, *(each.tallies for each in reports), strict=True):
            made.steps.append(_summed(workload, stages, layers))


def _summed(workload: Workload, stages: Sequence[Tally], layers: int) -> Step:
    seconds = [each.seconds for each in stages]
    counts: dict[str, Any] = {
        name: round(sum(getattr(each, name) for each in stages))
        for name in attrs.fields_dict(Step)
        if hasattr(stages[0], name) and name != "host_seconds"
    }
    launched = sum((each.launched for each in stages), Counter[tuple[str, str]]())
    return Step(
        **attrs.asdict(workload),
        **counts,
        # The chunks of a prompt follow each other down a pipeline.
        estimated_seconds=max(seconds) + (sum(seconds) - max(seconds)) / stages[0].steps,
        launches_per_layer=round(counts["launches"] / max(1, layers), 1),
        host_seconds=sum(each.host_seconds or 0 for each in stages) or None,
        profile=[
            Share(*key, count, sum(each.moved[key] for each in stages))
            for key, count in launched.most_common()
        ],
    )


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    """Name config.json in an error that comes from reading it."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if not any(frame.name in ("get_config", "get_model_arch_config") for frame in frames):
            raise
        cause = f"{folder / 'config.json'} does not describe a model. {as_refusal(error).cause}"
        raise StartupError(cause, "Compare it with the publisher's.") from error
