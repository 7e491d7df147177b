"""The device's keys in `--additional-config`."""

from typing import Literal

import attrs
from attrs import validators


@attrs.frozen
class CpuOptions:
    cpu_threads: int | None = attrs.field(
        default=None, validator=validators.optional([validators.ge(1), validators.le(1024)])
    )
    cpu_isa: Literal["avx512", "avx2", "portable"] | None = None
