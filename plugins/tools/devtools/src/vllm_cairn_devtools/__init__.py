"""Plugin templates, and the checker for a new vLLM."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from vllm_cairn import Command, hookimpl


def _add_arguments(parser: ArgumentParser) -> None:
    from vllm_cairn_devtools._new_plugin import KINDS

    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--kind", choices=KINDS, required=True)
    parser.add_argument("--name", help="the plugin's name, if it is not the folder's")


def _write_plugin(options: Namespace) -> int:
    from vllm_cairn_devtools._new_plugin import new_plugin

    new_plugin(options.folder, options.kind, options.name)
    return 0


def _check_upstream(options: Namespace) -> int:
    from vllm_cairn_devtools._upstream import run

    return run()


@hookimpl
def cairn_commands() -> list[Command]:
    return [
        Command("new-plugin", "write a working plugin with tests", _write_plugin, _add_arguments),
        Command(
            "doctor --upstream", "check the vLLM names that the packages rely on", _check_upstream
        ),
    ]
