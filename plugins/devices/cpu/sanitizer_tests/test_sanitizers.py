"""The sanitizers do stop a kernel that is launched without its checks."""

import subprocess
import sys

import pytest

CHILD = """
import sys, torch
from vllm_cairn_cpu._native import Library

x, out, keys = torch.zeros(2, 20), torch.zeros(2, 10), torch.zeros(64, dtype=torch.uint8)
library = Library(sys.argv[1], threads=1)
library.launch("gate", x, out, 0, 2, 10, False)
print("The launch that fits returned.", flush=True)
library.launch({})
"""


@pytest.mark.parametrize(
    ("launch", "report"),
    [
        ('"gate", x, out, 0, 3, 10, False', "AddressSanitizer: heap-buffer-overflow"),
        ('"draw", x, 20, 1, 20, keys[1:], out', "runtime error: load of misaligned address"),
    ],
    ids=["address", "undefined"],
)
def test_a_planted_fault_is_reported(library_file, launch, report):
    command = [sys.executable, "-c", CHILD.format(launch), library_file]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "The launch that fits returned." in child.stdout
    assert report in child.stderr
    assert child.returncode != 0
