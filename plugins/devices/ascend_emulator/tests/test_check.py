"""`cairn check` on emulated cards."""

import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def check(*arguments):
    """Its status, what ran each line with its result, and each contest's times.

    They go by the first two columns. A provider that is not in use counts only if it fails.
    """
    program = "import sys; from vllm_cairn._cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "check", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    rows = [re.split(r"  +", line) for line in done.stdout.splitlines()]
    end = next((n for n, row in enumerate(rows) if "FASTEST" in row), len(rows))
    lines = {}
    for row in (row for row in rows[:end] if len(row) > 2):
        by, result = lines.get((row[0], row[1]), (row[2], "ok"))
        lines[row[0], row[1]] = by, row[-1] if result == "ok" else result
    return done.returncode, lines, {(r[0], r[1]): r[3] for r in rows[end + 1 :] if len(r) > 3}


def run_by(lines, what):
    return [by for (name, _), (by, _) in lines.items() if name == what]


@pytest.mark.parametrize(
    ("card", "fused"),
    [("a2", {"linear_scatter", "linear_sum"}), ("a3", {"linear_scatter", "exchange_on_device"})],
)
def test_two_cards_pass_and_exit_cleanly(monkeypatch, request, card, fused):
    if card == "a3":  # Interpreting the kernels takes minutes, and they are the same on both.
        request.getfixturevalue("without_triton")
    monkeypatch.setenv("CAIRN_EMULATOR_CARD", card)
    status, lines, timed = check("--cards", "2")
    assert status == 0, lines
    assert run_by(lines, "paged_attention") == ["ascend"] * 13
    providers = {each.split()[0] for times in timed.values() for each in times.split(", ")}
    assert providers == ({"ascend", "triton", "portable"} if card == "a2" else set())
    exchanges = {
        what for (what, case), (by, _) in lines.items() if "2 ranks" in case and by == "ascend"
    }
    assert exchanges == fused | {"all_reduce", "all_gather", "reduce_scatter", "all_to_all"}
    assert {case for what, case in lines if what.startswith("tiny ")} == {
        *("eager", "FULL_DECODE_ONLY", "FULL", "PIECEWISE", "sampling", "grammar", "drafts"),
        *("hybrid", "2 ranks", "FlashComm, 2 ranks", "experts, 2 ranks"),
    }


@pytest.mark.usefixtures("without_triton")
def test_faults_fail_their_own_lines(install_plugin):
    install_plugin(
        "faults",
        """
        @hookimpl
        def cairn_slots():
            import torch, torch_npu
            from vllm_cairn import generation
            from vllm_cairn._builtin import sampler

            generation.apply_grammars = lambda *arguments: None
            keys_of = sampler._keys_of
            sampler._keys_of = lambda draw: keys_of(draw)[::-1]
            if torch.distributed.get_rank():
                right = torch_npu.npu_mm_all_reduce_base
                torch_npu.npu_mm_all_reduce_base = lambda *arguments: -right(*arguments)
        """,
    )
    status, lines, _ = check("--cards", "2")
    failed = {line for line, (_, result) in lines.items() if result.startswith("FAILED")}
    assert status == 1
    assert failed == {
        ("tiny qwen3", "grammar"),
        ("tiny qwen3", "sampling"),
        ("linear_sum", "2 ranks, 512 by 1024"),
    }


@pytest.mark.usefixtures("without_triton")
def test_a_rank_that_leaves_the_others_stuck_and_a_kernel_that_only_the_trial_finds(install_plugin):
    install_plugin(
        "faults",
        """
        @hookimpl
        def cairn_slots():
            import torch, torch_npu

            if not hasattr(right := torch_npu.npu_swiglu, "planted"):
                torch_npu.npu_swiglu = lambda x: right(x) + (x.shape[1] == 1024)
                torch_npu.npu_swiglu.planted = True

        @hookimpl
        def cairn_examples():
            import torch, torch_npu

            if torch.distributed.is_initialized() and torch.distributed.get_rank():
                torch_npu.npu_mm_reduce_scatter_base = None
        """,
    )
    status, lines, _ = check("--cards", "2")
    assert status == 1
    assert lines["tiny qwen3", "2 ranks"][1].startswith("FAILED")
    assert lines["tiny qwen3", "FULL"][1].endswith("dropped the kernels of act_and_mul")
    assert lines["act_and_mul", "silu"] == ("ascend", "ok")
