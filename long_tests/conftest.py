"""Environments outside the checkout, into which the commands of docs/installing.md install."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distributions, requires, version
from pathlib import Path
from threading import Thread

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def documented():
    """The shell commands of docs/installing.md, by heading."""
    sections = (ROOT / "docs/installing.md").read_text().split("\n## ")
    blocks = {s.splitlines()[0]: re.search(r"```sh\n(.*?)```", s, re.DOTALL) for s in sections}
    return {heading: block[1] for heading, block in blocks.items() if block}


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository with the checkout's files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in ["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Test"]:
        subprocess.run([*git, *step], cwd=folder, check=True)
    return folder


class Index:
    """A package index on loopback that has only the build backend, and notes what it is asked."""

    def __init__(self, folder):
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
        backend = "hatchling", "editables"
        subprocess.run([*download, "-c", ROOT / "constraints.txt", *backend], check=True)
        for wheel in list(folder.iterdir()):
            project = folder / parse_wheel_filename(wheel.name)[0]
            project.mkdir()
            wheel.rename(project / wheel.name)
        self.asked = asked = []

        class Handler(SimpleHTTPRequestHandler):
            def log_request(self, *_):
                asked.append(self.path.split("/")[1])

            def log_error(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
        Thread(target=self.server.serve_forever, daemon=True).start()

    def shell(self, commands, folder, path=(), **variables):
        """Run `commands` with this as the only index. Returns the names that they asked it for."""
        url = f"http://127.0.0.1:{self.server.server_port}"
        foreign = ("PIP_", "UV_", "PYTHON", "VIRTUAL_ENV")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
        environment |= {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": url, "no_proxy": "*"}
        environment |= {"UV_DEFAULT_INDEX": url, "PIP_NO_CACHE_DIR": "1", "UV_NO_CACHE": "1"}
        environment |= {"PATH": os.pathsep.join([*map(str, path), os.environ["PATH"]])}
        environment |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "XDG_CONFIG_DIRS": os.devnull}
        environment |= {"XDG_CONFIG_HOME": os.devnull, **variables}
        self.asked.clear()
        subprocess.run(["bash", "-ec", commands], cwd=folder, env=environment, check=True)
        return set(self.asked)


@pytest.fixture(scope="session")
def index(tmp_path_factory):
    served = Index(tmp_path_factory.mktemp("index"))
    yield served
    served.server.shutdown()
    served.server.server_close()


@pytest.fixture(scope="session")
def releases(repository, index, documented):
    """The folder that the documented command builds."""
    # The copy needs no environment of its own: the one that ./run made has uv.
    command = documented["Building releases"].removeprefix("./run ")
    asked = index.shell(command, repository, UV_PYTHON=sys.executable)
    assert "hatchling" in asked
    assert not any("cairn" in name for name in asked)
    return repository / "dist"


class Environment:
    """A new one without Cairn. Third-party packages are links, as they take gigabytes."""

    def __init__(self, folder, index):
        self.folder, self._index = folder, index
        home = folder / "venv"
        venv.create(home, symlinks=True)
        self.python = home / "bin/python"
        ours = Path(sysconfig.get_path("purelib"))
        self.site = home / ours.relative_to(sys.prefix)
        for package in distributions(path=[str(ours)]):
            if "cairn" not in package.name:
                for top in _tops(package):
                    if top.endswith(".dist-info"):  # uv overlooks a linked one.
                        shutil.copytree(ours / top, self.site / top)
                    elif not (self.site / top).exists():
                        (self.site / top).symlink_to((ours / top).resolve())
        pip = home / "bin/pip"
        pip.write_text(f'#!/bin/sh\nexec "{self.python}" -m pip "$@"\n')
        pip.chmod(0o755)
        self._stand_in_for_gpu_packages()

    def _stand_in_for_gpu_packages(self):
        """./run leaves these out, so they get metadata alone."""
        settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
        for wanted in map(Requirement, requires("vllm")):
            name = canonicalize_name(wanted.name)
            if name in settings["tool"]["uv"]["exclude-dependencies"]:
                release = next(s.version for s in wanted.specifier if s.operator in ("==", ">="))
                metadata = self.site / f"{name.replace('-', '_')}-{release}.dist-info"
                metadata.mkdir(exist_ok=True)
                fields = f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n"
                (metadata / "METADATA").write_text(fields)

    def shell(self, commands, **variables):
        """As `Index.shell`, with this environment active."""
        variables["VIRTUAL_ENV"] = str(self.python.parents[1])
        return self._index.shell(commands, self.folder, [self.python.parent], **variables)

    def unlink(self, *names):
        for package in list(distributions(path=[str(self.site)])):
            for top in _tops(package) if package.name in names else ():
                (shutil.rmtree if top.endswith(".dist-info") else os.unlink)(self.site / top)

    def cairn_packages(self):
        found = {each.name: each.version for each in distributions(path=[str(self.site)])}
        assert found["vllm"] == version("vllm")
        return {name for name in found if "cairn" in name}


def _tops(package):
    return {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}


@pytest.fixture(scope="session")
def new_environment(tmp_path_factory, index):
    return lambda: Environment(tmp_path_factory.mktemp("outside"), index)
