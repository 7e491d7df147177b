"""The `cairn` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence

import importlib_metadata

from vllm_cairn._compose import composition, discovery
from vllm_cairn.errors import StartupError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cairn", description="Inspect a Cairn installation.")
    commands = parser.add_subparsers(dest="command", required=True)
    plugins = commands.add_parser("plugins", help="list the installed plugins and their hooks")
    plugins.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args(arguments)
    try:
        _list_plugins(as_json=options.json)
    except StartupError as error:
        print(f"cairn: {error}", file=sys.stderr)
        return 1
    return 0


def _list_plugins(as_json: bool) -> None:
    composed = composition.current()
    hooks = {plugin.name: composed.hooks_of(plugin) for plugin in composed.plugins}
    installed = discovery.installed().values()
    core = importlib_metadata.version(discovery.CORE)
    if as_json:
        plugins = [
            {
                "name": plugin.name,
                "package": plugin.package,
                "version": plugin.version,
                "enabled": plugin.name in hooks,
                "hooks": hooks.get(plugin.name, []),
            }
            for plugin in installed
        ]
        print(json.dumps({"core": core, "plugins": plugins}, indent=2))
        return

    off = f"(off: CAIRN_PLUGINS={os.environ.get('CAIRN_PLUGINS')})"
    table = [("PLUGIN", "PACKAGE", "VERSION", "HOOKS"), ("(core)", discovery.CORE, core, "")]
    for plugin in installed:
        names = [hook.removeprefix("cairn_") for hook in hooks.get(plugin.name, [off])]
        table.append((plugin.name, plugin.package, plugin.version, ", ".join(names)))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        print("  ".join(cells).rstrip())
