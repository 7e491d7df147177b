"""The real whisper-tiny through a server, against transformers. It needs espeak-ng."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from vllm.config import SpeechToTextConfig
from vllm.multimodal.audio import split_audio

from vllm_cairn_testkit.servers import server
from vllm_cairn_testkit.speech import RATE, SENTENCES, Transcriber, as_file, spoken

MODEL = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def audio():
    with server(MODEL, "--dtype", "float32") as started:
        started.wait_until_ready()
        with openai.OpenAI(base_url=f"{started.url}/v1", api_key="none", max_retries=0) as client:
            yield client.audio


@pytest.fixture(scope="module")
def oracle():
    return Transcriber(MODEL)


def transcribe(audio, file, **given):
    return audio.transcriptions.create(model=MODEL, file=file, temperature=0, **given)


def test_sentences_side_by_side(audio, oracle):
    clips = [spoken(sentence) for sentence in SENTENCES]
    with ThreadPoolExecutor(len(clips)) as pool:
        replies = pool.map(lambda clip: transcribe(audio, as_file(clip), language="en"), clips)
        texts = [reply.text for reply in replies]
    assert texts == oracle(clips)
    assert "before you leave the house" in texts[2]


def test_a_long_file_matches_on_the_same_pieces(audio, oracle):
    clip, config = spoken(" ".join(SENTENCES)), SpeechToTextConfig()
    limits = config.max_audio_clip_s, config.overlap_chunk_second
    pieces = split_audio(clip / 2**15, RATE, *limits, config.min_energy_split_window_size)
    assert len(clip) > 30 * RATE
    expected = oracle([(piece * 2**15).astype(np.int16) for piece in pieces])
    assert (
        transcribe(audio, as_file(clip), language="en").text.split() == " ".join(expected).split()
    )


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client says so of translations.
def test_detection_streaming_timestamps_and_translation(audio, oracle):
    file, (expected,) = as_file(clip := spoken(SENTENCES[4])), oracle([spoken(SENTENCES[4])])
    verbose = transcribe(audio, file, response_format="verbose_json")
    assert verbose.language == "en"
    assert abs(verbose.segments[-1].end - len(clip) / RATE) < 1
    chunks = transcribe(audio, file, language="en", stream=True)
    assert "".join(chunk.choices[0]["delta"]["content"] for chunk in chunks) == expected

    german = spoken("Guten Morgen. Das Wetter ist heute sehr gut.", "de")
    given = {"temperature": 0, "extra_body": {"language": "de"}}
    reply = audio.translations.create(model=MODEL, file=as_file(german), **given)
    assert [reply.text] == oracle([german], "de", "translate") != oracle([german], "de")


def test_a_corrupt_or_empty_file_is_refused_alone(audio, oracle):
    good = as_file(clip := spoken(SENTENCES[1]))
    bad = [b"", b"RIFF" + bytes(range(256)) * 9, good[1][:30], as_file(clip[:0])[1]]

    def status(content):
        try:
            return transcribe(audio, ("speech.wav", content), language="en").text
        except openai.APIStatusError as error:
            return error.status_code

    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(status, [good[1], *bad, good[1]]))
    assert answers == [*oracle([clip]), *[400] * len(bad), *oracle([clip])]
