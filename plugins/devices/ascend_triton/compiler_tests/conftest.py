"""Each release of Triton-Ascend, from its folder under HUAWEI_COMPILERS."""

import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="session", params=["3.2", "3.6"])
def with_huawei(request):
    """Run Python with it ahead of the environment's own Triton."""

    def run(*arguments, **variables):
        path = f"{os.environ['HUAWEI_COMPILERS']}/{request.param}"
        environment = os.environ | {"PYTHONPATH": path} | variables
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run
