"""`cairn plugins`."""

import json
import os
from argparse import Namespace

import importlib_metadata

from vllm_cairn import startup
from vllm_cairn._compose import discovery
from vllm_cairn.hookspecs import Command
from vllm_cairn.tables import print_table


def _list_plugins(options: Namespace) -> int:
    composed = startup.compose()
    hooks = {plugin.name: composed.hooks_of(plugin.name) for plugin in composed.selection.plugins}
    installed = discovery.installed().values()
    core = importlib_metadata.version(discovery.CORE)
    if options.json:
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
        return 0

    causes = {plugin.name: absence.cause for plugin, absence in composed.selection.stranded.items()}
    selection = f"CAIRN_PLUGINS={os.environ.get('CAIRN_PLUGINS')}"
    table = [("PLUGIN", "PACKAGE", "VERSION", "HOOKS"), ("(core)", discovery.CORE, core, "")]
    for plugin in installed:
        off = f"(off: {causes.get(plugin.name, selection)})"
        names = [hook.removeprefix("cairn_") for hook in hooks.get(plugin.name, [off])]
        table.append((plugin.name, plugin.package, plugin.version, ", ".join(names)))
    print_table(table)
    return 0


COMMAND = Command(
    "plugins",
    "list the installed plugins and their hooks",
    _list_plugins,
    lambda parser: parser.add_argument("--json", action="store_true", help="print JSON instead"),
)
