"""The kernels that exchange, on as many emulated cards as they need, without an engine."""

import logging
import multiprocessing.connection
import os
import traceback
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch_npu

from vllm_cairn import StartupError
from vllm_cairn.collectives import Group
from vllm_cairn.kernels import install_kernels, kernel_calls
from vllm_cairn.ops import Weight
from vllm_cairn_ascend._kernels import collectives
from vllm_cairn_ascend_emulator._collectives import communicators
from vllm_cairn_ep.ops import exchange_on_device
from vllm_cairn_sp.ops import gather_linear, linear_scatter, linear_sum

WIDTH, CHOICES = 1024, 4
LINKS = {"HCCL_INTRA_PCIE_ENABLE": "1", "HCCL_INTRA_ROCE_ENABLE": "0"}


@pytest.fixture
def on_cards(tmp_path, monkeypatch):
    """Runs `work(group)` on each card. Returns the first one's result, kernels and warnings."""

    def card(rank, size, work, pipe):
        try:
            torch.set_num_threads(1)
            store = dist.FileStore(str(tmp_path / "store"), size)
            dist.init_process_group("hccl", store=store, rank=rank, world_size=size)
            install_kernels(collectives.kernels(device_among(size)))
            with mock.patch.object(logging.getLogger("vllm.cairn"), "warning") as warn:
                result = work(Group(rank, size, dist.group.WORLD))
            warnings = [call.args[0] % call.args[1:] for call in warn.call_args_list]
            pipe.send(SimpleNamespace(result=result, kernels=kernel_calls(), warnings=warnings))
        except BaseException:
            pipe.send(traceback.format_exc())
        pipe.recv()  # A card that left early would cut the others off.

    def run(kind, size, work, **variables):
        for name in "HCCL_BUFFSIZE", *LINKS:
            monkeypatch.delenv(name, raising=False)
        fixed = {"CAIRN_EMULATOR_CARD": kind, "GLOO_SOCKET_IFNAME": "lo"}
        for name, value in (fixed | variables).items():
            monkeypatch.setenv(name, value)
        context, pipes, reports = multiprocessing.get_context("fork"), [], {}
        for rank in range(size):
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=card, args=(rank, size, work, theirs)))
            processes[-1].start()
            pipes.append(ours)
        while waiting := [pipe for pipe in pipes if pipe not in reports]:
            ready = multiprocessing.connection.wait(waiting, 120)
            assert ready, "the cards hang"
            for pipe in ready:
                reports[pipe] = pipe.recv()
                assert not isinstance(reports[pipe], str), reports[pipe]
        return reports[pipes[0]]

    processes = []
    yield run
    for process in processes:
        process.kill()
        process.join()


def device_among(cards, requests=2, experts=4):
    """Of data-parallel engines with one card each."""
    sizes = {"local_world_size": cards, "world_size_across_dp": cards}
    sizes |= {"tensor_parallel_size": 1, "pipeline_parallel_size": 1}
    config = SimpleNamespace(
        model_config=SimpleNamespace(
            is_moe=True,
            hf_text_config=SimpleNamespace(num_experts_per_tok=CHOICES),
            get_num_experts=lambda: experts,
            get_hidden_size=lambda: WIDTH,
        ),
        parallel_config=SimpleNamespace(
            enable_expert_parallel=True,
            eplb_config=SimpleNamespace(num_redundant_experts=0),
            **sizes,
        ),
        compilation_config=SimpleNamespace(max_cudagraph_capture_size=0),
    )
    limits = {"max_tokens": 512, "max_requests": requests, "max_drafts": 0}
    return SimpleNamespace(local_rank=0, settings=SimpleNamespace(vllm_config=config, **limits))


def assert_close(result, expected):
    assert (result.cpu().float() - expected).abs().max() < 0.005 * expected.abs().max()


