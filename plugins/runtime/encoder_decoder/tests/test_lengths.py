"""Encoder outputs that differ in length: a tiny Cohere Transcribe against transformers."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from vllm_cairn.checks import randomized
from vllm_cairn_testkit.checkpoints import byte_tokenizer
from vllm_cairn_testkit.engines import engine, statistics
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.whisper import RATE, sound

# The publisher's config.json, which vLLM reads, has its sizes under other keys than transformers'.
PUBLISHED = {
    "decoder_start_token_id": 4,
    "max_audio_clip_s": 15,
    "head": {"num_classes": 257, "hidden_size": 128},
    "preprocessor": {"sample_rate": RATE, "features": 32, "window_stride": 0.01, "dither": 0},
    "transf_decoder": {
        "config_dict": {
            **{"hidden_size": 128, "inner_size": 96, "hidden_act": "relu", "num_layers": 2},
            **{"num_attention_heads": 2, "max_sequence_length": 1024},
        }
    },
    "encoder": {
        **{"feat_in": 32, "feat_out": -1, "n_layers": 1, "d_model": 32, "n_heads": 2},
        **{"subsampling": "dw_striding", "subsampling_factor": 8, "subsampling_conv_channels": 8},
        **{"self_attention_model": "rel_pos", "att_context_size": [-1, -1], "xscaling": False},
        **{"pos_emb_max_len": 5000, "ff_expansion_factor": 4, "untie_biases": True},
        **{"conv_kernel_size": 9, "conv_norm_type": "batch_norm", "conv_context_size": None},
        "causal_downsampling": False,
    },
}


def tiny_cohere(folder):
    both = {"num_attention_heads": 2}
    encoder = {"hidden_size": 32, "num_hidden_layers": 1, "intermediate_size": 128, **both}
    encoder |= {"num_mel_bins": 32, "subsampling_conv_channels": 8}
    sizes = {"vocab_size": 257, "hidden_size": 128, "num_hidden_layers": 2, "intermediate_size": 96}
    config = transformers.CohereAsrConfig(encoder_config=encoder, **sizes, **both, **PUBLISHED)
    torch.manual_seed(0)
    model = randomized(transformers.CohereAsrForConditionalGeneration(config)).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv1d | torch.nn.Conv2d):
            layer.weight.data /= layer.weight.shape[1] ** 0.5 * 1.5
    model.save_pretrained(folder)
    tensors = load_file(file := folder / "model.safetensors")
    save_file({name.removeprefix("model."): each for name, each in tensors.items()}, file)
    byte_tokenizer().save_pretrained(folder)
    return model


class Hearing(Reference):
    def __init__(self, model, features):
        super().__init__(model)
        self._features = features

    @torch.inference_mode()
    def logits(self, tokens):
        return self.module(self._features, decoder_input_ids=torch.tensor([tokens])).logits[0]


@pytest.mark.slow
@pytest.mark.host
def test_sounds_of_many_lengths_in_one_batch(tmp_path):
    model, features = tiny_cohere(tmp_path), []

    def note(_, arguments, named):
        """The spectrogram is vLLM's own work."""
        features.append(arguments[0][:, :, : int(named["length"])].mT.clone())

    sounds = [sound(n).repeat(times) for n, times in enumerate((1, 14, 4))]
    prompts = [
        {"prompt_token_ids": [4, 9], "multi_modal_data": {"audio": (s, RATE)}} for s in sounds
    ]
    params = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=3, seed=0)
    with engine(str(tmp_path), **arguments_for("TP1")) as llm:
        llm.apply_model(
            lambda own: own.model.encoder.register_forward_pre_hook(note, with_kwargs=True)
        )
        outputs = llm.generate(prompts, params, use_tqdm=False)
        assert statistics(llm)["graph_replays"]
    for heard, output in zip(features, outputs, strict=True):
        assert Hearing(model, heard).worst_error([output]) < TOLERANCE
    assert Hearing(model, features[0]).worst_error(outputs[1:]) > 10 * TOLERANCE
