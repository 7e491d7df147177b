"""What ./run installs with on a host with an Ascend card: the CPU build of torch, and Huawei's.

The arguments are those of `uv pip install` on any other host.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "installer/src"))  # The environment may have only uv.

from vllm_cairn_installer.stack import COMPANIONS, InstallError, Stack  # noqa: E402

# xgrammar asks for triton, which torch_npu would take for Huawei's fork of it.
EXCLUDED = *COMPANIONS, "triton"
VENV = Path(sys.prefix)
STACK = Stack("run", str(VENV / "bin/uv"), VENV, ROOT / "constraints.txt", VENV / "ascend")


def main() -> None:
    STACK.install_cpu_torch(needed_by="Ascend")
    # From here on the environment is Ascend's, and ./run knows it by this file.
    STACK.excludes.write_text("\n".join(EXCLUDED))
    (VENV / "fingerprint").unlink(missing_ok=True)
    STACK.install_cpu_companions(to_retry="delete .venv/fingerprint to try again")
    STACK.install(*sys.argv[1:], "--editable", ".[npu]", STACK.cpu_build("torch"))
    STACK.install_triton_ascend()


if __name__ == "__main__":
    try:
        main()
    except InstallError as error:
        sys.exit(f"run: {error}")
