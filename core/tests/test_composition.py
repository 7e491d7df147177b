"""Finding, selecting and combining plugins."""

import json
import subprocess
import sys

import pytest

from vllm_cairn import StartupError, startup
from vllm_cairn._cli import main
from vllm_cairn._compose.composition import catalogue

LORA = """
    @hookimpl
    def cairn_features():
        return ["lora"]
"""


def device(name, priority=0, present=True):
    return f"""
        from vllm_cairn import DeviceOffer

        @hookimpl
        def cairn_devices():
            return [DeviceOffer("{name}", object, {priority}, lambda: {present})]
    """


@pytest.fixture
def compose(monkeypatch):
    def with_selection(selection):
        monkeypatch.setenv("CAIRN_PLUGINS", selection)
        return startup.compose()

    return with_selection


def names(composed):
    return [plugin.name for plugin in composed.selection.plugins]


def test_selecting_a_plugin_brings_what_it_requires(install_plugin, compose):
    install_plugin("top", "", requires=["vllm-cairn-base>=1", "numpy", 'absent; extra == "x"'])
    install_plugin("base", "")
    install_plugin("other", "")
    assert names(compose("top")) == ["base", "top"]
    assert {"base", "top", "other"} <= set(names(compose("")))
    assert "other" not in names(compose("-other"))


def test_a_plugin_that_is_left_out_is_not_imported(install_plugin, compose):
    install_plugin("broken", "raise ImportError('no libfoo')")
    assert "broken" not in names(compose("-broken"))


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ("bsae", "names 'bsae', which is not installed. Did you mean 'base'"),
        ("top,-base", "mixes plugins"),
        ("-base", "vllm-cairn-top requires vllm-cairn-base, which CAIRN_PLUGINS leaves out"),
    ],
)
def test_bad_selections(install_plugin, compose, selection, message):
    install_plugin("top", "", requires=["vllm-cairn-base"])
    install_plugin("base", "")
    with pytest.raises(StartupError, match=message):
        compose(selection)


@pytest.mark.parametrize(
    ("source", "requires", "message"),
    [
        ("", ["vllm-cairn>=99"], r"vllm-cairn-a 1.0 requires vllm-cairn>=99, but 0\.1"),
        ("", ["vllm-cairn-gone"], "requires vllm-cairn-gone, which is not installed. Install"),
        ("import libfoo", [], "vllm-cairn-a 1.0.*No module named 'libfoo'.*CAIRN_PLUGINS=-a"),
        (
            "@hookimpl\ndef cairn_stage(): ...",
            [],
            "vllm-cairn-a implements 'cairn_stage'.*Did you mean 'cairn_stages'",
        ),
        ("@hookimpl\ndef cairn_stages(devise): ...", [], "vllm-cairn-a has a faulty hook.*devise"),
        (
            "@hookimpl(wrapper=True)\ndef cairn_sampler(): return (yield)",
            [],
            "vllm-cairn-a wraps 'cairn_sampler'",
        ),
        ("@hookimpl(hookwrapper=True)\ndef cairn_stages(): yield", [], "vllm-cairn-a wraps"),
    ],
)
def test_faulty_plugins(install_plugin, compose, source, requires, message):
    install_plugin("a", source, requires=requires)
    with pytest.raises(StartupError, match=message):
        compose("a")


def test_a_plugin_on_demand_waits_for_its_requirement(install_plugin, compose, monkeypatch, capsys):
    install_plugin("top", "", requires=["vllm-cairn-mid"], keywords="vllm,cairn-on-demand")
    install_plugin("mid", "", requires=["vllm-cairn-gone"], keywords="cairn-on-demand")
    install_plugin("other", "")
    monkeypatch.delenv("CAIRN_PLUGINS", raising=False)
    assert {p.name for p in startup.compose().selection.plugins} & {"top", "mid", "other"} == {
        "other"
    }
    cause = "vllm-cairn-mid requires vllm-cairn-gone, which is not installed"
    monkeypatch.setitem(catalogue()["features"], "tops", "vllm-cairn-top")
    assert cause in startup.compose().hint("features", "tops")
    assert main(["plugins"]) == 0
    assert capsys.readouterr().out.count(cause) == 2
    with pytest.raises(StartupError, match=cause):
        compose("top")

    install_plugin("always", "", requires=["vllm-cairn-top"])
    with pytest.raises(StartupError, match=cause):
        compose("")


def test_two_packages_with_one_plugin_name(install_plugin, compose):
    install_plugin("a", "", package="second")
    install_plugin("a", "", package="first")
    with pytest.raises(StartupError, match="first and second both install a plugin named 'a'"):
        compose("a")


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_two_claims_on_one_role_name_both_packages(install_plugin, compose, order):
    for name in order:
        install_plugin(name, LORA)
    with pytest.raises(StartupError, match=r"vllm-cairn-a and vllm-cairn-b both .* feature 'lora'"):
        compose(",".join(order)).features()


