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
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        commands = {each.name: each for each in (plugins.COMMAND, doctor.COMMAND)} | _offered()
        for name, package in catalogue()["commands"].items():
            if name not in commands and words[: len(name.split())] == name.split():
                raise StartupError(f"No plugin in use has '{name}'.", f"It comes with {package}.")
        options = _parser(commands[name] for name in sorted(commands)).parse_args(words)
        return int(options.run(options))
    except StartupError as error:
        print(f"cairn: {error}", file=sys.stderr)
        return 1


def _offered() -> dict[str, Command]:
    """A broken plugin is passed over here, so that `cairn doctor` can report it."""
    left_out, usable = os.environ.get("CAIRN_PLUGINS", "").replace(" ", "").split(","), []
    with suppress(StartupError):
        for name, plugin in startup.installed().items():
            with suppress(Exception):
                if f"-{name}" not in left_out and hasattr(
                    plugin.entry_point.load(), "cairn_commands"
                ):
                    usable += [name] if startup.compose(name) else []
    if not usable:
        return {}
    return startup.compose(",".join(usable)).roles(
        "cairn_commands", "command '{}'", lambda own: {each.name: each for each in own}
    )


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
