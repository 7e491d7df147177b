"""What the engine was started with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

import attrs

from vllm_cairn._compose.composition import Composition

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig

__all__ = ["Settings"]

_Options = TypeVar("_Options")


@attrs.frozen
class Settings:
    """What one model of an engine runs with: vLLM's configuration, the options and the plugins."""

    vllm_config: VllmConfig
    _options: Mapping[type, Any]

    is_draft: bool = False
    """Whether they are a draft model's. `vllm_config` then has that model, and no pipeline."""

    plugins: Composition = attrs.field(kw_only=True, default=None)
    """The plugins in use, through which one plugin can call a hook of the others."""

    def options(self, declared: type[_Options]) -> _Options:
        """The user's values for a class that a plugin declared in `cairn_options`."""
        return cast(_Options, self._options[declared])

    @property
    def variables(self) -> set[str]:
        """The environment variables that stand for options of the plugins in use."""
        fields = (field for declared in self._options for field in attrs.fields(declared))
        return {field.metadata["variable"] for field in fields if "variable" in field.metadata}

    @property
    def dtype(self) -> torch.dtype:
        """The type of the model's activations."""
        return cast("torch.dtype", self.vllm_config.model_config.dtype)

    @property
    def is_recurrent(self) -> bool:
        """Whether any of the model's layers keeps a recurrent state."""
        model = self.vllm_config.model_config
        return bool(model.is_hybrid or model.is_attention_free)

    @property
    def is_sparse(self) -> bool:
        """Whether an indexer selects what the model attends to."""
        text = self.vllm_config.model_config.hf_text_config
        return hasattr(text, "index_topk") or hasattr(text, "index_topk_blocks")

    @property
    def on_one_host(self) -> bool:
        """Whether all ranks of all engines are certain to be on this host."""
        parallel = self.vllm_config.parallel_config
        launched_here = parallel.distributed_executor_backend in (None, "mp", "uni")
        engines_here = parallel.data_parallel_master_ip in ("127.0.0.1", "localhost")
        return bool(launched_here and engines_here and parallel.nnodes == 1)

    @property
    def max_length(self) -> int:
        """The most tokens in one request, prompt and output together."""
        return int(self.vllm_config.model_config.max_model_len)

    @property
    def max_requests(self) -> int:
        """The most requests in one step."""
        return int(self.vllm_config.scheduler_config.max_num_seqs)

    @property
    def max_drafts(self) -> int:
        """The most draft tokens that a request has in one step."""
        return int(self.vllm_config.num_speculative_tokens)

    @property
    def max_rows(self) -> int:
        """The most rows in a batch. Ranks may cut a row in two, and missing drafts need padding."""
        split = self.vllm_config.parallel_config.prefill_context_parallel_size > 1
        return self.max_requests * (2 if split or self.max_drafts else 1) + 1

    @property
    def max_tokens(self) -> int:
        """The most tokens in one step."""
        return int(self.vllm_config.scheduler_config.max_num_batched_tokens)
