"""Passing recorded Triton kernels through Huawei's compiler, to see that they lower and fit.

`python -m vllm_cairn_ascend_emulator.lowering FILE` reads what `CAIRN_EMULATOR_RECORD` wrote. It
needs triton-ascend ahead of any other Triton on `PYTHONPATH`, and for 3.2 ascendnpu-ir too. The
last tool comes only with CANN, so there is no binary, and a kernel passes if it gets that far.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib import import_module, resources
from pathlib import Path
from typing import Any

__all__ = ["main"]

_CHIPS = {"a2": "Ascend910B3", "a3": "Ascend910_9382"}
_STAGES = "hfusion", "hivm", "triton-kernel"


def _to_llvm(kernel: Any, entry: Mapping[str, Any], target: Any) -> tuple[str, bool]:
    """What 3.6 said, and whether it lacked only the tool that makes machine code of LLVM's IR."""
    import triton

    signature = entry["signature"] | dict.fromkeys(entry["constants"], "constexpr")
    ordered = {name: signature[name] for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, ordered, entry["constants"])
    try:
        triton.compile(source, target, entry["options"])
    except triton.compiler.errors.MLIRCompilationError as error:
        return str(error), "Cannot find bisheng" in str(error)
    return "", True


def _to_hivm(kernel: Any, entry: Mapping[str, Any], target: Any) -> tuple[str, bool]:
    """The same for 3.2, which lacks hivmc too, and whose `compile` builds against CANN."""
    from triton._C.libtriton import ir
    from triton.backends.ascend import compiler
    from triton.compiler import ASTSource

    backend, context = compiler.AscendBackend(target), ir.context()
    options = backend.parse_options(entry["options"])
    ir.load_dialects(context)
    front = backend.get_codegen_implementation(), backend.get_module_map()
    code = ASTSource(kernel, entry["signature"], entry["constants"]).make_ir(
        options, *front, context
    )
    chosen = dict(vars(options))
    code = compiler.make_ttir(code, chosen, options)
    text = compiler.ttir_to_linalg(code, chosen, options, named_ops=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(compiler._parse_linalg_metadata(text, chosen)[0])
        command = [
            str(resources.files("ascendnpuir") / "bin" / "bishengir-compile"),
            *("kernel.mlir", "-o", "kernel", f"--target={target.arch}"),
            f"--enable-auto-multi-buffer={chosen['multibuffer']}",
            f"--enable-auto-bind-sub-block={chosen['enable_auto_bind_sub_block']}",
            *(f"--enable-{stage}-compile=true" for stage in _STAGES),
        ]
        ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    said = ended.stdout + ended.stderr
    return said or f"status {ended.returncode}", "External hivmc run fails" in said


def _fault(entry: Mapping[str, Any], chip: str) -> str | None:
    import triton
    from triton.backends.compiler import GPUTarget

    module, _, name = entry["triton"].partition(":")
    lower = _to_hivm if triton.__version__.startswith("3.2") else _to_llvm
    try:
        said, arrived = lower(
            getattr(import_module(module), name), entry, GPUTarget("npu", chip, 0)
        )
    except Exception as error:
        return f"{str(error)[-1000:]} {getattr(error, 'stderr', None) or error.__cause__ or ''}"
    if overflows := re.findall(r"\w+ overflow.*", said):
        return " ".join(dict.fromkeys(overflows))
    return None if arrived else said[:2000]


def main() -> int:
    """Print a line for each kernel and card, and return 1 if any has failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--card", choices=_CHIPS, action="append", help="By default both.")
    parser.add_argument("--only", default="", help="A pattern for the kernels' modules or names.")
    given, status = parser.parse_args(), 0
    entries = map(json.loads, dict.fromkeys(given.file.read_text().splitlines()))
    with tempfile.TemporaryDirectory() as folder:
        # 3.6 puts CANN's version into the keys of its cache, and needs nothing else of it.
        (cann := Path(folder, f"{platform.machine()}-linux")).mkdir()
        (cann / "ascend_toolkit_install.info").touch()
        os.environ.setdefault("ASCEND_HOME_PATH", folder)
        os.environ.update(TRITON_CACHE_DIR=folder, TRITON_COMPILE_ONLY="1")
        for entry in (e for e in entries if "triton" in e and re.search(given.only, e["triton"])):
            sizes = " ".join(f"{name}={value}" for name, value in entry["constants"].items())
            for card in given.card or _CHIPS:
                fault = _fault(entry, _CHIPS[card])
                print("FAILED" if fault else "ok", card, entry["triton"], sizes, fault or "")
                status |= bool(fault)
    return status


if __name__ == "__main__":
    sys.exit(main())
