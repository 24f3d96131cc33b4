"""Exported programs on their way to other runtimes."""

import pytest
import torch
from torch.export import Dim
from twins import STACK, Model, assert_same, assert_twins_agree, outcome, randn, twins, variant

CASES = [
    ("GRU", STACK, (4, 2, 3)),
    ("GRU", {"batch_first": True, "bias": False}, (2, 4, 3)),
    ("GRU", {}, (4, 3)),
    ("GRUCell", {}, (2, 3)),
    ("GRUCell", {"bias": False}, (3,)),
]


def operators(program):
    return {str(node.target) for node in program.graph.nodes if node.op == "call_function"}


def by_name(module, input):
    """Export may change the order of the parameters."""
    results, grads = outcome(module, input)
    return results, dict(zip(["input", *dict(module.named_parameters())], grads, strict=True))


def ours_in(program):
    return {name for name in operators(program) if "fused_gru" in name}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("kind", "options", "shape"), CASES, ids=str)
def test_a_program_is_fused_until_it_is_decomposed(kernels, kind, options, shape, strict):
    ours, theirs = map(Model, twins(kind, **options))
    program = torch.export.export(ours, (randn(*shape),), strict=strict)
    input = randn(*shape, grad=True)
    assert_same(by_name(program.module(), input), by_name(theirs, input))
    assert kernels.passes == {"forward": 1, "backward": 1}
    decomposed = program.run_decompositions()
    assert not ours_in(decomposed)
    assert_same(by_name(decomposed.module(), input), by_name(theirs, input))


@pytest.mark.parametrize(("kind", "options", "shape"), CASES[::3], ids=str)
def test_an_empty_table_leaves_torchs_own_operator(kind, options, shape):
    programs = [torch.export.export(Model(m), (randn(*shape),)) for m in twins(kind, **options)]
    ours, theirs = (
        {n for n in operators(p.run_decompositions({})) if "gru" in n} for p in programs
    )
    assert ours == theirs


def test_a_dynamic_batch_decomposes_too():
    ours, theirs = map(Model, twins())
    program = torch.export.export(ours, (randn(4, 2, 3),), dynamic_shapes=[{1: Dim("batch")}])
    decomposed = program.run_decompositions()
    assert not ours_in(decomposed)
    assert_twins_agree((decomposed.module(), theirs), randn(4, 7, 3))


@pytest.mark.parametrize("options", [{"reset_after": False}, {"recurrent_dropout": 0.5}], ids=str)
def test_what_torch_lacks_stays_fused(options):
    model, input = Model(variant(**options)), randn(4, 2, 3)
    decomposed = torch.export.export(model, (input,)).run_decompositions()
    assert ours_in(decomposed) == {"fused_gru.gru.default"}
    assert_twins_agree((decomposed.module(), model), input)


def test_a_compiled_program_is_fused(kernels):
    ours, theirs = map(Model, twins())
    input = randn(4, 2, 3)
    module = torch.export.export(ours, (input,)).module()
    assert_same(torch.compile(module, backend="aot_eager", fullgraph=True)(input), theirs(input))
    assert kernels.passes["forward"] == 1


@pytest.mark.slow
def test_aotinductor_stays_fused_at_a_fixed_length(kernels, tmp_path):
    ours, theirs = map(Model, twins())
    input, path = randn(4, 2, 3), str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(torch.export.export(ours, (input,)), package_path=path)
    assert_same(torch._inductor.aoti_load_package(path)(input), theirs(input))
    assert kernels.passes == {"forward": 1}
