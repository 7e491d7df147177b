"""`cairn doctor`. It never imports torch itself, which may be what is broken."""

import platform
import subprocess
import sys
from collections.abc import Iterator

import importlib_metadata
from packaging.requirements import Requirement

from vllm_cairn import startup
from vllm_cairn._compose.discovery import CORE
from vllm_cairn.errors import StartupError
from vllm_cairn.hookspecs import Command, Finding
from vllm_cairn.tables import print_table


def _diagnose(options: object) -> int:
    findings = [*_versions(), _torch_import(), *_plugins()]
    print_table([("PROBLEM" if f.remedy else "ok", f.subject, f.found) for f in findings])
    problems = [finding for finding in findings if finding.remedy]
    if problems:
        print("\nWhat to do:")
    for problem in problems:
        print(f"- {problem.subject}: {problem.remedy}")
    return int(bool(problems))


COMMAND = Command("doctor", "show versions, devices, problems and remedies", _diagnose)


def _versions() -> Iterator[Finding]:
    yield Finding("Python", f"{platform.python_version()} on {platform.machine()}")
    yield Finding("Cairn", importlib_metadata.version(CORE))
    yield _fit("vllm", wanted_by=CORE)
    yield _fit("torch", wanted_by="vllm")


def _fit(package: str, wanted_by: str) -> Finding:
    try:
        declared = map(Requirement, importlib_metadata.requires(wanted_by) or ())
        wanted = next((r for r in declared if r.name == package), Requirement(package))
    except importlib_metadata.PackageNotFoundError:
        wanted = Requirement(package)
    remedy = f"Install {package}{wanted.specifier}."
    try:
        version = importlib_metadata.version(package)
    except importlib_metadata.PackageNotFoundError:
        return Finding(package, "not installed", remedy)
    if wanted.specifier.contains(version, prereleases=True):
        return Finding(package, version)
    return Finding(package, f"{version}, but {wanted_by} wants {wanted.specifier}", remedy)


def _torch_import() -> Finding:
    program = (
        "import torch; v = torch.version; "
        "print('a', 'CUDA' if v.cuda else 'ROCm' if v.hip else 'CPU', 'build')"
    )
    remedy = "Mend the other problems first. If it still fails, reinstall torch."
    try:
        child = subprocess.run(
            [sys.executable, "-c", program], capture_output=True, text=True, timeout=300
        )
    except subprocess.TimeoutExpired:
        return Finding("import torch", "hangs", remedy)
    if child.returncode == 0:
        return Finding("import torch", f"works: {child.stdout.splitlines()[-1]}")
    reason = child.stderr.strip().splitlines() or [f"exit status {child.returncode}"]
    return Finding("import torch", f"fails: {reason[-1]}", remedy)


def _plugins() -> Iterator[Finding]:
    try:
        composed = startup.compose()
        names = ", ".join(
            f"{plugin.name} {plugin.version}" for plugin in composed.selection.plugins
        )
        yield Finding("plugins", names or "none")
        for plugin, absence in composed.selection.stranded.items():
            yield Finding(plugin.name, f"is off: {absence.cause}", absence.remedy)
        for _, findings in composed.call("cairn_findings"):
            yield from findings
        chosen = startup.device_offer(composed).name
        others = ", ".join(name for name in startup.device_offers(composed) if name != chosen)
        yield Finding("device", chosen + (f" (CAIRN_DEVICE may also be: {others})" * bool(others)))
    except StartupError as error:
        yield Finding("start-up", error.cause, error.remedy)
