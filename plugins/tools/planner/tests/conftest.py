import json
import os
import pickle
import subprocess
import sys

import pytest

import vllm_cairn_ascend_emulator

# For the real starts. vLLM chooses its platform once, as it is imported.
os.environ["CAIRN_DEVICE"] = "ascend-emulator"
os.environ["CAIRN_EMULATOR_STRICT"] = "1"
vllm_cairn_ascend_emulator.install()

_PLANNER = """
import pickle, sys
from vllm_cairn_planner import layouts, planning
answers = open(int(sys.argv[1]), "wb", buffering=0)
while True:
    name, arguments = pickle.load(sys.stdin.buffer)
    pickle.dump(getattr(layouts, name, planning.plan)(*arguments), answers)
"""


@pytest.fixture(scope="session")
def planner():
    """Calls `plan` or a function of `layouts`, in one process that has never run an engine."""
    reading, writing = os.pipe()
    command = [sys.executable, "-c", _PLANNER, str(writing)]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[writing]) as process,
        os.fdopen(reading, "rb") as answers,
    ):
        os.close(writing)

        def call(name, *arguments):
            pickle.dump((name, arguments), process.stdin)
            process.stdin.flush()
            return pickle.load(answers)

        yield call
        process.kill()


@pytest.fixture(scope="session")
def plan(planner):
    from vllm_cairn_planner.results import Launch

    def make(*words, card="a3", **rest):
        words = [json.dumps(word) if isinstance(word, dict) else str(word) for word in words]
        return planner("plan", Launch(words, card, **rest))

    return make


@pytest.fixture(scope="session")
def folder_with(tmp_path_factory):
    """A model that has nothing but this config.json."""

    def make(config):
        folder = tmp_path_factory.mktemp("model")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return make


@pytest.fixture(scope="session")
def shallow(folder_with):
    """Two layers of Qwen3-8B."""
    return folder_with(
        {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "dtype": "bfloat16"}
        | {"num_hidden_layers": 2, "intermediate_size": 12288, "num_key_value_heads": 8}
    )
