"""Write docs/hooks.md from the hook specs. With --check, fail if it is not current."""

import argparse
import ast
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from vllm_cairn.features import FEATURES

ROOT = Path(__file__).parents[1]
SPECS = "core/src/vllm_cairn/hookspecs.py"
PAGE = ROOT / "docs/hooks.md"

# A comment at the margin says when the hooks below it are called.
_TIMING = re.compile(r"(?:^# .*\n)+", re.MULTILINE)


def reference(source: str) -> str:
    module = ast.parse(source)
    timings = {source.count("\n", 0, m.start()) + 1: m[0] for m in _TIMING.finditer(source)}
    homes = {
        name.name: node.module
        for node in ast.walk(module)
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("vllm_cairn.")
        for name in node.names
    }
    parts = [
        "# Hooks",
        f"Generated from [`hookspecs.py`](../{SPECS}) by `./run python tools/hook_reference.py`.\n"
        "[Writing a plugin](plugins.md) shows them in use.",
        ast.get_docstring(module) or "",
    ]
    for hook in module.body:
        if isinstance(hook, ast.FunctionDef) and hook.name.startswith("cairn_"):
            for line in [line for line in timings if line < hook.lineno]:
                first, _, rest = " ".join(timings.pop(line).replace("# ", "").split()).partition(
                    "."
                )
                parts += [f"## {first}", rest.strip()]
            parts += _hook(hook, homes)
    parts.append("## Types that `vllm_cairn` exports")
    for node in module.body:
        if isinstance(node, ast.ClassDef):
            fields = [ast.unparse(each) for each in node.body if isinstance(each, ast.AnnAssign)]
            code = f"class {node.name}:\n" + textwrap.indent("\n".join(fields), "    ")
            parts += _section(node, code)
    parts += ["## Features", "A plugin claims one by returning its name from `cairn_features`."]
    ways = {f.name: dict.fromkeys(e.what for e in FEATURES if e.name == f.name) for f in FEATURES}
    rows = (f"| `{name}` | {'; '.join(own)} |" for name, own in sorted(ways.items()))
    parts.append("\n".join(["| Feature | Asked for by |", "|---|---|", *rows]))
    return "\n\n".join(filter(None, parts)) + "\n"


def _hook(hook: ast.FunctionDef, homes: dict[str, str | None]) -> Iterator[str]:
    assert hook.returns, f"{hook.name} does not say what it returns"
    signature = f"{hook.name}({ast.unparse(hook.args)}) -> {ast.unparse(hook.returns)}"
    yield from _section(hook, signature)
    links = [
        f"[`{home}.{word}`](../core/src/{home.replace('.', '/')}.py)"
        for word in dict.fromkeys(re.findall(r"\w+", signature))
        if (home := homes.get(word))
    ]
    if links:
        yield f"Types: {', '.join(links)}."


def _section(node: ast.FunctionDef | ast.ClassDef, code: str) -> list[str]:
    return [f"### `{node.name}`", f"```\n{code}\n```", ast.get_docstring(node) or ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    checks = parser.parse_args().check
    page = reference((ROOT / SPECS).read_text())
    if not checks:
        PAGE.write_text(page)
    elif page != PAGE.read_text():
        sys.exit("docs/hooks.md is out of date. Run ./run python tools/hook_reference.py.")


if __name__ == "__main__":
    main()
