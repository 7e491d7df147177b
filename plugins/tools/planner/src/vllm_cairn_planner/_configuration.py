"""From a command line to vLLM's configuration, as `vllm serve` gets there."""

import argparse
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import yaml
from vllm import AsyncEngineArgs
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.model_loader import get_model_loader
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_cairn import StartupError

_HELP = "`vllm serve --help=all` lists the flags."


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"The command line is wrong: {message}.", _HELP)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """An unknown flag is kept for later, so that the others' faults come with it."""
        namespace, unknown = super().parse_known_args(args, namespace)  # type: ignore[no-untyped-call]
        vars(namespace).setdefault("unknown", []).extend(unknown)
        return namespace, []

    def load_config_file(self, file_path: str) -> list[str]:
        try:
            return super().load_config_file(file_path)
        except AttributeError:
            cause = "it does not map flags to values"
        except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
            cause = " ".join(str(error).split())
        raise StartupError(f"{file_path} cannot be read: {cause}.", "Repair it, as YAML in UTF-8.")


@functools.cache
def parser() -> FlexibleArgumentParser:
    made = _Parser(prog="vllm")  # type: ignore[no-untyped-call]
    ServeSubcommand().subparser_init(made.add_subparsers(dest="subparser"))
    return made


def parse(words: Sequence[str]) -> tuple[argparse.Namespace, list[StartupError]]:
    """The flags, and the faults among them that leave the others usable."""
    file = words[words.index("--config") + 1] if "--config" in words[:-1] else None
    try:
        flags, faults = parser().parse_args(["serve", *words]), []
    except StartupError as fault:
        if file is None or file in fault.cause:
            raise
        raise StartupError(fault.cause, f"Its flags include those of {file}.") from None
    if flags.unknown:
        cause = f"vllm serve does not take {' '.join(flags.unknown)}"
        outside = file and any(word not in words for word in flags.unknown)
        faults.append(StartupError(f"{cause} from {file}." if outside else f"{cause}.", _HELP))
    if flags.model_tag is None and file is None:
        raise StartupError("No model is named.", "Give a folder or a hub name first.")
    flags.model = flags.model_tag or flags.model
    for check in ServeSubcommand().validate, _require_parsers, _require_loader, _require_a_role:
        try:
            check(flags)
        except (KeyError, TypeError, ValueError) as error:
            faults.append(StartupError(f"vLLM refuses: {str(error).rstrip('.')}.", ""))
    return flags, faults


def _require_loader(flags: argparse.Namespace) -> None:
    """The plan has a loader of its own, so no worker would check the user's."""
    names = "load_format", "model_loader_extra_config", "safetensors_load_strategy"
    get_model_loader(LoadConfig(**{name: getattr(flags, name) for name in names}))


def _require_a_role(flags: argparse.Namespace) -> None:
    """vLLM checks this only as it launches its processes."""
    serves = flags.api_server_count or flags.data_parallel_hybrid_lb
    if flags.headless and (serves or flags.data_parallel_size_local == 0):
        raise ValueError("--headless runs engines alone, so it needs one and takes no API server")


def _require_parsers(flags: argparse.Namespace) -> None:
    """The server looks these up as it starts. A plugin's file is not run for a plan."""
    if flags.reasoning_parser and not flags.reasoning_parser_plugin:
        ReasoningParserManager.get_reasoning_parser(flags.reasoning_parser)
    if flags.enable_auto_tool_choice and not flags.tool_parser_plugin:
        ToolParserManager.get_tool_parser(flags.tool_call_parser)


def configure(flags: argparse.Namespace, **changes: object) -> VllmConfig:
    arguments, use = _arguments(flags, changes), UsageContext.OPENAI_API_SERVER
    config: VllmConfig = arguments.create_engine_config(use, headless=flags.headless)
    return config


def configure_model(flags: argparse.Namespace, **changes: object) -> ModelConfig:
    config: ModelConfig = _arguments(flags, changes).create_model_config()
    return config


def _arguments(flags: argparse.Namespace, changes: dict[str, object]) -> Any:
    return AsyncEngineArgs.from_cli_args(argparse.Namespace(**vars(flags) | changes))
