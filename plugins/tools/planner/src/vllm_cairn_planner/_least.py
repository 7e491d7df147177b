"""The bytes that a step must read, from the model's parameters and caches, whatever its kernels."""

import math
from collections.abc import Iterator
from typing import Any

import attrs
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_cairn.caches import CachedLayer
from vllm_cairn.loading import towers
from vllm_cairn.states import StateShape
from vllm_cairn.step import Batch


@attrs.frozen
class Routing:
    """Each token takes `top_k` of the `experts`, any as likely as another. A rank has `held`."""

    experts: int = 1
    top_k: int = 1
    held: int = 1

    def rows(self, tokens: int) -> float:
        return tokens * self.top_k * self.held / self.experts

    def reached(self, tokens: int) -> float:
        return self.held * (1 - (1 - self.top_k / self.experts) ** tokens)


class Least:
    def __init__(self, config: VllmConfig) -> None:
        self._config, parallel = config, config.parallel_config
        self.sources: int = parallel.data_parallel_size * parallel.prefill_context_parallel_size
        """How many ranks' tokens reach the same experts."""
        self.routing = Routing()
        self._models: list[nn.Module] = []
        self._whole = self._for_each_token = self._for_each_expert = 0.0

    def note(self, model: nn.Module) -> None:
        """Take a model, or a draft, whose parameters are as a checkpoint would fill them."""
        self._models.append(model)
        seen = {each for tower in towers(model) for each in tower.parameters()}

        def unseen(module: nn.Module) -> int:
            own = {each for each in module.parameters() if not each.is_meta} - seen
            seen.update(own)
            # Wide integers are a table, such as of each token's experts.
            return sum(x.nbytes for x in own if x.is_floating_point() or x.itemsize == 1)

        modules: list[Any] = list(model.modules())
        heads = [each for each in modules if isinstance(each, ParallelLMHead)]
        self._whole += sum(map(unseen, heads))
        is_tied = getattr(self._config.model_config.hf_text_config, "tie_word_embeddings", False)
        for module in modules:
            if isinstance(module, VocabParallelEmbedding | nn.Embedding):
                size = unseen(module)
                self._for_each_token += size / module.num_embeddings
                self._whole += size * (is_tied and not heads)  # Then it is the head too.
            elif placement := getattr(module, "placement", None):
                self._for_each_expert += unseen(module) / len(placement.held)
                top_k = self._config.model_config.get_num_experts_per_tok() or 1
                self.routing = Routing(placement.count, top_k, len(placement.held))
        self._whole += unseen(model)

    def of(self, view: Batch) -> tuple[float, float]:
        """What a step must read, and what it must write back of recurrent states."""
        rows = [row for row in view.rows if row.request]
        tokens, written = sum(row.count for row in rows), 0
        read = self._whole + tokens * self._for_each_token
        read += self._for_each_expert * self.routing.reached(tokens * self.sources)
        for name, layer, owner in self._cached_layers():
            if isinstance(spec := layer.cache_spec, StateShape):
                size = sum(part.bytes for part in spec.parts)
                read += size * sum(row.start > 0 for row in rows)
                written += size * len(rows)
                continue
            ratio, most = self._entries(name, layer, owner)
            for row in rows:
                recent = (spec.window or math.inf) + row.count - 1
                read += spec.token_bytes * min(row.stop // ratio, most * row.count, recent)
        return read, written

    def _entries(self, name: str, layer: Any, owner: nn.Module) -> tuple[int, float]:
        """The tokens for each entry on this rank, and the most entries that a token reads."""
        spec, config = layer.cache_spec, self._config
        ratio = getattr(getattr(spec, "codes", spec), "compress_ratio", 1)
        if getattr(getattr(layer.cache, "index", None), "is_sharded", False):
            ratio *= config.parallel_config.decode_context_parallel_size
        if spec.window:  # A compressor reads each token's state once, when its run is complete.
            return ratio, 1 if "compressor" in name else math.inf
        selects = hasattr(layer, "chosen") or hasattr(owner, "indexer")
        if selects and getattr(layer, "content", None) != "index keys":
            return ratio, getattr(config.model_config.hf_text_config, "index_topk", math.inf)
        return ratio, math.inf

    def _cached_layers(self) -> Iterator[tuple[str, Any, nn.Module]]:
        for model in self._models:
            for name, module in model.named_modules():
                layer = getattr(getattr(module, "impl", None), "attention", module)
                if isinstance(layer, CachedLayer) and layer.cache_spec is not None:
                    yield name, layer, model.get_submodule(name.rpartition(".")[0])
