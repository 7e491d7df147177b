"""An image tower in int8, as ModelSlim's recipes for Qwen3.5 have it."""

import pytest
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from vllm_cairn_testkit.engines import engine
from vllm_cairn_testkit.images import picture, tiny_seeing
from vllm_cairn_testkit.int8_checkpoints import WEIGHTS, modelslim_copy

LIMIT = 0.3


@pytest.mark.parametrize(("ranks", "factor"), [(1, 1), (2, 1), (1, 2)])
def test_it_sees_what_the_float_one_does_unless_a_scale_is_wrong(tmp_path, ranks, factor):
    model, folder = tiny_seeing(tmp_path / "float", "qwen3_5"), tmp_path / "int8"
    path = modelslim_copy(
        model.path, folder, lambda layer: "W8A8_DYNAMIC" if "visual" in layer else "FLOAT"
    )
    tensors = load_file(folder / WEIGHTS)
    tensors["model.visual.blocks.1.attn.qkv.weight_scale"] *= factor
    save_file(tensors, folder / WEIGHTS)
    request = model.request(picture(32, 48), "What?")
    with engine(path, tensor_parallel_size=ranks, enforce_eager=True) as llm:
        (output,) = llm.generate(request, SamplingParams(max_tokens=4, logprobs=3, seed=0))
    print("error:", error := model.error(request, output))
    assert (0 < error < LIMIT) == (factor == 1)
