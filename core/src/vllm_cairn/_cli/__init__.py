"""The `cairn` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from vllm_cairn._cli.doctor import diagnose
from vllm_cairn._cli.new_plugin import KINDS, new_plugin
from vllm_cairn._cli.plugins import list_plugins
from vllm_cairn.errors import StartupError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cairn", description="Inspect and extend Cairn.")
    commands = parser.add_subparsers(dest="command", required=True)
    plugins = commands.add_parser("plugins", help="list the installed plugins and their hooks")
    plugins.add_argument("--json", action="store_true", help="print JSON instead of a table")
    doctor = commands.add_parser("doctor", help="show versions, devices, problems and remedies")
    doctor.add_argument(
        "--upstream", action="store_true", help="check the vLLM names that Cairn's packages rely on"
    )
    check = commands.add_parser("check", help="test the device's kernels and tiny models on it")
    check.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    check.add_argument("--additional-config", type=json.loads, default={}, metavar="JSON")
    check.add_argument(
        "--cards", type=_count, default=1, metavar="N", help="also check what N ranks exchange"
    )
    new = commands.add_parser("new-plugin", help="write a working plugin with tests, to start from")
    new.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    new.add_argument("--kind", choices=KINDS, required=True)
    new.add_argument("--name", help="the plugin's name, if it is not the folder's")
    options = parser.parse_args(arguments)
    try:
        if options.command == "plugins":
            list_plugins(as_json=options.json)
            return 0
        if options.command == "new-plugin":
            new_plugin(options.folder, options.kind, options.name)
            return 0
        if options.command == "doctor":
            return _check_upstream() if options.upstream else int(not diagnose())
        return int(not _check(options.dtype, options.additional_config, options.cards))
    except StartupError as error:
        print(f"cairn: {error}", file=sys.stderr)
        return 1


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 1 or more")
    return int(text)


def _check_upstream() -> int:
    from vllm_cairn._cli import upstream

    return upstream.run()


def _check(dtype: str, additional_config: object, cards: int) -> bool:
    # vLLM reads these as it is imported.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("PYTHONWARNINGS", "ignore::FutureWarning")  # For the workers of --cards.
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm_cairn._cli.check import check

    return check(dtype, additional_config, cards)
