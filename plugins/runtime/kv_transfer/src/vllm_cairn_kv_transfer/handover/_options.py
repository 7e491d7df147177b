"""What every handover reads from `kv_connector_extra_config`."""

from typing import Annotated

from msgspec import Meta, Struct

Seconds = Annotated[float, Meta(ge=1, le=86400)]


class Options(Struct, forbid_unknown_fields=True):
    kv_lease_duration: Seconds = 30
    """How long a prefiller holds blocks after it last heard of a decoder that wants them."""
    timeout: Seconds = 30
    """How long a decoder waits for a prefiller that has fallen silent."""
    enforce_handshake_compat: bool = True
    """Whether both sides must have the same files of weights."""
