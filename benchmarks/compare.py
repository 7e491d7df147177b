"""Time OpenAI-compatible servers side by side, against each other and this machine's limit.

The servers take turns, round by round, so that a noisy moment does not fall on one alone. Prompts
are fresh random token ids, which no prefix cache can help, except in long-decode. Ratios are to the
last server named.
"""

import argparse
import json
import os
import random
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from typing import Any

from limits import Machine, ModelCost


@dataclass(frozen=True)
class Workload:
    requests: int
    prompt: int
    output: int
    cached: bool = False
    """Whether the server has just read the prompt, so that only its decoding is timed."""

    @property
    def counted_tokens(self) -> int:
        """Output tokens, or prompt tokens if the workload is all prompt."""
        return self.requests * (self.output if self.output > 1 else self.prompt)


WORKLOADS = {
    "decode": Workload(1, 16, 128),
    "prefill": Workload(1, 1024, 1),
    "batch": Workload(16, 64, 64),
    "crowd": Workload(128, 16, 32),
    "long-prefill": Workload(1, 8000, 1),
    "long-decode": Workload(1, 8000, 128, cached=True),
}


class Server:
    def __init__(self, argument: str) -> None:
        self.name, _, address = argument.partition("=")
        if not address:
            raise argparse.ArgumentTypeError(f"'{argument}' is not NAME=PORT or NAME=URL")
        self._url = f"http://127.0.0.1:{address}" if address.isdigit() else address.rstrip("/")

    def seconds(self, workload: Workload) -> float:
        model = self._call("models")["data"][0]["id"]
        draws = random.Random(0 if workload.cached else None)
        bodies = [
            {
                "model": model,
                "prompt": draws.choices(range(1000, 20000), k=workload.prompt),
                "max_tokens": workload.output,
                "temperature": 0,
                "ignore_eos": True,
            }
            for _ in range(workload.requests)
        ]
        for body in bodies if workload.cached else ():
            self._call("completions", body | {"max_tokens": 1})
        with ThreadPoolExecutor(workload.requests) as clients:
            started = time.perf_counter()
            replies = list(clients.map(lambda body: self._call("completions", body), bodies))
            elapsed = time.perf_counter() - started
        for reply in replies:
            if (made := reply["usage"]["completion_tokens"]) != workload.output:
                sys.exit(f"{self.name} made {made} of {workload.output} tokens: no fair timing.")
        return elapsed

    def _call(self, route: str, body: object = None) -> Any:
        request = urllib.request.Request(
            f"{self._url}/v1/{route}",
            None if body is None else json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        try:
            with urllib.request.urlopen(request, timeout=900) as reply:
                return json.load(reply)
        except OSError as error:
            sys.exit(f"{self.name} did not answer at {request.full_url}: {error}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", type=Server, metavar="NAME=PORT|URL")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="as served")
    parser.add_argument("--rounds", type=int, default=5, help="after a warm-up")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:3])
    parser.add_argument("--bits", type=int, choices=(4, 8, 16), default=16, help="for the limit")
    options = parser.parse_args()

    model = ModelCost.of(options.model, options.bits)
    machine = Machine.measure(options.threads, model.weight_bytes)
    print(
        f"{options.threads} threads read {machine.bytes_per_second / 1e9:.1f} GB/s, and make "
        f"{machine.float_operations / 1e9:.0f} G operations a second on floats "
        f"or {machine.int8_operations / 1e9:.0f} G on int8.\n"
    )
    print("| Workload | Server | Tokens/s | Range | Ratio | Share of limit |\n" + "|---" * 6 + "|")
    for name in options.only:
        workload = WORKLOADS[name]
        for server in options.servers:
            server.seconds(replace(workload, prompt=min(workload.prompt, 512), cached=False))
        rounds = [[s.seconds(workload) for s in options.servers] for _ in range(options.rounds)]
        timings = list(zip(*rounds, strict=True))
        least = machine.least_seconds(model, *astuple(workload))
        tokens, baseline = workload.counted_tokens, statistics.median(timings[-1])
        for server, seconds in zip(options.servers, timings, strict=True):
            median = statistics.median(seconds)
            print(
                f"| {name} | {server.name} | {tokens / median:.1f} "
                f"| {tokens / max(seconds):.0f} to {tokens / min(seconds):.0f} "
                f"| {baseline / median:.2f} | {least / median:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
