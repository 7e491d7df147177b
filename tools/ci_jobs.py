"""Print, as JSON, each of tox's default environments on each vLLM that tox has a factor for."""

import json
import subprocess
import sys


def listed(*options: str) -> list[str]:
    command = [sys.executable, "-m", "tox", "list", "--quiet", "--no-desc", *options]
    return subprocess.check_output(command, text=True).split()


versions = sorted(name for name in listed() if name.startswith("vllm"))
# `all` has the tests that a factor runs by itself, and linting needs no second vLLM.
suites = [name for name in listed("-d") if name not in ("lint", *versions)]
print(json.dumps(["lint", *(f"{suite}-{version}" for suite in suites for version in versions)]))
