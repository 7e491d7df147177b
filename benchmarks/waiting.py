"""Time a short request that reaches a running server just after a long prompt, and that prompt."""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import httpx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--tokens", type=int, default=8000, help="of the long prompt")
    parser.add_argument("--delay", type=float, default=0.3, help="seconds between the two")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    client = httpx.Client(base_url=options.url, timeout=None)

    def first_token(length: int) -> float:
        prompt, started = random.choices(range(100, 200), k=length), time.perf_counter()
        client.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1}).raise_for_status()
        return time.perf_counter() - started

    first_token(16)
    alone, short = [], []
    with ThreadPoolExecutor() as pool:
        for _ in range(options.rounds):
            alone.append(first_token(options.tokens))
            ahead = pool.submit(first_token, options.tokens)
            time.sleep(options.delay)
            short.append(first_token(16))
            ahead.result()
    long, wait = statistics.median(alone), statistics.median(short)
    print(f"The long prompt takes {long:.1f} s alone.")
    print(f"A short one behind it takes {wait:.1f} s, which is {wait / long:.0%} of that.")


if __name__ == "__main__":
    main()
