"""The command line of `cairn-install`, and its steps."""

import argparse
import os
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from uv import find_uv_bin

from vllm_cairn_installer import origin, release
from vllm_cairn_installer.stack import COMPANIONS, TORCH_SOURCE, InstallError, Stack, site_packages

_PROGRAM = "cairn-install"


def main() -> None:
    options = _parser().parse_args()
    try:
        _install(options.folder.resolve(), options.sets, options.wishes, options.default_torch)
    except (InstallError, OSError) as error:
        sys.exit(f"{_PROGRAM}: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        _PROGRAM,
        description="Install vLLM and Cairn into an environment of their own.",
        epilog=f"{TORCH_SOURCE} names a mirror or a folder with the CPU builds of torch, and "
        "UV_DEFAULT_INDEX a mirror for all other packages.",
    )
    add = parser.add_argument
    add("folder", type=Path, help="a new folder, or one that this command made")
    add("sets", type=_sets, help=f"one or more, with commas, of: {', '.join(release.SETS)}")
    add(
        "--with",
        dest="wishes",
        action="extend",
        nargs="+",
        default=[],
        metavar="PACKAGE",
        help="also install these; NAME==VERSION replaces the version that Cairn pins",
    )
    add(
        "--default-torch",
        action="store_true",
        help="take the default index's torch, with its NVIDIA libraries, and not the CPU build",
    )
    return parser


def _sets(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in release.SETS:
            known = ", ".join(release.SETS)
            raise argparse.ArgumentTypeError(f"'{name}' is no plugin set. The sets are: {known}")
    return names


def _install(folder: Path, sets: Sequence[str], wishes: Sequence[str], default_torch: bool) -> None:
    source = origin.find(sets)
    records = site_packages(folder)
    stack = Stack(
        _PROGRAM, find_uv_bin(), folder, records / "cairn-pins.txt", records / "cairn-left-out.txt"
    )
    ascend = "npu" in sets or "torch-npu" in {each.replace("_", "-") for each in stack.installed()}
    if ascend and default_torch:
        raise InstallError("torch_npu aborts beside the default torch. Drop --default-torch.")
    _make_environment(stack)
    stack.constraints.write_text("\n".join([*release.pins(wishes), *source.constraints]))

    wanted, left_out = [f"cairn[{','.join(sets)}] @ {source.url}", "pip"], [*release.GPU_ONLY]
    if not default_torch and _got_cpu_torch(stack, ascend):
        stack.install_cpu_companions(to_retry="repeat this command")
        wanted.append(stack.cpu_build("torch"))
        left_out += COMPANIONS
    # The emulator runs kernels in Triton's interpreter. torch_npu would take it for Huawei's fork.
    if ascend or "vllm-cairn-ascend-emulator" not in release.members(sets):
        left_out.append("triton")
    stack.excludes.write_text("\n".join(left_out))

    stack.say(f"installing into {folder}, which takes a few minutes the first time")
    stack.install(*source.options, *wanted, *wishes)
    if ascend:
        stack.install_triton_ascend()
    stack.say(f"done. Next: source {folder}/bin/activate, and cairn doctor")


def _make_environment(stack: Stack) -> None:
    folder = stack.environment
    if stack.constraints.exists():
        return
    if folder.exists() and any(folder.iterdir()):
        raise InstallError(
            f"{folder} is not empty, and this command did not make it with Python "
            f"{sysconfig.get_python_version()}. Name a new folder."
        )
    if subprocess.call([stack.uv, "venv", "--quiet", "--python", sys.executable, folder]):
        raise InstallError(f"uv could not make an environment in {folder}. Name another folder.")


def _got_cpu_torch(stack: Stack, ascend: bool) -> bool:
    """Only a CPU can do with the default build, and only if no source of the other was named."""
    try:
        stack.install_cpu_torch(needed_by="Ascend" if ascend else "An install without CUDA")
    except InstallError as error:
        if ascend or os.environ.get(TORCH_SOURCE):
            raise
        stack.say(f"{error}\nGoing on with the default build, which also runs on the CPU.")
        return False
    return True
