"""The file that MOONCAKE_CONFIG_PATH names, with the keys that vLLM and vllm-ascend read."""

import json
import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from vllm.distributed.mooncake_store import _parse_size

from vllm_cairn import StartupError

VARIABLE = "MOONCAKE_CONFIG_PATH"
_OVERRIDES = {
    "master_server_address": "MOONCAKE_MASTER",
    "global_segment_size": "MOONCAKE_GLOBAL_SEGMENT_SIZE",
}

_Size = Annotated[int, msgspec.Meta(ge=0)]
_Text = Annotated[str, msgspec.Meta(min_length=1)]


class StoreConfig(msgspec.Struct, forbid_unknown_fields=True):
    master_server_address: _Text
    metadata_server: _Text = "P2PHANDSHAKE"
    protocol: _Text = "tcp"
    device_name: str = ""
    local_hostname: str = ""
    global_segment_size: _Size = 1 << 30
    local_buffer_size: _Size = 0
    preferred_segment: bool = False
    tenant_id: str | None = None
    enable_offload: bool = False
    enable_ssd_offload: bool = False
    # These change nothing for blocks that go through the client's own buffer.
    mode: Literal["embedded", "standalone-store"] = "embedded"
    prefer_alloc_in_same_node: bool = True
    use_ascend_direct: bool = True
    ssd_offload_path: str = ""


def read_config() -> StoreConfig:
    path = os.environ.get(VARIABLE)
    if not (path or os.environ.get("MOONCAKE_MASTER")):
        raise StartupError(
            "Nothing says where Mooncake's master is.",
            f"Set MOONCAKE_MASTER to its HOST:PORT, or {VARIABLE} to a file of settings.",
        )
    try:
        given = msgspec.convert(json.loads(Path(path).read_bytes()) if path else {}, dict)
        given |= {key: os.environ[name] for key, name in _OVERRIDES.items() if os.environ.get(name)}
        for key in given.keys() & {"global_segment_size", "local_buffer_size"}:
            given[key] = _bytes_in(key, given[key])
        config = msgspec.convert(given, StoreConfig, strict=False)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise StartupError(
            f"Mooncake's settings in {path or 'the environment'} cannot be used: {error}.",
            f"The file is a JSON object, with any of {', '.join(StoreConfig.__struct_fields__)}.",
        ) from error
    config.protocol = config.protocol.strip().lower()
    if config.enable_offload or config.enable_ssd_offload:
        raise StartupError(
            f"{path} asks the ranks to keep blocks on a disk, which Cairn does not set up.",
            "Remove enable_offload and enable_ssd_offload.",
        )
    return config


def _bytes_in(key: str, size: object) -> object:
    try:
        return _parse_size(size) if isinstance(size, str) else size
    except ValueError:
        raise ValueError(f"{key} is {size!r}, and not a size such as 4GB") from None
