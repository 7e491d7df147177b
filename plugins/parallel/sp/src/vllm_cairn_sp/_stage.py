"""Finding out at start-up whether a model's own code can work on a shard, and counting."""

from collections import Counter
from collections.abc import Callable

from torch import Tensor

from vllm_cairn import StartupError
from vllm_cairn.settings import Settings
from vllm_cairn.step import Batch, Stage
from vllm_cairn_sp._options import without_shards


class SequenceStage(Stage):
    order = 800

    def __init__(self, settings: Settings) -> None:
        self._counts: Counter[str] = Counter(sharded_tokens=0, tokens_here=0)
        self._ranks = ranks = settings.vllm_config.parallel_config.tensor_parallel_size
        # A shard of one token would broadcast, and hide a mix-up of a shard with the whole.
        self._tokens = min(2 * ranks + 1, settings.max_tokens, settings.max_length)
        self._is_warm, self._remedy = False, without_shards(settings)

    def forward(self, view: Batch, proceed: Callable[[], Tensor]) -> Tensor:
        self._counts.update(sharded_tokens=view.size, tokens_here=-(-view.size // self._ranks))
        try:
            return proceed()
        except RuntimeError as error:
            if self._is_warm or isinstance(error, StartupError) or "out of memory" in str(error):
                raise
            raise StartupError(
                f"The model fails on a shard of the tokens: {' '.join(str(error).split())}.",
                self._remedy,
            ) from error

    def statistics(self) -> dict[str, int]:
        return dict(self._counts)

    def warm_up(self, dummy_run: Callable[[Batch], object]) -> None:
        dummy_run(Batch().padded([self._tokens]))
        self._is_warm = True
