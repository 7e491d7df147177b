"""Send a bounded mixture of requests to a server on this host, with canaries among them.

It exits with status 1 after a wrong canary, a server error, or too much growth in memory.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import httpx
import psutil

Body = dict[str, Any]
_WORDS = [
    "the",
    "cairn",
    "marks",
    "a",
    "path",
    "over",
    "stone",
    "and",
    "moss",
    "where",
    "one",
    "or",
    "two",
    "walkers",
    "add",
    "more",
]
_OPENINGS = (
    "one two three four",
    "def add(a, b):",
    "The capital of France",
    "2, 4, 6, 8,",
    "Once upon",
)
_SCHEMAS = [
    {"choice": ["yes", "no"]},
    {"regex": "[0-9]{3}-[a-z]{2}"},
    {"json": {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}},
]
_SAMPLING: list[Body] = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9, "seed": 1},
    {"top_k": 20, "repetition_penalty": 1.2, "frequency_penalty": 0.5},
    {"logprobs": 3, "min_tokens": 1, "stop": ["and"]},
    {"n": 2, "bad_words": ["stone"]},
]
# Rounding differs between batches, so a canary ends before a choice that is closer than this.
_CLEAR_LEAD = 0.5
_WARM_UP, _MOST_GROWTH = 0.3, 0.05


class Soak:
    def __init__(self, client: httpx.AsyncClient, seed: int) -> None:
        self._client, self._luck = client, random.Random(seed)
        self._stems = [self._luck.choices(_WORDS, k=120) for _ in range(40)]
        self._canaries: list[tuple[Body, list[str]]] = []
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []

    async def learn_canaries(self) -> None:
        """From a server that has nothing else to do."""
        for prompt in *_OPENINGS, *(" ".join(stem[:30]) for stem in self._stems[:20]):
            body = {"prompt": prompt, "temperature": 0, "logprobs": 2, "ignore_eos": True}
            body["return_tokens_as_token_ids"] = True
            scores = (await self._ask(body | {"max_tokens": 12}))["logprobs"]
            best = (sorted(each.values())[-2:] for each in scores["top_logprobs"])
            sure = [first - second >= _CLEAR_LEAD for second, first in best]
            if count := [*sure, False].index(False):
                self._canaries.append((body | {"max_tokens": count}, scores["tokens"][:count]))
        if not self._canaries:
            sys.exit("The model is sure of no answer, so there can be no canary. Serve another.")

    async def one(self) -> None:
        luck = self._luck
        (kind,) = luck.choices(["plain", "schema", "disconnect", "canary"], [65, 10, 10, 15])
        words = luck.choice(self._stems)[: int(luck.paretovariate(1) * 4)]
        body = {"prompt": " ".join(words + luck.choices(_WORDS, k=2)), **luck.choice(_SAMPLING)}
        body["max_tokens"] = min(64, int(luck.paretovariate(1) * 4))
        try:
            if kind == "canary":
                body, expected = luck.choice(self._canaries)
                if (tokens := (await self._ask(body))["logprobs"]["tokens"]) != expected:
                    self.faults.append(f"A canary gave {tokens}, not {expected}: {body}")
            elif kind == "disconnect":
                await self._walk_away(body | {"max_tokens": 200, "stream": True})
            elif kind == "schema":
                await self._ask(body | {"structured_outputs": luck.choice(_SCHEMAS)})
            else:
                await self._ask(body)
        except httpx.HTTPError as error:
            self.faults.append(f"{error!r}: {json.dumps(body)}")
        self.counts[kind] += 1

    async def _ask(self, body: Body) -> Any:
        response = await self._client.post("/v1/completions", json=body)
        return response.raise_for_status().json()["choices"][0]

    async def _walk_away(self, body: Body) -> None:
        async with self._client.stream("POST", "/v1/completions", json=body) as response:
            patience = self._luck.randrange(4)
            async for _ in response.raise_for_status().aiter_lines():
                if (patience := patience - 1) < 0:
                    return


def memory_of(server: psutil.Process) -> int:
    total = 0
    for process in server, *server.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


async def run(options: argparse.Namespace) -> list[str]:
    server, deadline = psutil.Process(options.pid), time.monotonic() + 60 * options.minutes
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    url = f"http://127.0.0.1:{options.port}"
    async with httpx.AsyncClient(
        base_url=url, limits=limits, timeout=300, trust_env=False
    ) as client:
        soak, numbers, warm = Soak(client, options.seed), iter(range(options.requests)), []
        await soak.learn_canaries()

        async def work() -> None:
            for number in numbers:
                if time.monotonic() > deadline or len(soak.faults) > 20:
                    return
                if number == int(_WARM_UP * options.requests):
                    warm.append(memory_of(server))
                await soak.one()

        await asyncio.gather(*(work() for _ in range(options.concurrency)))
    print(f"{soak.counts.total()} requests: {dict(soak.counts)}")
    if soak.counts.total() < options.requests:
        return [*soak.faults, "It stopped early, for its faults or for --minutes."]
    growth = memory_of(server) / warm[0] - 1
    print(f"Memory: {warm[0] / 2**20:,.0f} MiB after the warm-up, and then {growth:+.1%}")
    return soak.faults + ["Memory grew too much."] * (growth >= _MOST_GROWTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pid", type=int, required=True, help="of `vllm serve`, for its memory")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.requests, options.concurrency) < 1:
        parser.error("--requests and --concurrency must be at least 1")
    try:
        faults = asyncio.run(run(options))
    except (httpx.HTTPError, psutil.Error) as error:
        faults = [f"The server cannot be reached: {error!r}. Check --port and --pid."]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
