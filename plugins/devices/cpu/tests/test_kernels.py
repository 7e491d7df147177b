"""Each native kernel against its operation's portable definition."""

import subprocess

import pytest
import torch

from vllm_cairn import ops
from vllm_cairn.kernels import kernel_calls
from vllm_cairn_cpu._native import library_path

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])

pytestmark = pytest.mark.usefixtures("library")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def check(operation, *arguments):
    expected = operation.portable(*arguments)
    torch.testing.assert_close(operation(*arguments), expected)
    assert list(kernel_calls()[operation.name]) == ["cpu"]


@every_dtype
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 32), (97, 45), (4200, 130)])
def test_linear(dtype, outputs, inputs):
    matrix, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs).to(dtype)
    weight = ops.pack_weight(matrix, True)
    assert weight.format != "plain"
    for rows in 0, 1, 2, 3, 7, 13, 600:
        x = torch.randn(rows, inputs + 3).to(dtype)[:, 3:]
        exact = x.double() @ matrix.double().T
        unrounded = ops.linear(x, weight, None, torch.float32)
        torch.testing.assert_close(unrounded, exact.float(), rtol=1e-5, atol=1e-4)
        assert torch.equal(ops.linear(x, weight, bias, dtype), (unrounded + bias).to(dtype))


@every_dtype
def test_linear_gives_a_row_the_same_bits_in_any_batch(dtype):
    weight = ops.pack_weight(torch.randn(200, 300).to(dtype), True)
    x = torch.randn(50, 300).to(dtype)
    together = ops.linear(x, weight, None, torch.float32)
    for rows in range(1, 15):
        assert torch.equal(ops.linear(x[-rows:], weight, None, torch.float32), together[-rows:])


def test_linear_takes_any_leading_dimensions_and_refuses_a_wrong_width():
    matrix, x = torch.randn(8, 5), torch.randn(5, 2, 3).permute(1, 2, 0)
    weight = ops.pack_weight(matrix, True)
    torch.testing.assert_close(ops.linear(x, weight, None, torch.float32), x @ matrix.T)
    with pytest.raises(ValueError, match=r"'columns': 5.*\[2, 4\]"):
        ops.linear(torch.randn(2, 4), weight, None, torch.float32)


def test_fp32_weights_shrink_only_when_nothing_is_lost():
    matrix = torch.randn(64, 32).bfloat16().float()
    assert ops.pack_weight(matrix, True).data.dtype is torch.bfloat16
    assert torch.equal(ops.embed(torch.arange(64), ops.pack_weight(matrix, True)), matrix)
    matrix[63, 31] = 1.0001
    assert ops.pack_weight(matrix, True).data.dtype is torch.float32


@every_dtype
def test_embed(dtype):
    matrix, tokens = torch.randn(4200, 45).to(dtype), torch.randperm(4200)
    assert torch.equal(ops.embed(tokens, ops.pack_weight(matrix, True)), matrix[tokens])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_are_exact_for_every_value(dtype):
    def same(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)

    # The second row keeps the matrix in fp32: products of bf16 pairs flush subnormals to zero.
    one = ops.pack_weight(torch.tensor([[1.0], [1.0001]]), True)
    narrow = torch.arange(2**16).to(torch.int16).view(dtype)[:, None]
    same(ops.linear(narrow, one, None, torch.float32)[:, :1], narrow.float())
    midpoints = (narrow[1:].float() + narrow[:-1].float()) / 2
    wide = torch.cat([midpoints, midpoints * 1.0001, midpoints * 0.9999, torch.tensor([[65520.0]])])
    same(ops.linear(wide, one, None, dtype)[:, :1], wide.to(dtype))


@every_dtype
@pytest.mark.parametrize("width", [1, 37, 576])
def test_norms(dtype, width):
    x, residual = torch.randn(2, 40, width).to(dtype)
    scale = torch.randn(width)
    for weight in None, scale, scale.to(dtype):
        check(ops.rms_norm, x, weight, 1e-5)
        check(ops.add_rms_norm, x, residual, weight, 1e-5)
    heads = torch.randn(9, 7, width).to(dtype)[:, 2:5]
    check(ops.rms_norm, heads, scale, 1e-6)


@every_dtype
@pytest.mark.parametrize("adjacent", [False, True])
@pytest.mark.parametrize(("width", "span"), [(64, 64), (80, 20), (6, 6)])
def test_rotate(dtype, adjacent, width, span):
    x = torch.randn(70, 6, width).to(dtype)[:, 1:4]
    check(ops.rope, x, torch.randint(99, (70,)), torch.randn(99, span).to(dtype), adjacent)


