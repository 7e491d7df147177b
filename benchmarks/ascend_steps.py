"""Plan the steps of ten models on Ascend, and print the table of docs/performance.md."""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
from families import Families

from vllm_cairn_planner.planning import plans
from vllm_cairn_planner.results import GB, Launch, Plan, Workload

# By checkpoint: the tensor- and data-parallel sizes, and other flags. They fit on either card.
MODELS: dict[str, tuple[int, int, str]] = {
    "Qwen3-32B": (2, 1, ""),
    "Qwen3-30B-A3B": (2, 1, ""),
    "Qwen3.5-35B-A3B": (2, 1, ""),
    "DeepSeek-V3": (8, 4, "--enable-expert-parallel"),
    "DeepSeek-V3.2": (8, 4, "--enable-expert-parallel"),
    "DeepSeek-V4-Flash": (8, 1, "--enable-expert-parallel"),
    "GLM-5": (8, 8, "--enable-expert-parallel"),
    "Kimi-K3": (8, 8, "--enable-expert-parallel --max-model-len 131072"),
    "Mamba-Codestral-7B": (1, 1, ""),
    "gpt-oss-120b": (2, 1, ""),
}
WORKLOADS = [
    *(Workload("decode", requests, 4096) for requests in (1, 32)),
    *(Workload("prefill", requests, 1024 // requests) for requests in (1, 8)),
]
_COLUMNS = (
    *("Model", "Cards", "Portable", "Launches a layer, decode", "Prefill"),
    *("GB moved", "Of the least", "With states", "Replays", "Exchanges", "Waits", "Host, ms"),
)


def cut(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """The first layers, of which only one is dense where the others have experts."""
    if "text_config" in config:
        return config | {"text_config": cut(config["text_config"], layers)}
    config = config | {"num_hidden_layers": layers}
    if config.get("first_k_dense_replace"):
        config["first_k_dense_replace"] = 1
    if linear := config.get("linear_attn_config"):
        kinds = "kda_layers", "full_attn_layers"
        kept = {kind: [number for number in linear[kind] if number <= layers] for kind in kinds}
        config["linear_attn_config"] = linear | kept
    return config


def launches(options: argparse.Namespace, families: Families) -> Iterator[tuple[str, Launch]]:
    for name, (tp, dp, flags) in MODELS.items():
        if not re.search(options.only, name, re.IGNORECASE):
            continue
        model = families.model(name)
        assert model
        folder = model.folder
        if options.layers:
            config = json.loads((folder / "config.json").read_bytes())
            folder = families.save(cut(config, options.layers))
        words = [str(folder), f"--tensor-parallel-size={tp}", *flags.split(), *options.flags]
        words += [f"--data-parallel-size={dp}", "--data-parallel-size-local=1"] * (dp > 1)
        for card in options.cards:
            yield name, Launch(words, card, options.weights, {}, WORKLOADS, bool(options.json))


def row(name: str, plan: Plan) -> list[str]:
    """A cell has one figure for one request and one for several, unless those are the same."""
    if not plan.steps:
        return [name, plan.card.upper(), " ".join(plan.refusals)]
    decode, prefill = plan.steps[:2], plan.steps[2:]
    cells = [
        [f"{each.launches_per_layer:,.1f}" for each in decode],
        [f"{each.launches_per_layer:,.1f}" for each in prefill],
        [f"{each.memory_bytes / GB:,.1f}" for each in decode],
        [f"{each.memory_bytes / each.least_bytes:.2f}" for each in decode],
        [
            f"{s.memory_bytes / (s.least_bytes + s.state_bytes):.2f}"
            for s in decode
            if s.state_bytes
        ],
        [str(each.graph_replays) for each in decode],
        [str(each.exchanges) for each in decode],
        [str(each.host_waits) for each in decode],
        [f"{1000 * (each.host_seconds or 0):.1f}" for each in decode],
    ]
    cards = f"{plan.cards} {plan.card.upper()}" + ", which it does not fit" * (not plan.starts)
    return [name, cards, str(len(plan.portable)), *(", ".join(dict.fromkeys(c)) for c in cells)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("configs", nargs="?", type=Path, help="a folder of published ones")
    parser.add_argument("--only", default="", help="a pattern for the models to plan")
    parser.add_argument("--cards", nargs="+", default=["a2", "a3"])
    parser.add_argument("--layers", type=int, help="plan only so many")
    parser.add_argument("--weights", help="a format in place of each checkpoint's own")
    parser.add_argument("--flags", type=str.split, default=[], help="more of vllm serve's")
    parser.add_argument("--json", type=Path, help="keep each plan here as a line, with profiles")
    options = parser.parse_args()
    rows = {}
    with tempfile.TemporaryDirectory() as scratch:
        wanted = list(launches(options, Families(options.configs or Path(scratch), Path(scratch))))
        kept = (options.json or Path(scratch, "plans")).open("w")
        for launch, plan in plans(launch for _, launch in wanted):
            number = next(n for n, (_, each) in enumerate(wanted) if each is launch)
            rows[number] = "| " + " | ".join(row(name := wanted[number][0], plan)) + " |"
            print(rows[number], *plan.portable, file=sys.stderr)
            print(json.dumps({"model": name, **attrs.asdict(plan)}), file=kept, flush=True)
        kept.close()
    print("|", " | ".join(_COLUMNS), "|\n" + "|---" * len(_COLUMNS) + "|")
    print(*(rows[number] for number in sorted(rows)), sep="\n")


if __name__ == "__main__":
    main()
