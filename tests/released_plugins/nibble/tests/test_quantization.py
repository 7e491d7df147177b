"""Real engines against transformers with rounded weights, at every generated position."""

import torch
from transformers import AutoModelForCausalLM
from vllm_cairn_testkit.architectures import check_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import refusal
from vllm_cairn_testkit.reference import TOLERANCE, Reference

from vllm_cairn_nibble import METHOD


@torch.no_grad()
def rounded(checkpoint):
    """In each group of 32 weights, the largest sets the step between 15 levels."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            for group in layer.weight.view(-1, 32):
                step = group.abs().max() / 7
                group.copy_((group / step).round() * step)
    return Reference(model)


def test_it_matches_the_rounded_model(tmp_path):
    checkpoint = tiny_checkpoint(tmp_path, "llama", intermediate_size=128, attention_bias=True)
    reference = rounded(checkpoint)
    counters = check_architecture(checkpoint, reference, quantization=METHOD)
    assert "int4_linear" in counters["kernels"]

    # An engine that kept its floats could not have passed.
    gap = reference.logprobs([1, 2, 3]) - Reference(checkpoint).logprobs([1, 2, 3])
    assert gap.abs().max() > 10 * TOLERANCE


def test_a_layer_that_is_not_whole_groups_is_refused(tmp_path):
    checkpoint = tiny_checkpoint(tmp_path, "llama", intermediate_size=104)
    assert "down_proj has 104 inputs" in refusal(checkpoint, quantization=METHOD)
