"""The rate at which a decoder loads a long prompt's cache, against Mooncake's bare engine.

Run it in a network namespace that has only loopback.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

import torch

from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.split import require_isolation, side

_PIECES = 256


def _bare(size: int) -> tuple[Any, torch.Tensor]:
    from mooncake.engine import TransferEngine

    engine, memory = TransferEngine(), torch.ones(size, dtype=torch.uint8)
    engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
    engine.register_memory(memory.data_ptr(), size)
    return engine, memory


def _lend(size: int, pipe: Connection) -> None:
    engine, memory = _bare(size)
    pipe.send((f"127.0.0.1:{engine.get_rpc_port()}", memory.data_ptr()))
    pipe.recv()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    require_isolation()
    os.environ.update(MC_FORCE_TCP="1", MC_TCP_ENABLE_CONNECTION_POOL="1", HF_HUB_OFFLINE="1")
    flags: dict[str, Any] = {"dtype": "bfloat16", "max_model_len": options.tokens + 96}
    flags |= {"kv_cache_memory_bytes": 256 << 20, "enforce_eager": True}
    flags["additional_config"] = {"cpu_threads": len(os.sched_getaffinity(0))}
    with (
        side(options.model, "kv_producer", **flags) as prefiller,
        side(options.model, "kv_consumer", **flags, enable_prefix_caching=False) as decoder,
    ):
        body = {"prompt": random_prompt(options.tokens, 256, 0), "max_tokens": 1}
        decoder.ready().ask(prefiller.ready().prefill(body))
        size = decoder.counted("loaded_bytes")
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        context.Process(target=_lend, args=(size, theirs), daemon=True).start()
        (peer, address), (engine, memory), piece = ours.recv(), _bare(size), size // _PIECES
        starts = ([at + n * piece for n in range(_PIECES)] for at in (memory.data_ptr(), address))
        batch = *starts, [piece] * _PIECES
        rates: dict[str, list[float]] = {"bare engine": [], "load": [], "whole request": []}
        for _ in range(2 + options.rounds):  # The first ones connect, and touch the memory.
            began = time.perf_counter()
            assert engine.batch_transfer_sync_read(peer, *batch) == 0
            rates["bare engine"].append(size / (time.perf_counter() - began))
            second, before = prefiller.prefill(body), decoder.counted("load_microseconds")
            began = time.perf_counter()
            decoder.ask(second)
            rates["whole request"].append(size / (time.perf_counter() - began))
            rates["load"].append(1e6 * size / (decoder.counted("load_microseconds") - before))
    print(f"{size / 1e6:.1f} MB")
    bare = statistics.median(rates["bare engine"][2:])
    for name, each in rates.items():
        rate, spread = statistics.median(each[2:]), [round(r / 1e9, 2) for r in sorted(each[2:])]
        print(f"{name}: {rate / 1e9:.2f} GB/s of {spread}, {rate / bare:.2f}x")


if __name__ == "__main__":
    main()
