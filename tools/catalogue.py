"""Write core's catalogue from the workspace's plugins. With --check, fail if it is not current.

Core knows no plugin. From this file it learns only which package to suggest for something that is
missing, and which of vLLM's settings have no effect.
"""

import argparse
import json
import sys
import tomllib
from pathlib import Path
from typing import Any

import attrs

from vllm_cairn import startup
from vllm_cairn_devtools._upstream_fields import VARIABLES, classified

ROOT = Path(__file__).parents[1]
FILE = ROOT / "core/src/vllm_cairn/_compose/catalogue.json"

_NAMES: dict[str, Any] = {
    # A provider of variants is known by those. What a flag asks for is a feature.
    "attention": lambda makers: [
        name
        for kind, maker in makers.items()
        for name in getattr(maker, "supports", None) or [kind]
        if name != "kv_cache_dtype"
    ],
    "caches": lambda kinds: [each.__name__ for each in kinds],
    "commands": lambda commands: [each.name for each in commands],
    "connectors": list,
    "devices": lambda offers: [each.name for each in offers],
    "drafters": list,
    "features": list,
    "models": list,
    "options": lambda classes: [field.name for each in classes for field in attrs.fields(each)],
    "quantizations": list,
}
# Only a running worker can be asked for these.
_CALLS = dict.fromkeys(["reload_weights", "sleep"], "vllm-cairn-sleep")
# The reader of descriptions is of no use without a scheme, which brings it along.
_BROUGHT_BY = {"vllm-cairn-checkpoints": "vllm-cairn-w8a8"}
# Where a configuration's class lies in `VllmConfig`, if it is not under its module's name.
_PATHS = {"multimodal": "model_config.multimodal_config"}


def catalogue() -> dict[str, Any]:
    projects = (tomllib.loads(f.read_text()) for f in ROOT.glob("plugins/*/*/pyproject.toml"))
    ours = {name for each in projects for name in each["project"]["entry-points"]["vllm_cairn"]}
    plugins, table = startup.compose(",".join(sorted(ours))), {"calls": _CALLS}
    for section, names in _NAMES.items():
        answers = (each for each in plugins.call(f"cairn_{section}") if each[0] != "vllm-cairn")
        table[section] = {n: _BROUGHT_BY.get(p, p) for p, answer in answers for n in names(answer)}
    # A missing drafter is reported by its method, and vLLM has classes for its models.
    drafting = set(table["drafters"].values())
    table["models"] = {name: own for name, own in table["models"].items() if own not in drafting}

    unused = {
        record: [name for name, verdict in verdicts.items() if verdict == "unused"]
        for record, verdicts in classified().items()
    }
    settings = [
        f"{_PATHS.get(module, f'{module}_config')}.{name}"
        for record, names in unused.items()
        if record.startswith("vllm.config.") and (module := record.split(".")[2])
        for name in names
    ]
    return table | {"unused settings": settings, "unused variables": unused[VARIABLES]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    checks, text = parser.parse_args().check, json.dumps(catalogue(), indent=1, sort_keys=True)
    if not checks:
        FILE.write_text(text + "\n")
    elif text != FILE.read_text().rstrip():
        sys.exit(f"{FILE} is out of date. Run ./run python tools/catalogue.py.")


if __name__ == "__main__":
    main()
