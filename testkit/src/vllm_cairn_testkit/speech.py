"""Speech from espeak-ng, and what transformers' Whisper hears in it."""

import io
import subprocess
import wave
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
import transformers

__all__: list[str] = []

RATE = 16_000
SENTENCES = (
    "The train to the coast leaves at seven in the morning, and it is never late.",
    "We walked along the river until the sun went down behind the old stone bridge.",
    "Please remember to close the windows before you leave the house this evening.",
    "My brother bought three apples, a loaf of bread and a bottle of milk at the market.",
    "The children were playing in the garden when the rain began to fall.",
    "A good teacher listens to every question and takes the time to answer it.",
    "After dinner we sat by the fire and talked about the summer that had passed.",
    "The library opens again on Monday, so you can return the books next week.",
    "Nobody knew how the small brown dog had found its way back home.",
    "If the weather is fine tomorrow, we will take the boat across the lake.",
)


def spoken(text: str, voice: str = "en-us") -> np.ndarray:
    """int16 samples at `RATE`."""
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", "160", text]
    samples, rate = soundfile.read(io.BytesIO(subprocess.check_output(command)), dtype="int16")
    resampled: np.ndarray = soxr.resample(samples / 1.0, rate, RATE)
    return resampled.clip(-(2**15), 2**15 - 1).astype(np.int16)


def as_file(samples: np.ndarray) -> tuple[str, bytes]:
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return "speech.wav", content.getvalue()


class Transcriber:
    """Greedy. As in vLLM, the checkpoint's lists of tokens to suppress are not applied."""

    def __init__(self, name: str, dtype: torch.dtype = torch.float32) -> None:
        classes: Any = transformers
        self._model = classes.WhisperForConditionalGeneration.from_pretrained(name, dtype=dtype)
        self._processor = classes.WhisperProcessor.from_pretrained(name)
        config = self._model.generation_config
        config.suppress_tokens = config.begin_suppress_tokens = None

    def __call__(
        self, pieces: list[np.ndarray], language: str = "en", task: str = "transcribe"
    ) -> list[str]:
        """The texts of int16 pieces of up to 30 s, which run as one batch."""
        sounds = [piece.astype(np.float32) / 2**15 for piece in pieces]
        given = self._processor(sounds, sampling_rate=RATE, return_tensors="pt")
        features = given.input_features.to(self._model.dtype)
        tokens = self._model.generate(features, language=language, task=task)
        return list(self._processor.batch_decode(tokens, skip_special_tokens=True))
