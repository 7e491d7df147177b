"""Hosts with a card and something missing, made of files."""

import sys
from types import SimpleNamespace

import pytest

from vllm_cairn import StartupError, startup
from vllm_cairn._cli import main
from vllm_cairn_ascend import _installation


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A healthy host with two cards, for a test to break."""
    files = {
        "dev/davinci0": "",
        "dev/davinci3": "",
        "dev/davinci_manager": "",
        "usr/local/Ascend/driver/version.info": "Version=25.2.0\n",
        "cann/x86_64-linux/ascend_toolkit_install.info": "package_name=cann\nversion=9.1.0\n",
        "torch/lib/libc10.so": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    versions = {"torch": "2.14.0+cpu", "torch-npu": "2.14.0"}
    specs = {"torch": SimpleNamespace(origin=tmp_path / "torch/__init__.py")}
    monkeypatch.setattr(_installation, "_ROOT", tmp_path)
    monkeypatch.setattr(_installation, "_version", lambda package: versions.get(package, ""))
    monkeypatch.setattr(_installation, "find_spec", specs.get)
    monkeypatch.setattr(_installation, "_CANN_LIBRARIES", ["libc.so.6"])
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    monkeypatch.delenv("CAIRN_DEVICE")
    return SimpleNamespace(root=tmp_path, versions=versions)


def refusal():
    offer = startup.device_offer(startup.compose())
    assert offer.name == "ascend"
    with pytest.raises(StartupError) as raised:
        offer.load()
    return str(raised.value)


def test_a_healthy_host(host):
    assert [(f.subject, f.found.split()[0], f.remedy) for f in _installation.findings()] == [
        ("Ascend cards", "0,", None),
        ("Ascend driver", "25.2.0", None),
        ("torch build", "CPU", None),
        ("torch_npu", "2.14.0", None),
        ("CANN", "9.1.0", None),
    ]


def test_a_card_without_cann_does_not_fall_back(host, monkeypatch, install_plugin):
    install_plugin(
        "other",
        """
        from vllm_cairn import DeviceOffer

        @hookimpl
        def cairn_devices():
            return [DeviceOffer("always", object)]
        """,
    )
    monkeypatch.setattr(_installation, "_CANN_LIBRARIES", ["libabsent.so"])
    message = refusal()
    assert "CANN: does not load: libabsent.so" in message
    assert "source set_env.sh" in message


def test_a_cuda_build_of_torch(host):
    (host.root / "torch/lib/libc10_cuda.so").touch()
    assert "a CUDA build, in which torch_npu aborts" in refusal()


@pytest.mark.parametrize(("version", "found"), [("", "not installed"), ("2.13.0", "not made for")])
def test_a_torch_npu_that_does_not_fit(host, version, found):
    host.versions["torch-npu"] = version
    message = refusal()
    assert found in message
    assert "Install torch-npu==2.14.*" in message


def test_an_import_that_fails_all_the_same(host, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert "torch_npu failed to import" in refusal()


def test_doctor_lists_each_problem_with_its_remedy(host, monkeypatch, capsys):
    assert main(["doctor"]) == 0
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "0;1")
    monkeypatch.delenv("ASCEND_HOME_PATH")
    assert main(["doctor"]) == 1
    advice = capsys.readouterr().out.split("What to do:")[1]
    assert "- Ascend cards: Set the variable to card numbers" in advice
    assert "- CANN: Install the CANN toolkit" in advice