@every_dtype
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gate(dtype, activation):
    x = 3 * torch.randn(90, 2 * 101)
    x[0, :4] = torch.tensor([200.0, -200.0, 0.0, -88.0])
    check(ops.act_and_mul, x.to(dtype), activation)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_gelu(dtype):
    x = (3 * torch.randn(2, 5, 37)).to(dtype)
    torch.testing.assert_close(ops.gelu_tanh(x), ops.gelu_tanh.portable(x))
    assert set(kernel_calls()["gelu_tanh"]) == {"cpu"}


@pytest.mark.parametrize("vocabulary", [1, 37, 4096])
def test_the_checks_of_a_draw(vocabulary):
    logits = torch.randn(5, vocabulary) - 9
    logits[1, -1], logits[2, 0], logits[3, 0], logits[4] = (torch.nan,) * 2 + (
        torch.inf,
        -torch.inf,
    )
    tokens = torch.randint(vocabulary, (5,))
    found = ops.draw_checks(logits, tokens, ops.highest_logits(logits))
    wanted = torch.stack([logits.amax(1), logits[range(5), tokens]])
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    assert {*kernel_calls()["highest_logits"], *kernel_calls()["draw_checks"]} == {"cpu"}


def test_what_a_kernel_declines_runs_portably_and_is_logged_once(caplog, monkeypatch):
    monkeypatch.setattr("vllm_cairn.kernels._log.handlers", [caplog.handler])
    monkeypatch.setattr("vllm_cairn.kernels._log.propagate", False)
    caplog.set_level("INFO", "vllm.cairn")
    x = torch.randn(6, 4).T
    for _ in range(2):
        torch.testing.assert_close(ops.rms_norm(x, None, 0), torch.rms_norm(x, (6,), eps=0))
    assert kernel_calls()["rms_norm"] == {"portable": 2}
    assert len(caplog.messages) == 1
    assert "rms_norm" in caplog.text


@pytest.mark.parametrize("vocabulary", [1, 37, 5000])
@pytest.mark.parametrize("texture", ["smooth", "tied", "masked", "steep"])
def test_truncate(vocabulary, texture):
    settings = torch.cartesian_prod(
        torch.tensor([0.3, 1.0]),
        torch.tensor([0, 0.03, 1]),
        torch.tensor([0.0, 1, 20, 9999]),
        torch.tensor([1e-6, 0.51, 0.93, 1]),
    )
    temperature, min_p, top_k, top_p = settings.T.contiguous().numpy()
    cutoffs = ops.Cutoffs(temperature, min_p, top_k.astype("int64").clip(max=vocabulary), top_p)
    logits = torch.randn(len(settings), vocabulary + 5)[:, :vocabulary]
    if texture == "tied":
        logits.round_()
    if texture == "masked":
        logits[:, 3:] = -torch.inf
    if texture == "steep":
        logits *= 100
    expected = logits.clone()
    ops.top_k_top_p.portable(expected, cutoffs)
    ops.top_k_top_p(logits, cutoffs)
    assert torch.equal(logits, expected)
    assert list(kernel_calls()["top_k_top_p"]) == ["cpu"]


@pytest.mark.parametrize("vocabulary", [1, 37, 5000])
def test_draw(vocabulary):
    logits = torch.randn(500, vocabulary).round(decimals=1)
    logits[:100, 1::2] = -torch.inf
    keys = torch.randint(2**32, (500, 2))
    keys[::5] = -1
    check(ops.gumbel_sample, logits, keys)
    check(ops.gumbel_sample, logits, None)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_still_give_a_token_of_the_vocabulary(value):
    logits = torch.randn(2, 50)
    logits[0], logits[1, ::3] = value, value
    half = torch.full((2,), 0.5).numpy()
    ops.top_k_top_p(logits, ops.Cutoffs(half, half, torch.tensor([5, 5]).numpy(), half))
    tokens = ops.gumbel_sample(logits, torch.ones(2, 2).long())
    assert all(0 <= token < 50 for token in tokens)


def test_the_kernels_are_linked_against_neither_torch_nor_python():
    libraries = list(library_path("portable").parent.glob("*.so"))
    needed = subprocess.check_output(["ldd", *libraries], text=True)
    linked = [line.split()[0] for line in needed.splitlines() if "=>" in line]
    assert linked
    assert not [name for name in linked if "torch" in name or "c10" in name or "python" in name]