def test_a_plugin_replaces_a_default_of_cores(install_plugin, compose):
    install_plugin("a", "@hookimpl\ndef cairn_models(): return {'LlamaForCausalLM': 'a:Llama'}")
    install_plugin("b", "")
    assert compose("a").roles("cairn_models", "model {}")["LlamaForCausalLM"] == "a:Llama"
    assert compose("b").roles("cairn_models", "model {}")["LlamaForCausalLM"].startswith("vllm.")


def test_offers_are_sorted_by_their_order_and_not_by_plugin(install_plugin, compose):
    for name, order in ("a", 5), ("b", 1), ("c", 5):
        install_plugin(
            name,
            f"""
            from types import SimpleNamespace

            @hookimpl
            def cairn_stages():
                return [SimpleNamespace(order={order}, name="{name}")]
            """,
        )
    assert [stage.name for stage in compose("c,b,a").ordered("cairn_stages")] == ["b", "a", "c"]


def test_the_best_device_present_is_chosen_unless_one_is_named(
    install_plugin, compose, monkeypatch
):
    install_plugin("a", device("slow"))
    install_plugin("b", device("fast", priority=5))
    install_plugin("c", device("absent", priority=9, present=False))

    def chosen(name, selection="a,b,c"):
        monkeypatch.setenv("CAIRN_DEVICE", name)
        return startup.device_offer(compose(selection)).name

    assert (chosen(""), chosen("slow")) == ("fast", "slow")
    with pytest.raises(StartupError, match="Did you mean 'fast'"):
        chosen("fsat")
    with pytest.raises(StartupError, match=r"No plugin provides a device.*vllm-cairn-cpu"):
        chosen("", "c")


def test_the_plugins_command(install_plugin, monkeypatch, capsys):
    install_plugin("a", LORA, version="2.5")
    install_plugin("b", "")
    monkeypatch.setenv("CAIRN_PLUGINS", "-b")

    assert main(["plugins", "--json"]) == 0
    listed = {plugin["name"]: plugin for plugin in json.loads(capsys.readouterr().out)["plugins"]}
    assert listed["a"] == {
        "name": "a",
        "package": "vllm-cairn-a",
        "version": "2.5",
        "enabled": True,
        "hooks": ["cairn_features"],
    }
    assert not listed["b"]["enabled"]

    assert main(["plugins"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["a", "vllm-cairn-a", "2.5", "features"] in lines

    monkeypatch.setenv("CAIRN_PLUGINS", "nothing")
    assert main(["plugins"]) == 1
    assert "'nothing', which is not installed" in capsys.readouterr().err


def test_finding_plugins_imports_neither_torch_nor_vllm():
    program = (
        "import sys; from vllm_cairn._cli import main; assert main(['plugins']) == 0;"
        "assert not {'torch', 'vllm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_doctor_reports_a_broken_plugin_and_a_plugins_findings(install_plugin, monkeypatch, capsys):
    findings = """
        from vllm_cairn import Finding

        @hookimpl
        def cairn_findings():
            return [Finding("fan", "stopped", "Start it.")]
    """
    install_plugin("a", findings)
    install_plugin("broken", "import libfoo")
    for selection, advice in ("a", "- fan: Start it."), ("broken", "CAIRN_PLUGINS=-broken"):
        monkeypatch.setenv("CAIRN_PLUGINS", selection)
        assert main(["doctor"]) == 1
        assert advice in capsys.readouterr().out


def test_a_hook_of_a_later_core_may_be_optional(install_plugin, compose):
    install_plugin("a", "@hookimpl(optionalhook=True)\ndef cairn_teleport(where): ...")
    assert compose("a").hooks_of("a") == ["cairn_teleport"]


def test_a_plugin_adds_a_command_and_a_flag(install_plugin, monkeypatch, capsys):
    commands = """
        from vllm_cairn import Command

        @hookimpl
        def cairn_commands():
            size = lambda parser: parser.add_argument("size", type=int)
            return [
                Command("stack", "", lambda options: options.size, size),
                Command("doctor --fan", "", lambda options: 9),
            ]
    """
    install_plugin("a", commands)
    install_plugin("broken", "import libfoo")
    monkeypatch.setenv("CAIRN_PLUGINS", "broken")
    assert (main(["stack", "7"]), main(["doctor", "--fan"])) == (7, 9)
    install_plugin("b", commands)
    assert main(["stack", "7"]) == 1
    assert "vllm-cairn-a and vllm-cairn-b both provide the command" in capsys.readouterr().err
    monkeypatch.setenv("CAIRN_PLUGINS", "-b,-devtools")
    assert (main(["stack", "7"]), main(["new-plugin"])) == (7, 1)
    assert "vllm-cairn-devtools" in capsys.readouterr().err
