"""Imports vLLM once, and answers each line of JSON on its input from a fork.

Start it with a CAIRN_PLUGINS that names the device alone, so that no fork inherits another plugin.
"""

import importlib
import json
import os
import pkgutil
import sys
import traceback

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # vLLM logs there.

from vllm import SamplingParams  # noqa: E402

from vllm_cairn import StartupError, startup  # noqa: E402
from vllm_cairn_testkit.engines import engine, generate  # noqa: E402

PROMPT = [5, 6, 7, 8] * 5
# The planner requires a device only in the extra for its card.
NEEDS_AN_EXTRA = {
    "vllm_cairn_cpu": "vllm_cairn_planner._cards.cpu",
    "vllm_cairn_ascend": "vllm_cairn_planner._cards.ascend",
    "vllm_cairn_ascend_emulator": "vllm_cairn_planner._cards.ascend",
    "vllm_cairn_check": "vllm_cairn_planner._cards.ascend",
}


def run(job):
    try:
        with engine(**job) as llm:
            if job.get("runner") == "pooling":
                return llm.embed({"prompt_token_ids": PROMPT}, use_tqdm=False)[0].outputs.embedding
            params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)
            return generate(llm, [PROMPT], params)[0].outputs[0].token_ids
    except StartupError as refusal:
        return str(refusal)


def answer(selection, absent, jobs):
    os.environ["CAIRN_PLUGINS"] = selection
    importlib.invalidate_caches()
    startup._compose.cache_clear()
    if absent:
        assert absent not in sys.modules
        assert not importlib.util.find_spec(absent)
    try:
        plugins = startup.compose().selection.plugins
    except StartupError as refusal:
        return str(refusal)
    results = {name: run(job) for name, job in jobs.items()}
    # Plugins import most of their modules late. Those of Ascend need torch_npu.
    for plugin in (each for each in plugins if not each.name.startswith("ascend")):
        package = plugin.entry_point.load()
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if module.name != NEEDS_AN_EXTRA.get(absent):
                importlib.import_module(module.name)
    return results


for line in sys.stdin:
    # Ascend does not survive a fork, so there the process itself answers, once.
    if os.environ["CAIRN_DEVICE"] != "cpu" or not os.fork():
        try:
            print(json.dumps(answer(**json.loads(line))), file=answers, flush=True)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if os.wait()[1]:
        print("null", file=answers, flush=True)
