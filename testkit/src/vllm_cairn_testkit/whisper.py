"""A tiny Whisper that hears one second, and transformers as its oracle."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from vllm_cairn.checks import randomized
from vllm_cairn_testkit.reference import Reference

__all__: list[str] = []

RATE = 16_000
START = 257
_SPECIAL = "startoftranscript", "en", "translate", "transcribe", "startofprev", "notimestamps"


def tiny_whisper(folder: Path) -> str:
    """Its heads have the published width. The encoder gives 50 rows, which end within a block."""
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 96}
    config: dict[str, Any] = {f"{s}coder_{k}": n for s in ("en", "de") for k, n in sizes.items()}
    config |= {"d_model": 128, "max_source_positions": 50, "max_target_positions": 256}
    config |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 256)
    config |= {"vocab_size": START + len(_SPECIAL), "decoder_start_token_id": START}
    classes: Any = transformers
    made = classes.WhisperConfig(**config, begin_suppress_tokens=None)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = randomized(classes.WhisperForConditionalGeneration(made))
    for convolution in model.model.encoder.conv1, model.model.encoder.conv2:
        convolution.weight.data /= convolution.in_channels**0.5
    model.save_pretrained(folder)

    symbols = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = classes.WhisperTokenizer(vocab={s: n for n, s in enumerate(symbols)}, merges=[])
    tokenizer.add_tokens([f"<|{name}|>" for name in _SPECIAL], special_tokens=True)
    extractor = classes.WhisperFeatureExtractor(chunk_length=1)
    classes.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    return str(folder)


def sound(seed: int) -> np.ndarray:
    """Up to a second of tones."""
    random = np.random.default_rng(seed)
    pitches = random.uniform(100, 7000, 10).repeat(random.integers(600, RATE // 10))
    samples: np.ndarray = np.sin(2 * np.pi * pitches.cumsum() / RATE).astype(np.float32)
    return samples


def request(samples: np.ndarray, tokens: Sequence[int]) -> dict[str, Any]:
    heard = {"prompt": "", "multi_modal_data": {"audio": (samples, RATE)}}
    return {"encoder_prompt": heard, "decoder_prompt": {"prompt_token_ids": [START, *tokens]}}


class Listener(Reference):
    """The oracle for the text of one sound."""

    def __init__(self, path: str, samples: np.ndarray) -> None:
        classes: Any = transformers
        whisper = classes.WhisperForConditionalGeneration
        super().__init__(whisper.from_pretrained(path, attn_implementation="eager"))
        extract = classes.WhisperFeatureExtractor.from_pretrained(path)
        self._features = extract(samples, sampling_rate=RATE, return_tensors="pt").input_features

    @torch.inference_mode()
    def logits(self, tokens: Sequence[int]) -> torch.Tensor:
        output = self.module(self._features, decoder_input_ids=torch.tensor([tokens]))
        logits: torch.Tensor = output.logits[0]
        return logits
