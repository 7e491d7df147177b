"""Time a running Whisper server against transformers in this process, in turns. Needs espeak-ng."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from openai import OpenAI

from vllm_cairn_testkit.speech import RATE, SENTENCES, Transcriber, as_file, spoken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--rounds", type=int, default=5, help="after one that is not counted")
    parser.add_argument("--dtype", nargs="+", default=["float32"], help="of transformers")
    options = parser.parse_args()

    client = OpenAI(base_url=f"{options.url}/v1", api_key="none")
    name = client.models.list().data[0].id

    def transcribe(clip: np.ndarray) -> str:
        create = client.audio.transcriptions.create
        return create(model=name, file=as_file(clip), language="en", temperature=0).text

    peers = {dtype: Transcriber(name, getattr(torch, dtype)) for dtype in options.dtype}
    runners = {"served": lambda clips: list(ThreadPoolExecutor(len(clips)).map(transcribe, clips))}
    long_clips = [spoken(" ".join(SENTENCES[first : first + 5])) for first in (0, 2, 3, 5)]
    workloads = {
        "One sentence": [spoken(SENTENCES[0])],
        "Five sentences": long_clips[:1],
        "Four such files at once": long_clips,
    }
    for title, clips in workloads.items():
        seconds: dict[str, list[float]] = {}
        texts = {}
        for _ in range(options.rounds + 1):
            for who, run in (runners | peers).items():
                time.sleep(0.2)  # The other's threads spin for a while.
                started = time.perf_counter()
                texts[who] = [text.strip() for text in run(clips)]
                seconds.setdefault(who, []).append(time.perf_counter() - started)
        ours = statistics.median(seconds["served"][1:])
        print(f"{title}, {sum(map(len, clips)) / RATE:.1f} s of speech: served in {ours:.3f} s.")
        for dtype in peers:
            theirs = statistics.median(seconds[dtype][1:])
            same = sum(a == b for a, b in zip(texts["served"], texts[dtype], strict=True))
            print(
                f"  transformers in {dtype}: {theirs:.3f} s, ratio {theirs / ours:.2f}, "
                f"{same} of {len(clips)} texts the same."
            )


if __name__ == "__main__":
    main()
