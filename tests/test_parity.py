"""Every backend against nn.GRU and _reference.py."""

import copy

import pytest
import torch
from hypothesis import given, settings
from parity import Case, cases

import fused_gru

STACK = {"num_layers": 2, "bidirectional": True}
VARIANTS = [
    {"reset_after": False},
    {"recurrent_dropout": 0.5},
    {"norm": "layer"},
    {"coupled_gates": True, "residual": True},
    {"reset_after": False, "recurrent_dropout": 0.5, "norm": "layer", "bias": False},
    {"norm": "batch", "zoneout": 0.25},
    {"norm": "batch", "coupled_gates": True, "reset_after": False, "nonlinearity": "relu"},
]


@settings(max_examples=40)
@given(cases(variants=False))
def test_random_standard_cases(backend, case):
    case.check(backend)


@settings(max_examples=100)
@given(cases(variants=True))
def test_random_variants(backend, case):
    case.check(backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("steps", [1, 12])
@pytest.mark.parametrize("options", [{}, {"norm": "layer", "reset_after": False}], ids=str)
def test_16_bit_tensors(backend, dtype, steps, options):
    Case(steps, 5, 11, 37, STACK | options, dtype).check(backend)


@pytest.mark.parametrize("options", [{}, *VARIANTS], ids=str)
@pytest.mark.parametrize("scaled", [False, True])
def test_gradcheck(backend, options, scaled):
    layer = Case(4, 3, 2, 5, STACK | options, torch.float64).layer().to(backend.device)
    names = [name for name, _ in layer.named_parameters()]
    extras = {"lengths": [4, 0, 3], "resets": torch.eye(4, 3)} if options else {}

    def run(input, h0, update, state, *weights):
        torch.manual_seed(0)
        given = dict(zip(names, weights, strict=True)) | copy.deepcopy(dict(layer.named_buffers()))
        scales = {"update_scale": update, "state_scale": state} if scaled else {}
        return torch.func.functional_call(layer, given, (input, h0), extras | scales)

    like = {"dtype": torch.float64, "device": backend.device, "requires_grad": True}
    shapes = (4, 3, 2), (4, 3, 5), (4, 3, 1), (4, 3, 5)
    sources = *(torch.rand(shape, **like) for shape in shapes), *layer.parameters()
    assert torch.autograd.gradcheck(run, sources, fast_mode=True)
    assert backend.passes["backward"] > 0


@pytest.mark.parametrize("wanted", ["input", "h0", "weight_hh_l0", "bias_ih_l1", "weight_ih_l2"])
def test_one_gradient_alone_equals_that_among_all(backend, wanted):
    layer = fused_gru.GRU(6, 20, 3, bidirectional=True, device=backend.device)
    sources = {"input": torch.randn(5, 4, 6), "h0": torch.randn(6, 4, 20)}
    sources = {name: t.to(backend.device).requires_grad_() for name, t in sources.items()}
    sources.update(layer.named_parameters())

    def gradient():
        output, h_n = layer(sources["input"], sources["h0"])
        return torch.autograd.grad(output.square().sum() + h_n.sum(), sources[wanted])[0]

    among_all = gradient()
    for name, source in sources.items():
        source.requires_grad_(name == wanted)
    torch.testing.assert_close(gradient(), among_all)
    assert backend.passes["backward"] == 2


def test_repeats_bit_for_bit(backend):
    case = Case(12, 9, 30, 70, STACK, ragged="packed")
    layer = case.layer().to(backend.device)
    first = case.results(layer, backend.device)
    for _ in range(2):
        again = case.results(layer, backend.device)
        assert all(torch.equal(first[name], again[name]) for name in first)
    assert backend.passes["backward"] == 3


@pytest.mark.parametrize("extras", [{}, {"lengths": []}], ids=str)
def test_empty_batch_has_zero_gradients(backend, extras):
    layer = fused_gru.GRU(3, 16, 2, bidirectional=True, device=backend.device)
    output, h_n = layer(torch.randn(4, 0, 3, device=backend.device), **extras)
    assert (output.shape, h_n.shape) == ((4, 0, 32), (4, 0, 16))
    (output.sum() + h_n.sum()).backward()
    assert all(weight.grad.count_nonzero() == 0 for weight in layer.parameters())
    assert backend.passes["backward"] == 1
