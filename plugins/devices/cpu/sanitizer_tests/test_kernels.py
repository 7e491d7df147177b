"""Every kernel on random and edge arguments. A finding of the sanitizers ends the process."""

import re
from pathlib import Path

import attrs
import pytest
import torch
from cases import CASES
from sampler import Sampler
from tensors import misfits, replaced, tensors_in

from vllm_cairn.kernels import install_kernels, kernel_calls
from vllm_cairn_cpu._aten import KERNEL, launches
from vllm_cairn_cpu._kernels import kernels_of
from vllm_cairn_cpu._native import Library

SEEDS = range(21)  # Each dtype with each number of tokens.
# Those of the recurrences' own tests. In 16 bits, definitions round between their steps.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.08}
WILD = -(2**63), -(2**31), -2, -1, 0, 1, 2, 17, 1000, 2**31 - 1, 2**63 - 1

every_case = pytest.mark.parametrize(("operation", "make"), CASES.values(), ids=CASES)


@pytest.fixture
def library(library_file):
    return Library(library_file, threads=3)


@pytest.fixture
def kernels(library):
    yield kernels_of(library)
    install_kernels([])


def arguments_for(kernels, make, seed):
    install_kernels(kernels)
    return make(Sampler(seed))


def natively(operation, arguments):
    result = operation(*arguments)
    assert set(kernel_calls()[operation.name]) == {"cpu"}
    return result


def effects(result, arguments):
    """Without packed weights, and without block 0 of a cache, which may take any writes."""
    found = tensors_in([result, arguments])
    return {
        path: tensor[1:] if path[-1] in ("keys", "values", "key_scales", "value_scales") else tensor
        for path, tensor in found.items()
        if path[-1] not in ("data", "codes", "scales", "zeros")
    }


def assert_alike(found, wanted, seed, what=""):
    limit = TOLERANCES[Sampler(seed).dtype]
    torch.testing.assert_close(
        found, wanted, atol=limit, rtol=limit, msg=lambda text: f"Seed {seed} {what}: {text}"
    )


def forms(result):
    return [(tensor.shape, tensor.dtype) for tensor in tensors_in(result).values()]


def scatter(tensor, values, share):
    drawn = values[torch.randint(len(values), tensor.shape)]
    tensor.copy_(torch.where(torch.rand(tensor.shape) < share, drawn, tensor))


@every_case
def test_a_kernel_gives_what_the_definition_does(kernels, operation, make):
    for seed in SEEDS:
        arguments = arguments_for(kernels, make, seed)
        result = natively(operation, arguments)
        plain = arguments_for([], make, seed)
        if Sampler(seed).tokens:
            assert_alike(effects(result, arguments), effects(operation(*plain), plain), seed)
        else:  # Not every definition takes an empty step.
            assert not any(each.any() for each in tensors_in(result).values())
            assert_alike(effects(None, arguments), effects(None, plain), seed)


@every_case
def test_values_that_are_not_finite_give_indexes_in_range(kernels, operation, make):
    for seed in SEEDS:
        usual = natively(operation, arguments_for(kernels, make, seed))
        arguments = arguments_for(kernels, make, seed)
        for tensor in tensors_in(arguments).values():
            if tensor.is_floating_point():
                most = torch.finfo(tensor.dtype).max
                odd = torch.tensor([torch.nan, torch.inf, -torch.inf, most, -most])
                scatter(tensor, odd if seed % 2 else odd[seed % 5, None], (0.02, 0.3, 1)[seed // 7])
        result = natively(operation, arguments)
        assert forms(result) == forms(usual)
        if operation.name in ("gumbel_sample", "route"):
            chosen = result if operation.name == "gumbel_sample" else result[1]
            assert ((chosen >= 0) & (chosen < arguments[0].shape[1])).all()
        if operation.name.endswith("select_entries"):
            *_, cache, _, out = arguments
            assert ((out >= -1) & (out < cache.index.seen[: len(out), None])).all()


@every_case
def test_wild_indexes_stay_inside_the_memory(kernels, operation, make):
    for seed in SEEDS:
        usual = natively(operation, arguments_for(kernels, make, seed))
        for path, tensor in tensors_in(arguments_for(kernels, make, seed)).items():
            if tensor.dtype in (torch.int32, torch.int64):
                arguments, limits = arguments_for(kernels, make, seed), torch.iinfo(tensor.dtype)
                wild = torch.tensor(WILD).clamp(limits.min, limits.max).to(tensor.dtype)
                scatter(tensors_in(arguments)[path], wild, 0.5)
                assert forms(natively(operation, arguments)) == forms(usual)


@every_case
def test_a_misfit_is_refused_or_served_correctly(kernels, operation, make):
    own, refused = [kernel for kernel in kernels if kernel.target.name == operation.name], 0
    for seed in 0, 3, 4:
        for path, tensor in tensors_in(arguments_for(kernels, make, seed)).items():
            usual = arguments_for(kernels, make, seed)
            for change, misfit in misfits(tensor):
                arguments = replaced(usual, path, misfit)
                kernel = next((each for each in own if each.accepts(*arguments)), None)
                try:
                    result = kernel and kernel.run(*arguments)
                except ValueError:
                    kernel = None
                refused += kernel is None
                if kernel is None:
                    continue
                # Only these changes keep the values, and so the definition's answer.
                if change in ("with gaps", "transposed") and path[-1] not in ("data", "codes"):
                    plain = arguments_for([], make, seed)
                    wanted = effects(operation(*plain), plain)
                    assert_alike(effects(result, arguments), wanted, seed, f"{path} {change}")
                usual = arguments_for(kernels, make, seed)  # It may have worked in place.
    assert refused


def check_aten_calls(library, seed):
    s, aten = Sampler(seed), torch.ops.aten
    x, y = s.strided(2, s.tokens or 1, s.width())
    calls = {aten.add.Tensor: (x, y), aten.clone.default: (x,), aten.cat.default: ([x, y], 1)}
    for operation, arguments in calls.items():
        expected = operation(*arguments)
        out = torch.full_like(expected, torch.nan)
        for fields in launches(operation, arguments, {}, out):
            library.launch(KERNEL, *fields)
        assert torch.equal(out, expected)


def test_sums_and_copies_equal_torchs(library):
    for seed in SEEDS:
        check_aten_calls(library, seed)


def test_every_kernel_has_a_case(library, kernels):
    check_aten_calls(library, 0)
    ran = set()

    def watched(kernel):
        return attrs.evolve(kernel, run=lambda *given: ran.add(kernel) or kernel.run(*given))

    for operation, make in CASES.values():
        operation(*arguments_for(map(watched, kernels), make, 0))
    assert not [kernel.target.name for kernel in kernels if kernel not in ran]
    sources = "".join(file.read_text() for file in Path(__file__).parents[1].glob("csrc/*.cpp"))
    assert set(re.findall(r"CAIRN_KERNEL\((\w+)", sources)) == set(library._kernels)
