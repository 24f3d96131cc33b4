"""Products with bfloat16 factors. The backend `wide` emulates the instructions on any processor."""

import copy
import math

import backends
import pytest
import torch
from hypothesis import given, settings
from native_calls import plans
from parity import Case, assert_accurate, cases, error

import fused_gru

PAIRED = "packed in bfloat16"


@pytest.fixture(params=[name for name in backends.CPU_BACKENDS if name in ("avx512", "wide")])
def paired(request, monkeypatch):
    """A backend that has the instructions, held to plans that use them."""
    module = backends.cpu_module(request.param)
    module.force_plan(False, 1, 1, 0, 0, True)
    backend = backends.install(module, monkeypatch)
    try:
        if request.param != "wide" and not is_paired(fused_gru.GRU(2, 32).bfloat16()):
            pytest.skip("this processor has no bfloat16 dot products")
        yield backend
    finally:
        module.release_plan()


def is_paired(layer, steps=30):
    input = torch.zeros(steps, 2, layer.input_size, dtype=layer.weight_hh_l0.dtype)
    return PAIRED in fused_gru.explain(layer, input)


@settings(max_examples=100)
@given(cases(variants=True, largest=(7, 19, 40, 70)), plans)
def test_any_plan_on_any_case(paired, case, plan):
    paired.force_plan(**plan | {"prepacked": True})
    case.dtype, case.hidden = torch.bfloat16, case.hidden + 31
    case.inputs += 3  # a gradient that is one number has any relative error when its terms cancel
    folded = case.options["norm"] == "batch" and not case.training
    suits = (case.options["norm"] is None or folded) and case.options["nonlinearity"] == "tanh"
    assert is_paired(case.layer()) == suits
    case.check(paired)


@pytest.mark.parametrize(
    "shape", [(3, 150, 301, 135), (300, 1, 5, 130), (2, 30, 2100, 33)], ids=str
)
def test_shapes_that_need_blocking(paired, shape):
    Case(*shape, dtype=torch.bfloat16).check(paired)


def results(layer, input, autocast=None):
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        output = layer(input)[0]
    grads = torch.autograd.grad(output.square().sum(), [*layer.parameters()])
    return dict(enumerate([output.detach(), *grads]))


@pytest.mark.parametrize("way", ["direct", "layer by layer", "compiled"])
def test_only_bfloat16_autocast_rounds_float32_factors(paired, way):
    oracle, input = torch.nn.GRU(21, 35, 2, dropout=1e-30), torch.randn(9, 5, 21)
    layer = fused_gru.convert(copy.deepcopy(oracle)).train(way == "layer by layer")
    exact = results(copy.deepcopy(oracle).double(), input.double())
    with torch._dynamo.config.patch(allow_rnn=True):
        if way == "compiled":
            layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
        rounded = results(layer, input, torch.bfloat16)
        for other in (None, torch.float16):
            assert_accurate(results(layer, input, other), results(oracle, input), exact)
    assert_accurate(rounded, results(oracle, input, torch.bfloat16), exact)
    assert all(error(rounded[i], exact[i]) > 1e-4 for i in exact)


@pytest.mark.parametrize("way", ["direct", "compiled", "enabled"])
def test_float32_follows_torchs_precision_for_rnns(paired, way):
    oracle, input = torch.nn.GRU(21, 35, 2), torch.randn(9, 5, 21)
    exact = results(copy.deepcopy(oracle).double(), input.double())
    wide, narrow = results(oracle, input), results(oracle, input, torch.bfloat16)
    layer = oracle if way == "enabled" else fused_gru.convert(copy.deepcopy(oracle))
    way_in = fused_gru.enable() if way == "enabled" else torch._dynamo.config.patch(allow_rnn=True)
    with way_in:
        if way == "compiled":
            layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert_accurate(results(layer, input), wide, exact)
        torch.backends.mkldnn.rnn.fp32_precision = "bf16"
        try:
            rounded = results(layer, input)
            assert not is_paired(fused_gru.GRU(2, 32).double())
        finally:
            torch.backends.mkldnn.rnn.fp32_precision = "none"
    assert_accurate(rounded, narrow, exact)
    assert all(error(rounded[i], exact[i]) > 1e-4 for i in exact)


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_under_autocast_runs_in_float32_outside_it(paired, strict):
    layer, input = fused_gru.GRU(21, 35), torch.randn(9, 5, 21)
    with torch.autocast("cpu", torch.bfloat16):
        program = torch.export.export(layer, (input,), strict=strict)
    assert torch.equal(program.module()(input)[0], layer(input)[0])


def test_the_state_is_never_rounded(paired):
    """Each step moves it by less than half of bfloat16's spacing."""
    layer = fused_gru.GRU(4, 32).bfloat16().requires_grad_(False)
    for weight in layer.parameters():
        weight.zero_()
    layer.bias_ih_l0[32:64] = 7
    _, h_n = layer(torch.zeros(1000, 1, 4).bfloat16(), torch.ones(1, 1, 32).bfloat16())
    assert h_n.flatten().tolist() == pytest.approx([(1 + math.exp(-7)) ** -1000] * 32, rel=2**-8)


def test_nan_stays_in_its_sequence(paired):
    layer, input = fused_gru.GRU(5, 33, 2).bfloat16(), torch.randn(3, 5, 5).bfloat16()
    input[0, 2, 4] = math.nan
    output = layer(input.requires_grad_())[0]
    for tensor in (output, torch.autograd.grad(output.sum(), input)[0]):
        assert tensor.isnan().any(2).any(0).tolist() == [False, False, True, False, False]


@torch.no_grad()
def test_the_planner_pairs_where_products_dominate(monkeypatch):
    backends.install(backends.cpu_module("wide"), monkeypatch)
    assert is_paired(fused_gru.GRU(64, 64).bfloat16())
    assert not is_paired(fused_gru.GRU(64, 64, norm="layer").bfloat16())
    assert not is_paired(fused_gru.GRU(64, 64).bfloat16(), steps=1)
    assert not is_paired(fused_gru.GRU(4, 8).bfloat16())
    assert not any(is_paired(fused_gru.GRU(64, 64).to(d)) for d in (torch.half, torch.float32))
