"""Time a running server's embeddings against sentence-transformers in this process, in turns."""

import argparse
import statistics
import time
from pydoc_data.topics import topics

import numpy as np
from openai import OpenAI
from sentence_transformers import SentenceTransformer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--texts", type=int, default=256, help="paragraphs in each round")
    parser.add_argument("--rounds", type=int, default=5, help="after one that is not counted")
    options = parser.parse_args()

    client = OpenAI(base_url=f"{options.url}/v1", api_key="none")
    name = client.models.list().data[0].id
    peer = SentenceTransformer(name, device="cpu")
    paragraphs = (" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
    texts = [text for text in paragraphs if 40 < len(text) < 600][: options.texts]

    ours, theirs = [], []
    for _ in range(options.rounds + 1):
        started = time.perf_counter()
        reply = client.embeddings.create(model=name, input=texts)
        ours.append(time.perf_counter() - started)
        started = time.perf_counter()
        expected = peer.encode(texts, normalize_embeddings=True)
        theirs.append(time.perf_counter() - started)
        time.sleep(0.5)  # Its threads spin for a while.
    cosines = (np.array([each.embedding for each in reply.data]) * expected).sum(1)
    served, plain = (len(texts) / statistics.median(seconds[1:]) for seconds in (ours, theirs))
    print(f"{len(texts)} texts of {reply.usage.prompt_tokens / len(texts):.0f} tokens on average.")
    print(f"Texts a second: {served:.1f} served, {plain:.1f} by sentence-transformers.")
    print(f"Ratio {served / plain:.2f}; least cosine {cosines.min():.7f}.")


if __name__ == "__main__":
    main()
