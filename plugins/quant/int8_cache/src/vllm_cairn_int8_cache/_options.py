"""This plugin's keys of `--additional-config`."""

import attrs


@attrs.frozen
class Int8CacheOptions:
    enable_sparse_li_c8: bool | None = None
    """Whether a lightning indexer keeps its keys in int8. By default the checkpoint decides."""
    enable_sparse_sfa_c8: bool = False
    """Whether sparse attention keeps its latents in int8."""
    use_checkpoint_cache: bool = True
    """Whether a checkpoint that declares an int8 cache gets one."""
