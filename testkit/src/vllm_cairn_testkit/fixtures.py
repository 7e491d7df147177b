"""The pytest plugin. It imports torch and vLLM only for the tests that need them."""

import gc
import os
import sys
import tempfile
import textwrap
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from vllm_cairn_testkit import PRIVATE_ENVIRONMENT

__all__ = [
    "install_drafter",
    "install_plugin",
    "scripted",
    "tiny_llama",
    "tiny_qwen3",
    "tiny_windowed",
]


def pytest_configure() -> None:
    os.environ.update(PRIVATE_ENVIRONMENT)
    os.environ.setdefault("CAIRN_DEVICE", "cpu")  # Or Cairn would stay out on a host with a GPU.
    os.environ.setdefault("CAIRN_FIXED_DRAFTS", "1")  # Or their number would depend on the clock.
    gc.set_threshold(100_000)  # Importing vLLM makes millions of objects, and little garbage.


def pytest_sessionfinish() -> None:
    """Keep pytest and Python from spending seconds on collections as they end."""
    gc.freeze()


def pytest_sessionstart(session: pytest.Session) -> None:
    """Every run tries the kernels anew, and leaves no verdict to the user's own engines."""
    verdicts = tempfile.TemporaryDirectory()
    session.config.add_cleanup(verdicts.cleanup)
    os.environ["CAIRN_VERDICTS"] = verdicts.name


def _tiny(folders: pytest.TempPathFactory, model_type: str, **config: Any) -> str:
    from vllm_cairn_testkit.checkpoints import tiny_checkpoint

    return tiny_checkpoint(folders.mktemp(model_type), model_type, **config)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory: pytest.TempPathFactory) -> str:
    """Multi-query attention, with a tied head."""
    return _tiny(tmp_path_factory, "llama", num_key_value_heads=1, tie_word_embeddings=True)


@pytest.fixture(scope="session")
def tiny_qwen3(tmp_path_factory: pytest.TempPathFactory) -> str:
    """Grouped-query attention, with norms on queries and keys."""
    return _tiny(tmp_path_factory, "qwen3", head_dim=32)


@pytest.fixture(scope="session")
def tiny_windowed(tmp_path_factory: pytest.TempPathFactory) -> str:
    """Gemma 2: sliding-window and full layers in turn, with soft caps low enough to matter."""
    return _tiny(
        tmp_path_factory,
        "gemma2",
        num_hidden_layers=4,
        sliding_window=21,
        query_pre_attn_scalar=16,
        attn_logit_softcapping=3.0,
        final_logit_softcapping=6.0,
    )


@pytest.fixture
def install_plugin(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Callable[..., None]]:
    """install_plugin(name, source, requires=(), version="1.0", package=None, keywords="").

    The package is `vllm-cairn-{name}` unless given. It lasts one test, and child processes see it.
    """
    modules = []

    def install(
        name: str,
        source: str,
        requires: Sequence[str] = (),
        version: str = "1.0",
        package: str | None = None,
        keywords: str = "",
    ) -> None:
        package = package or f"vllm-cairn-{name}"
        module = f"plugin_{uuid.uuid4().hex}"
        modules.append(module)
        site = tmp_path / module
        site.mkdir()
        header = "from vllm_cairn import hookimpl\n"
        (site / f"{module}.py").write_text(header + textwrap.dedent(source))
        metadata = site / f"{package.replace('-', '_')}-{version}.dist-info"
        metadata.mkdir()
        fields = ["Metadata-Version: 2.1", f"Name: {package}", f"Version: {version}"]
        fields += [f"Keywords: {keywords}"]
        fields += [f"Requires-Dist: {requirement}" for requirement in requires]
        (metadata / "METADATA").write_text("\n".join(fields) + "\n")
        (metadata / "entry_points.txt").write_text(f"[vllm_cairn]\n{name} = {module}\n")
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture
def install_drafter(install_plugin: Callable[..., None]) -> Callable[[str], None]:
    """install_drafter(source), for a plugin with a speculative method that vLLM does not know."""

    def install(source: str) -> None:
        from vllm.plugins import load_plugins_by_group

        install_plugin("drafter", source)
        for register in load_plugins_by_group("vllm.general_plugins").values():
            register()  # vLLM does this only once in a process.

    return install


@pytest.fixture
def scripted(install_drafter: Callable[[str], None]) -> None:
    """Offers the speculative method of `scripted.script`."""
    install_drafter(
        """
        @hookimpl
        def cairn_drafters():
            return {"scripted": "vllm_cairn_testkit.scripted:ScriptedDrafter"}
        """
    )
