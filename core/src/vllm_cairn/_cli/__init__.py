"""The `cairn` command."""

import argparse
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

from vllm_cairn import startup
from vllm_cairn._cli import doctor, plugins
from vllm_cairn._compose.composition import catalogue
from vllm_cairn.errors import StartupError
from vllm_cairn.hookspecs import Command


def main(arguments: Sequence[str] | None = None) -> int:
    words, faults = list(sys.argv[1:] if arguments is None else arguments), list[StartupError]()
    commands = {each.name: each for each in (plugins.COMMAND, doctor.COMMAND)} | _offered(faults)
    try:
        for name, package in catalogue()["commands"].items():
            if name not in commands and words[: len(name.split())] == name.split():
                faults.append(StartupError(f"No plugin in use has '{name}'.", f"{package} has it."))
                StartupError.raise_all(faults)
        if words[:1] and words[0] not in commands:
            StartupError.raise_all(faults)
        options = _parser(commands[name] for name in sorted(commands)).parse_args(words)
        return int(options.run(options))
    except StartupError as error:
        print(f"cairn: {error}", file=sys.stderr)
        return 1


def _offered(faults: list[StartupError]) -> dict[str, Command]:
    """What goes wrong is only added to `faults`, so that `cairn doctor` runs whatever is broken."""
    left_out, usable = os.environ.get("CAIRN_PLUGINS", "").replace(" ", "").split(","), []
    try:
        for name, plugin in startup.installed().items():
            with suppress(Exception):  # Whoever uses that plugin is told.
                if f"-{name}" in left_out or not hasattr(
                    plugin.entry_point.load(), "cairn_commands"
                ):
                    continue
                try:
                    startup.compose(name).offers("cairn_commands")
                    usable.append(name)
                except StartupError as fault:
                    faults.append(fault)
        if usable:
            return startup.compose(",".join(usable)).roles(
                "cairn_commands", "command '{}'", lambda own: {each.name: each for each in own}
            )
    except StartupError as fault:
        faults.append(fault)
    return {}


def _parser(commands: Iterable[Command]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cairn", description="Inspect and extend Cairn.")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in commands:
        name, _, flag = command.name.partition(" ")
        if not flag:
            subcommands.add_parser(name, help=command.help).set_defaults(run=command.run)
        elif name in subcommands.choices:
            add = subcommands.choices[name].add_argument
            add(flag, action="store_const", dest="run", const=command.run, help=command.help)
        else:
            raise StartupError(
                f"A plugin adds {flag} to '{name}', which is no command.", "Repair it."
            )
        command.add_arguments(subcommands.choices[name])
    return parser
