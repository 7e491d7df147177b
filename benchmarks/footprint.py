"""Time a server's start, and read its worker's peak memory once a 1 GiB KV cache has filled."""

import argparse
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from openai import OpenAI

from vllm_cairn_testkit.servers import server

_PROMPT = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model

    with tempfile.TemporaryDirectory() as cache:
        for start in ("first start (vLLM's cache is empty)", "later start"):
            began = time.perf_counter()
            with server(model, environment={"VLLM_CACHE_ROOT": cache}) as running:
                running.wait_until_ready()
                print(f"{start}: ready in {time.perf_counter() - began:.1f} s", flush=True)

    with server(model, "--kv-cache-memory-bytes", str(1 << 30)) as running:
        running.wait_until_ready()
        capacity = re.findall(r"KV cache size: ([\d,]+) tokens", running.output())[0]
        client = OpenAI(base_url=f"{running.url}/v1", api_key="none", timeout=3600)

        def complete(_: int) -> None:
            prompt = random.choices(range(1000, 20000), k=_PROMPT)
            client.completions.create(model=model, prompt=prompt, max_tokens=4)

        with ThreadPoolExecutor(16) as clients:
            list(clients.map(complete, range(int(capacity.replace(",", "")) // _PROMPT + 1)))
        children = psutil.Process(running.process.pid).children(recursive=True)
        worker = max(children, key=lambda child: child.memory_info().rss)
        peak = re.findall(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{worker.pid}/status").read_text())[0]
        print(f"peak of {worker.name()}, after {capacity} tokens: {int(peak) / 2**20:.2f} GiB")


if __name__ == "__main__":
    main()
