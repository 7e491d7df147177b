"""Give a tox environment the third-party packages of the project's own, as links.

Installing torch and vLLM takes gigabytes, and compiling their byte code a minute, for each
environment. Cairn's packages are left out, and so are the packages named as arguments.
"""

import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path

target = Path(sysconfig.get_path("purelib"))
source = Path(__file__).parents[1] / ".venv" / target.relative_to(sys.prefix)
left_out = {name.split("==")[0] for name in sys.argv[1:]}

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
