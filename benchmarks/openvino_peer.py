"""Serve an exported model with OpenVINO GenAI's continuous batching, as far as compare.py needs.

Run it in an environment of its own, with openvino-genai and without openvino-telemetry.
"""

import argparse
import importlib.util
import itertools
import json
import queue
import threading
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

_arrivals: queue.SimpleQueue[tuple[dict[str, Any], Future[int]]] = queue.SimpleQueue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self._reply({"data": [{"id": "openvino"}]})

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        _arrivals.put((body, made := Future[int]()))
        self._reply({"usage": {"completion_tokens": made.result()}})

    def _reply(self, body: object) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 256


def generate_forever(folder: str) -> None:
    import numpy as np
    import openvino
    import openvino_genai as genai

    scheduling = genai.SchedulerConfig()
    scheduling.cache_size, scheduling.enable_prefix_caching = 1, True
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU")
    running: list[tuple[Any, Future[int]]] = []
    numbers = itertools.count()
    while True:
        while not (running and _arrivals.empty()):
            body, made = _arrivals.get()
            config = genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True)
            prompt = openvino.Tensor(np.array([body["prompt"]], np.int64))
            running.append((pipeline.add_request(next(numbers), prompt, config), made))
        pipeline.step()
        for handle, made in running:
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                made.set_result(len(handle.read_all()[0].generated_ids))
        running = [each for each in running if not each[1].done()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="from optimum-cli export openvino")
    parser.add_argument("--port", type=int, default=8102)
    options = parser.parse_args()
    if importlib.util.find_spec("openvino_telemetry"):
        parser.error("OpenVINO would report its use. Uninstall openvino-telemetry.")
    server = Server(("127.0.0.1", options.port), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    generate_forever(options.folder)


if __name__ == "__main__":
    main()
