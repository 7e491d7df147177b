"""The memory of a model's tensors with and without W8A8, and the runner's time by batch size."""

import argparse
import gc
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from vllm import SamplingParams

from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate

_STEPS = 100


def tensor_bytes(_: object) -> Counter[torch.dtype]:
    gc.unfreeze()
    gc.collect()
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    storages = {each.untyped_storage().data_ptr(): each for each in tensors if not each.is_meta}
    total: Counter[torch.dtype] = Counter()
    for tensor in storages.values():
        total[tensor.dtype] += tensor.untyped_storage().nbytes()
    return total


def print_memory(model: str) -> None:
    """Of every tensor in the process. The cache and the batch are too small to matter."""
    small: dict[str, Any] = {"max_model_len": 32, "max_num_seqs": 1, "num_gpu_blocks_override": 2}
    for method in None, "w8a8":
        with engine(model, dtype="auto", quantization=method, enforce_eager=True, **small) as llm:
            sizes = llm.collective_rpc(tensor_bytes)[0]
        parts = ", ".join(f"{size / 1e6:.1f} in {dtype}" for dtype, size in sizes.most_common(3))
        print(f"{method or 'float'}: {sizes.total() / 1e6:.1f} MB of tensors ({parts})")


def time_steps(worker: Any) -> None:
    worker.spent = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = method(*arguments)
            worker.spent.append(time.perf_counter() - started)
            return result

        return call

    worker.execute_model = timed(worker.execute_model)
    worker.sample_tokens = timed(worker.sample_tokens)


def print_host_time(folder: Path) -> None:
    """With a model so small that its kernels take next to nothing."""
    model = tiny_checkpoint(folder, "llama", num_hidden_layers=1)
    with engine(model, quantization="w8a8", max_num_seqs=160, async_scheduling=False) as llm:
        llm.collective_rpc(time_steps)
        for requests in 16, 40, 80, 160:
            generate(llm, [[1]] * requests, SamplingParams(max_tokens=_STEPS, ignore_eos=True))
            calls: Any = llm.collective_rpc(lambda worker: worker.spent[-_STEPS:])[0]
            step = statistics.median(map(sum, zip(calls[::2], calls[1::2], strict=True)))
            print(f"{requests} requests: {step * 1e3:.2f} ms a step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    print_memory(parser.parse_args().model)
    with tempfile.TemporaryDirectory() as folder:
        print_host_time(Path(folder))


if __name__ == "__main__":
    main()