def exchange(group, most, held=2, run=exchange_on_device):
    """Whether MC2 took a step in which the cards have from 1 to `most` tokens.

    Expert n multiplies by n + 1.
    """
    torch.manual_seed(group.rank)
    tokens, experts = max(1, most - group.rank), held * group.size
    x = torch.randn(tokens, WIDTH).half()
    weights, chosen = torch.rand(tokens, experts).topk(CHOICES)

    def multiply(rows, counts):
        factors = (group.rank * held + 1 + torch.arange(held)).repeat_interleave(counts.cpu())
        rows[: len(factors)] *= factors[:, None].half().to("npu")
        return rows

    choices = [each.to("npu") for each in (x, weights, chosen.int())]
    if (total := run(choices, multiply, experts, most, group)) is not None:
        assert_close(total, x * (weights * (chosen + 1)).sum(1, keepdim=True))
    return total is not None


def overflows(group, most):
    (mc2,) = (
        k for k in collectives.kernels(device_among(2)) if k.target.name.startswith("exchange")
    )
    with pytest.raises(RuntimeError, match="HCCL_BUFFSIZE is too small"):
        exchange(group, most, run=mc2.run)


# By Huawei's formulas, 5 MB hold this many tokens on each card.
@pytest.mark.parametrize(("kind", "cards", "most"), [("a3", 4, 85), ("a2", 16, 8)])
def test_mc2_takes_exactly_the_steps_that_fit_the_buffer(on_cards, kind, cards, most):
    def work(group):
        taken = [exchange(group, tokens) for tokens in (1, most, most + 1)]
        overflows(group, most + 1)
        return taken

    report = on_cards(kind, cards, work, HCCL_BUFFSIZE="5")
    assert (report.result, report.warnings) == ([True, True, False], [])


def prepare(group, settings):
    from vllm_cairn_ascend import _hccl

    world = SimpleNamespace(world_size=group.size, cpu_group=dist.new_group(backend="gloo"))
    _hccl.choose_buffer(settings)
    with mock.patch("vllm.distributed.get_world_group", return_value=world):
        _hccl.prepare_groups(settings)


def test_an_unset_buffer_holds_the_largest_decode_step_for_mc2_alone(on_cards):
    def work(group):
        other = dist.new_group()
        prepare(group, device_among(2, requests=128, experts=512).settings)
        dist.all_reduce(torch.ones(1, device="npu"), group=other)
        taken = [exchange(group, tokens, held=256) for tokens in (128, 129)]
        return taken, [each.buffer >> 20 for each in communicators.values()]

    assert on_cards("a3", 2, work).result == ([True, False], [200, 323])


@pytest.mark.parametrize(
    ("kind", "cards", "name", "value", "message"),
    [
        ("a3", 2, "HCCL_BUFFSIZE", "{}00", r"differ in HCCL_BUFFSIZE: \[100, 200\]"),
        ("a3", 2, "HCCL_BUFFSIZE", "{}GB", "no positive whole number"),
        ("a2", 16, "HCCL_INTRA_PCIE_ENABLE", "{}", "differ in HCCL_INTRA_PCIE_ENABLE"),
    ],
)
def test_variables_that_would_hang_are_refused(on_cards, kind, cards, name, value, message):
    def work(group):
        os.environ[name] = value.format(group.rank + 1)
        with pytest.raises(StartupError, match=message):
            prepare(group, device_among(cards, experts=32).settings)
        return "refused"

    assert on_cards(kind, cards, work, **LINKS).result == "refused"


def test_a_buffer_too_small_for_decoding_is_reported(on_cards):
    report = on_cards("a3", 2, lambda group: exchange(group, 2, held=64), HCCL_BUFFSIZE="1")
    assert report.result is False
    (warning,) = report.warnings
    assert warning.startswith("exchange_on_device ")
    assert "HCCL_BUFFSIZE is 1, and the kernel needs 2 " in warning


@pytest.mark.parametrize(("variables", "algorithm"), [({}, "fullmesh"), (LINKS, "hierarchy")])
def test_mc2_on_16_a2_cards_names_its_algorithm(on_cards, variables, algorithm):
    def work(group):
        name = "npu_moe_distribute_dispatch_v2"
        with mock.patch.object(torch_npu, name, wraps=getattr(torch_npu, name)) as dispatch:
            taken = [exchange(group, 20, held) for held in (24, 25)]
        return taken, dispatch.call_args.kwargs.get("comm_alg")

    assert on_cards("a2", 16, work, **variables).result == ([True, False], algorithm)


