"""What quantized weights take, by every allocation that torch makes while they load."""

from functools import partial
from itertools import accumulate
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from vllm_cairn._adapter import loading
from vllm_cairn_testkit import quantized_checkpoints as formats
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine

LAYERS = 8
# Wide, so that the buffers of a conversion count as little as in a real model. It has few tokens.
SIZES = {"num_hidden_layers": LAYERS, "hidden_size": 1024, "head_dim": 128}
MODELS = {
    "llama": {"intermediate_size": 4096},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512},
}
FORMATS = {
    "awq": formats.awq(128),
    "gptq": formats.gptq(32, symmetric=False, ordered=True),
    "compressed-tensors": formats.compressed(128),
    "modelslim": formats.modelslim_w4a8(),
    "mxfp4": formats.mxfp4(),
    "fp8": formats.fp8((128, 128)),
    "w4a8": None,
}


def loading_takes(path, **arguments):
    """The bytes that stay, and the most at any time."""
    load, found, plain = loading.load_model, [], partial(torch.zeros, dtype=torch.uint8)
    mapped = Path(path, "model.safetensors").stat().st_size  # Pages of a file, which take nothing.

    def watched(*given, **named):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
            model = load(*given, **named)
        events = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
        sizes = (e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))
        found.extend(accumulate(size for size in sizes if abs(size) != mapped))
        return model

    with (
        mock.patch("vllm_cairn._adapter.state.load_model", watched),
        # The device would map these bytes itself, where the profiler does not look.
        mock.patch("vllm_cairn_cpu._kernels._panels.allocate_weights", plain),
        mock.patch("vllm_cairn_cpu._kernels.groups.allocate_weights", plain),
        engine(path, dtype="bfloat16", enforce_eager=True, **arguments),
    ):
        return found[-1], max(found)


@pytest.fixture(scope="module", params=MODELS)
def floats(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    path = tiny_checkpoint(folder, request.param, **SIZES, **MODELS[request.param])
    return path, loading_takes(path)[0]


@pytest.mark.parametrize("name", FORMATS)
def test_the_size_and_the_peak(floats, tmp_path, name):
    path, in_bf16 = floats
    if format := FORMATS[name]:
        final, peak = loading_takes(formats.quantized_copy(path, tmp_path, format))
    else:
        final, peak = loading_takes(path, quantization=name)
    print(f"{name}: {final / in_bf16:.1%} of bf16, +{(peak - final) / in_bf16 * LAYERS:.2f} layers")
    assert 0.25 < final / in_bf16 < (0.52 if name == "fp8" else 0.35)
    assert peak <= final + in_bf16 / LAYERS
