"""`cairn check`: the device's kernels against their definitions, then a tiny model on it."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import importlib_metadata
import torch
import transformers
from vllm import LLM, EngineArgs, SamplingParams

from vllm_cairn._adapter import assembly, config
from vllm_cairn._cli.tables import print_table
from vllm_cairn._compose import composition
from vllm_cairn.checks import Example, random_model
from vllm_cairn.device import Device, PlainDevice
from vllm_cairn.kernels import install_kernels, kernel_calls

# For a kernel, the largest error as a share of the largest value: a few roundings of the dtype.
_KERNEL_LIMITS = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}
# For the model, the largest error in a log-probability.
_MODEL_LIMITS = {"float32": 2e-3, "float16": 0.03, "bfloat16": 0.25}

_TINY = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
_OUTPUT_TOKENS = 12

Measurement = tuple[str, float, float]
"""What ran it, the error, and the seconds."""


def check(dtype: str, additional_config: object) -> bool:
    """Print the table, and return whether every line passed."""
    config.check_installation()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        model = random_model("qwen3", **_TINY)
        model.save_pretrained(folder)
        arguments: dict[str, Any] = {
            "model": folder,
            "dtype": dtype,
            "additional_config": additional_config,
            "skip_tokenizer_init": True,
            "use_tqdm_on_load": False,
            "max_model_len": 512,
            "max_num_batched_tokens": 512,
            "max_num_seqs": 8,
            "num_gpu_blocks_override": 64,  # Memory is still profiled, as in a real start.
        }
        settings = config.settings_of(EngineArgs(**arguments).create_engine_config())
        device = config.device_class()(settings, 0)
        versions = (f"{p} {importlib_metadata.version(p)}" for p in ("vllm-cairn", "vllm", "torch"))
        print(f"{config.device_offer().name} ({device.describe()}), {dtype};", ", ".join(versions))

        lines = [
            _line(each.operation, each.case, _KERNEL_LIMITS[dtype], partial(_compare, each, device))
            for _, examples in composition.current().call("cairn_examples")
            for each in examples
        ]
        modes = ["NONE"]
        if device.graph_sizes and "graphs" in composition.current().features():
            modes += ["FULL_DECODE_ONLY", "FULL", "PIECEWISE"]
        for mode in modes:
            case = "eager" if mode == "NONE" else mode
            serve = partial(_serve, model, mode, arguments)
            lines.append(_line("tiny Qwen3", case, _MODEL_LIMITS[dtype], serve))
    print_table([("WHAT", "CASE", "RUN BY", "ERROR", "LIMIT", "MS", "RESULT"), *lines])
    return all(line[-1] == "ok" for line in lines)


def _line(what: str, case: str, limit: float, measure: Callable[[], Measurement]) -> list[str]:
    try:
        run_by, error, seconds = measure()
    except Exception as failure:  # The other lines are still worth having.
        reason = " ".join(str(failure).split())[:300]
        return [what, case, "", "", "", "", f"FAILED: {type(failure).__name__}: {reason}"]
    result = "ok" if error <= limit else "FAILED"
    return [what, case, run_by, f"{error:.1e}", f"{limit:.1e}", f"{seconds * 1e3:.3f}", result]


@torch.inference_mode()
def _compare(example: Example, device: Device) -> Measurement:
    install_kernels([])
    torch.manual_seed(0)
    expected = example.prepare(PlainDevice(device.settings, 0))()

    assembly.set_up_kernels(device)
    torch.manual_seed(0)
    run = example.prepare(device)
    difference = (run().cpu().double() - expected.double()).abs().max()
    scale = expected.abs().max() if expected.is_floating_point() else 1

    timings = []
    for _ in range(5):
        started = time.perf_counter()
        run()
        device.synchronize()
        timings.append(time.perf_counter() - started)
    run_by = ", ".join(kernel_calls().get(example.operation, ["its parts"]))
    return run_by, float(difference / scale), statistics.median(timings)


def _serve(model: Any, mode: str, arguments: dict[str, Any]) -> Measurement:
    """The error against transformers in fp32, and the time per step."""
    graphs = {"cudagraph_mode": mode} | (
        {} if mode == "NONE" else {"cudagraph_capture_sizes": [2, 8]}
    )
    llm = LLM(**arguments, compilation_config=graphs)
    # The longest crosses into a second block of 128 while it decodes.
    prompts = [list(range(length, 2 * length)) for length in (3, 40, 122)]
    # They end one by one, so that graphs of both sizes are replayed, with and without padding.
    params = [
        SamplingParams(max_tokens=_OUTPUT_TOKENS - early, ignore_eos=True, logprobs=3, seed=0)
        for early in (6, 3, 0)
    ]
    requests: Any = [{"prompt_token_ids": prompt} for prompt in prompts]
    started = time.perf_counter()
    outputs = llm.generate(requests, params, use_tqdm=False)
    seconds = (time.perf_counter() - started) / _OUTPUT_TOKENS
    counters: dict[str, Any] = llm.collective_rpc("cairn_statistics")[0]
    llm.llm_engine.engine_core.shutdown()

    errors = []
    for prompt, output in zip(prompts, outputs, strict=True):
        completion: Any = output.outputs[0]
        with torch.inference_mode():
            logits = model(torch.tensor([[*prompt, *completion.token_ids]])).logits[0]
        rows = logits[len(prompt) - 1 : -1].log_softmax(dim=-1)
        for row, reported in zip(rows, completion.logprobs, strict=True):
            errors += [abs(row[token] - entry.logprob) for token, entry in reported.items()]
    return f"{counters.get('graph_replays', 0)} replays", float(torch.stack(errors).max()), seconds
