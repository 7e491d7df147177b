"""Hold the planner's estimates against a file of reference step times, in msmodeling's terms."""

import argparse
import json
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

from families import Families

from vllm_cairn_planner.planning import plans
from vllm_cairn_planner.results import Launch, Workload

_CARDS = {"A2_376T": "a2", "A2_313T": "a2-313t", "A2_280T": "a2-280t", "A3_752T": "a3"}
_CARDS["A3_560T"] = "a3-560t"


def launch_of(case: dict[str, Any], folder: Path, families: Families) -> Launch:
    engines, drafts = case["world_size"] // case["tp_size"], case.get("num_mtp_tokens", 0)
    requests, decodes = -(-case["num_queries"] // engines), case.get("decode", False)
    tokens = case["context_length"] if decodes else case["query_len"]
    flags = {
        "tensor-parallel-size": case["tp_size"],
        "data-parallel-size": engines,
        "data-parallel-size-local": 1,
        "max-model-len": tokens + 64,
        "max-num-seqs": requests,
        "max-num-batched-tokens": max(256, requests * case["query_len"]),
    }
    if drafts:
        spec = {"method": "mtp", "num_speculative_tokens": drafts}
        # The cases call any draft MTP, even for a model that has no such layer.
        if not re.search("nextn|mtp", (folder / "config.json").read_text("utf-8")):
            spec |= {"method": "eagle3", "model": str(families.draft("eagle3", folder))}
        flags["speculative-config"] = json.dumps(spec)
    words = [str(folder), "--no-enable-prefix-caching", *(f"--{k}={v}" for k, v in flags.items())]
    words += ["--enable-expert-parallel"] * (case["ep_size"] > 1)
    card = next(name for key, name in _CARDS.items() if key in case["device"])
    workload = Workload("decode" if decodes else "prefill", requests, tokens)
    return Launch(words, card, weights_of(case), workloads=[workload])


def weights_of(case: dict[str, Any]) -> str:
    if not (found := re.match(r"(W\d+A\d+)(_STATIC)?", case.get("quantize_linear_action", ""))):
        return "bf16"
    cache = "c8" * (case.get("quantize_attention_action") == "INT8")
    return found[1].lower() + cache + "-static" * bool(found[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--configs", type=Path, help="published ones; by default beside the file")
    options = parser.parse_args()
    cases = [json.loads(line) for line in options.file.read_text("utf-8-sig").splitlines() if line]
    errors = []
    with tempfile.TemporaryDirectory() as scratch:
        families = Families(options.configs or options.file.with_name("configs"), Path(scratch))
        models = ((case, families.model(case["model_id"].partition("/")[2])) for case in cases)
        launches = [(launch_of(case, m.folder, families), case) for case, m in models if m]
        print("| Model | Card | Step | Reference, ms | Estimate, ms | Error |\n" + "|---" * 6 + "|")
        for launch, plan in plans(launch for launch, _ in launches):
            case = next(case for each, case in launches if each is launch)
            (asked,), seconds = launch.workloads or (), case["seconds"]
            row = [case["model_id"].partition("/")[2], f"{case['world_size']} x {launch.card}"]
            row += [f"{asked.kind} {asked.requests}x{asked.tokens}", f"{1000 * seconds:.1f}"]
            if plan.steps:
                estimate = plan.steps[0].estimated_seconds
                errors.append(estimate / seconds - 1)
                row += [f"{1000 * estimate:.1f}", f"{errors[-1]:+.0%}"]
            else:
                row += ["", "refused"]
            print("|", " | ".join(row), "|", flush=True)
    print(f"\nThe median error of {len(errors)} is {statistics.median(map(abs, errors)):.0%}.")


if __name__ == "__main__":
    main()
