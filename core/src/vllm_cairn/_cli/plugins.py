"""`cairn plugins`."""

import json
import os

import importlib_metadata

from vllm_cairn._cli.tables import print_table
from vllm_cairn._compose import composition, discovery


def list_plugins(as_json: bool) -> None:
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

    causes = {plugin.name: absence.cause for plugin, absence in composed.stranded.items()}
    selection = f"CAIRN_PLUGINS={os.environ.get('CAIRN_PLUGINS')}"
    table = [("PLUGIN", "PACKAGE", "VERSION", "HOOKS"), ("(core)", discovery.CORE, core, "")]
    for plugin in installed:
        off = f"(off: {causes.get(plugin.name, selection)})"
        names = [hook.removeprefix("cairn_") for hook in hooks.get(plugin.name, [off])]
        table.append((plugin.name, plugin.package, plugin.version, ", ".join(names)))
    print_table(table)
