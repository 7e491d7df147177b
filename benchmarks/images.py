"""Time a server's first token for a new image, against transformers in this process.

The two take turns. Each round has another image, so that no cache can help.
"""

import argparse
import base64
import io
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from openai import OpenAI
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

_QUESTION = {"type": "text", "text": "What is in this picture?"}


def picture(size: tuple[int, int]) -> bytes:
    """A JPEG of smooth random colours."""
    coarse = np.random.default_rng().integers(256, size=(6, 8, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(
        file := io.BytesIO(), "JPEG"
    )
    return file.getvalue()


def served(client: OpenAI, model: str, jpeg: bytes) -> int:
    """The number of tokens in the prompt."""
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    content: Any = [{"type": "image_url", "image_url": {"url": url}}, _QUESTION]
    reply: Any = client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": content}], max_tokens=1, temperature=0
    )
    return int(reply.usage.prompt_tokens)


def generated(model: Any, processor: Any, jpeg: bytes) -> int:
    """The same, from transformers."""
    content = [{"type": "image", "image": Image.open(io.BytesIO(jpeg))}, _QUESTION]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)
    return int(inputs["input_ids"].shape[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="as served")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--rounds", type=int, default=3, help="after one that is not counted")
    parser.add_argument("--size", type=int, nargs=2, default=(640, 480), metavar="PIXELS")
    parser.add_argument("--dtype", nargs="*", default=["bfloat16", "float32"], help="the peer's")
    options = parser.parse_args()

    client = OpenAI(base_url=f"{options.url}/v1", api_key="none", timeout=900)
    sides: dict[str, Callable[[bytes], int]] = {"served": partial(served, client, options.model)}
    for dtype in options.dtype:
        model = AutoModelForImageTextToText.from_pretrained(
            options.model, dtype=getattr(torch, dtype)
        )
        processor = AutoProcessor.from_pretrained(options.model)
        sides[f"transformers in {dtype}"] = partial(generated, model, processor)

    seconds: dict[str, list[float]] = {name: [] for name in sides}
    tokens = {}
    for _ in range(1 + options.rounds):
        jpeg = picture(tuple(options.size))
        for name, answer in sides.items():
            started = time.perf_counter()
            tokens[name] = answer(jpeg)
            seconds[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(each[1:]) for name, each in seconds.items()}
    print("| From | Prompt tokens | Seconds | Against served |\n" + "|---" * 4 + "|")
    for name, median in medians.items():
        print(f"| {name} | {tokens[name]} | {median:.2f} | {median / medians['served']:.2f} |")


if __name__ == "__main__":
    main()
