"""Give a tox environment the third-party packages of the project's own, as links.

Installing torch and vLLM takes gigabytes, and compiling their byte code a minute, for each
environment. Cairn's packages are left out, and so are the packages named as arguments.

It also writes kept.txt into the environment: what must not be installed over the links.
"""

import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path

target = Path(sysconfig.get_path("purelib"))
project = Path(__file__).parents[1] / ".venv"
source = project / target.relative_to(sys.prefix)
# torch imports torch_npu wherever it is installed, which fails without CANN's variables.
left_out = {"torch-npu", *(name.split("==")[0] for name in sys.argv[1:])}

# Other releases of torch's companions would be CUDA builds, which Ascend's torch cannot load.
ascend = project / "ascend"
kept = ascend.read_text() if ascend.exists() else ""
Path(sys.prefix, "kept.txt").write_text(kept)
if "torch" not in left_out:
    left_out -= set(kept.split())

for entry in target.iterdir():
    if entry.is_symlink():
        entry.unlink()

for package in distributions(path=[str(source)]):
    name = package.name.lower().replace("_", "-")
    if "cairn" in name or name in left_out:
        continue
    for top in {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}:
        if not (target / top).exists():
            (target / top).symlink_to(source / top)

# It may be the empty folder that ./run makes for Ascend, which belongs to no package.
if kept and "torchcodec" not in left_out and not (target / "torchcodec").exists():
    (target / "torchcodec").symlink_to(source / "torchcodec")
