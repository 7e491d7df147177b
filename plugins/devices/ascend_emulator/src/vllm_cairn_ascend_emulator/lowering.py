"""Passing recorded Triton kernels through Huawei's compiler, to see that they lower and fit.

`python -m vllm_cairn_ascend_emulator.lowering FILE` reads what `CAIRN_EMULATOR_RECORD` wrote.
It needs triton-ascend and ascendnpu-ir ahead of any other Triton on `PYTHONPATH`. The compiler's
last tool, hivmc, comes only with CANN, so there is no binary, and a kernel passes if it gets there.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module, resources
from pathlib import Path
from typing import Any

__all__ = ["main"]

_CHIPS = {"a2": "Ascend910B3", "a3": "Ascend910_9382"}
_STAGES = "hfusion", "hivm", "triton-kernel"
_ARRIVED = "External hivmc run fails"


def _linalg(entry: Mapping[str, Any], chip: str) -> tuple[str, Mapping[str, Any]]:
    """`triton.compile` cannot be used, as its last stage builds against CANN."""
    from triton._C.libtriton import ir
    from triton.backends.ascend import compiler
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    module, _, name = entry["triton"].partition(":")
    source = ASTSource(getattr(import_module(module), name), entry["signature"], entry["constants"])
    backend = compiler.AscendBackend(GPUTarget("npu", chip, 0))
    options, context = backend.parse_options(entry["options"]), ir.context()
    ir.load_dialects(context)
    front = backend.get_codegen_implementation(), backend.get_module_map()
    chosen = dict(vars(options))
    code = compiler.make_ttir(source.make_ir(options, *front, context), chosen, options)
    text = compiler.ttir_to_linalg(code, chosen, options, named_ops=True)
    return compiler._parse_linalg_metadata(text, chosen)[0], chosen


def _fault(text: str, chosen: Mapping[str, Any], chip: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(text)
        command = [
            str(resources.files("ascendnpuir") / "bin" / "bishengir-compile"),
            *("kernel.mlir", "-o", "kernel", f"--target={chip}"),
            f"--enable-auto-multi-buffer={chosen['multibuffer']}",
            f"--enable-auto-bind-sub-block={chosen['enable_auto_bind_sub_block']}",
            *(f"--enable-{stage}-compile=true" for stage in _STAGES),
        ]
        ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    said = ended.stdout + ended.stderr
    if overflow := re.search(r"\w+ overflow.*|.*overflow.*", said):
        return overflow[0]
    return None if _ARRIVED in said else said[:2000] or f"status {ended.returncode}"


def main() -> int:
    """Print a line for each kernel and card, and return 1 if any has failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--card", choices=_CHIPS, action="append", help="By default both.")
    parser.add_argument("--only", default="", help="A pattern for the kernels' modules or names.")
    given = parser.parse_args()
    entries = map(json.loads, dict.fromkeys(given.file.read_text().splitlines()))
    kernels = [e for e in entries if "triton" in e and re.search(given.only, e["triton"])]
    results = []
    with ThreadPoolExecutor(2) as pool:
        for entry in kernels:
            for card in given.card or _CHIPS:
                try:
                    result = pool.submit(_fault, *_linalg(entry, _CHIPS[card]), _CHIPS[card])
                except Exception as error:
                    said = getattr(error, "stderr", None) or error.__cause__ or ""
                    result = pool.submit("{!r} {}".format, error, str(said)[:2000])
                results.append((entry, card, result))
    for entry, card, result in results:
        sizes = " ".join(f"{name}={value}" for name, value in entry["constants"].items())
        fault = result.result()
        print("FAILED" if fault else "ok", card, entry["triton"], sizes, fault or "")
    return int(any(result.result() for *_, result in results))


if __name__ == "__main__":
    sys.exit(main())