def test_rows_that_adapters_widen_beyond_the_card_are_reported(monkeypatch):
    monkeypatch.setenv("CAIRN_EMULATOR_CARD", "a2")
    monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)
    device = device_among(16)
    device.settings.vllm_config.model_config.get_hidden_size = lambda: 7168
    (kernel,) = (k for k in collectives.kernels(device) if k.target is exchange_on_device)

    def objection(width):
        choices = torch.zeros(2, width).half(), *torch.zeros(2, 2, CHOICES)
        arguments = choices, None, 256, 2, Group(0, 16, None)
        assert kernel.accepts(*arguments)
        return kernel.objection(*arguments)

    assert objection(7168) is None
    assert "--lora-target-modules without experts" in objection(7168 + 32)


def test_mc2_stays_off_within_one_a2_host(on_cards):
    assert on_cards("a2", 8, lambda group: exchange(group, 2), **LINKS).result is False


def multiply(operation, group, tokens=272, dtype=torch.float16):
    torch.manual_seed(0)
    x, matrices = torch.randn(group.size, tokens, 256), torch.randn(group.size, 32, 256)
    x, matrices = x.to(dtype), matrices.to(dtype)
    weight = Weight(matrices[group.rank].to("npu"), 32, 256, dtype)
    total = (x.float() @ matrices.float().mT).sum(0)
    expected = {
        linear_sum: total,
        linear_scatter: total.chunk(group.size)[group.rank],
        gather_linear: x.flatten(0, 1).float() @ matrices[group.rank].float().T,
    }
    assert_close(operation(x[group.rank].to("npu"), weight, group), expected[operation])


@pytest.mark.parametrize(
    ("kind", "cards", "operation", "objection"),
    [
        ("a2", 2, linear_sum, None),
        ("a3", 2, linear_sum, "enable_matmul_allreduce has no effect, as only an A2"),
        ("a2", 2, linear_scatter, None),
        ("a3", 2, linear_scatter, None),
        ("a3", 16, linear_scatter, "--tensor-parallel-size 2, 4 or 8"),
    ],
    ids=lambda value: getattr(value, "name", str(value)[:6]),
)
def test_a_product_is_fused_where_the_card_can(on_cards, kind, cards, operation, objection):
    report = on_cards(kind, cards, lambda group: multiply(operation, group))
    assert (operation.name in report.kernels) == (objection is None)
    assert [objection in warning for warning in report.warnings] == [True] * bool(objection)


def test_the_gathering_product_is_never_fused(on_cards):
    report = on_cards("a2", 2, lambda group: multiply(gather_linear, group))
    assert report.kernels["all_gather"] == {"ascend": 1}


@pytest.mark.parametrize(
    "first",
    [
        lambda group: group.all_reduce(torch.ones(2, device="npu")),
        lambda group: multiply(linear_scatter, group),
        lambda group: multiply(linear_sum, group, dtype=torch.float32),
    ],
    ids=["collective", "fused", "unfused"],
)
def test_a_new_group_is_held_to_the_default_buffer(on_cards, first):
    def work(group):
        first(group)
        return [each.buffer >> 20 for each in communicators.values()]

    assert on_cards("a2", 2, work, HCCL_BUFFSIZE="1024").result == [200]


@pytest.mark.parametrize(
    ("budget", "stored_as", "on_host", "remedy"),
    [
        (256, "plain", 2, "--max-num-batched-tokens above 256"),
        (512, "nz", 2, "weight_nz_mode 1"),
        (512, "plain", 1, "within one host"),
    ],
)
def test_a_setting_that_rules_the_fused_sum_out(monkeypatch, budget, stored_as, on_host, remedy):
    monkeypatch.setenv("CAIRN_EMULATOR_CARD", "a2")
    monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)
    device, x = device_among(on_host), torch.ones(budget, 256).half()
    device.settings.max_tokens = budget
    (kernel,) = (k for k in collectives.kernels(device) if k.target.name == "linear_sum")
    arguments = x, Weight(x[:32], 32, 256, x.dtype, stored_as), Group(0, 2)
    assert kernel.accepts(*arguments)
    assert remedy in kernel.objection(*arguments)
