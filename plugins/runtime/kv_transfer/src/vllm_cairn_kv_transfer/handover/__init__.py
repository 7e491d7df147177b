"""Split prefill: a decoder reads a prompt's cache out of a prefiller's memory.

The prefiller holds the request's blocks under a lease, and answers questions about it at a desk.
Each rank of the decoder asks where the blocks are, reads its share of them through a `Transport`,
and then asks whether the lease still held. A connector is a `Handover` with a transport.
"""

from vllm_cairn_kv_transfer.handover._connector import Handover
from vllm_cairn_kv_transfer.handover._options import Options
from vllm_cairn_kv_transfer.handover._transport import TransferError, Transport

__all__ = ["Handover", "Options", "TransferError", "Transport"]
