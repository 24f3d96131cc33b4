"""The numbers of frozen layers, in each format and on each instruction set."""

import backends
import pytest
import torch
from frozen_cases import (
    FORMATS,
    decibels,
    frozen_cases,
    int8_step,
    live_twin,
    matrices,
    prune_blocks,
    results,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from native_calls import plans
from parity import assert_accurate, error

import fused_gru
from fused_gru import _kernels, freeze


@pytest.fixture(params=["dot products", "pairs"])
def int8_backend(request, cpu_backend):
    cpu_backend.forbid_int8_dot(request.param == "pairs")
    yield cpu_backend
    cpu_backend.forbid_int8_dot(False)


@settings(max_examples=60)
@given(frozen_cases(), plans, st.sampled_from(FORMATS[:3]))
def test_floating_formats_round_nothing_but_the_weights(cpu_backend, case, plan, weights):
    cpu_backend.force_plan(**plan)
    layer = case.layer()
    frozen = freeze(layer, weights)
    twin = layer if weights == torch.float32 else live_twin(frozen)
    cpu_backend.passes.clear()
    ours = results(case, frozen)
    assert cpu_backend.passes == {"forward": 1}
    assert_accurate(ours, results(case, twin), results(case, twin, torch.float64), case)


@settings(max_examples=30)
@given(frozen_cases(), plans)
def test_int8_with_any_option_and_plan(int8_backend, case, plan):
    int8_backend.force_plan(**plan)
    case.hidden += 63
    frozen = freeze(case.layer(), torch.int8)
    assert frozen.weight_hh_l0.dtype == torch.int8
    ours, exact = results(case, frozen), results(case, live_twin(frozen), torch.float64)
    # Rounding to 255 levels errs by under 1% of a row's size, and a norm amplifies that.
    for name, value in ours.items():
        assert error(value, exact[name]) < (0.08 if case.options["norm"] else 0.02), case


@pytest.mark.parametrize("density", [1, 0.3, 0.02])
@pytest.mark.parametrize(
    "shape", [(1, 64, 64), (3, 131, 77), (13, 130, 100), (70, 128, 129), (2, 4200, 65)], ids=str
)
def test_int8_matches_a_model_of_its_rounding(int8_backend, shape, density):
    batch, inputs, hidden = shape
    frozen = freeze(prune_blocks(torch.nn.GRUCell(inputs, hidden), density), torch.int8)
    # Values near the middles of their levels, where float32 cannot round them another way.
    levels = [torch.randint(-127, 128, (batch, size)).float() for size in (inputs, hidden)]
    for rows in levels:
        rows[:, :2] = torch.tensor([-127, 127])
        rows[:, 2:] += torch.rand_like(rows[:, 2:]) * 0.8 * (rows[:, 2:].abs() < 127) - 0.4
        rows.clamp_(-127, 127)
    input, hx = levels[0] * 0.02 + 0.5, levels[1] * 0.005 - 0.1
    line = fused_gru.explain(frozen, input, hx)
    assert "int8" in line and (density == 0.3 or ("sparse" in line) == (density < 1))
    assert error(frozen(input, hx), int8_step(frozen, input, hx)) < 2e-6


@pytest.mark.parametrize("sign", [1, -1])
def test_int8_sums_never_saturate(int8_backend, sign):
    cell = torch.nn.GRUCell(2048, 32)
    with torch.no_grad():
        cell.weight_ih.fill_(sign / 2048)
    frozen, hx = freeze(cell, torch.int8), torch.zeros(2, 32)
    input = torch.tensor([[1.0], [-1.0]]).repeat(1, 2048)
    input[:, 0] *= -1
    assert frozen.weight_ih.abs().min() == 127
    assert error(frozen(input, hx), int8_step(frozen, input, hx)) < 2e-6


def test_int8_agrees_on_all_instruction_sets(monkeypatch):
    frozen, input = freeze(torch.nn.GRU(134, 82), torch.int8), torch.randn(1, 9, 134)
    hx, found = torch.randn(1, 9, 82), []
    for module in map(backends.cpu_module, backends.CPU_BACKENDS):
        monkeypatch.setattr(_kernels, "cpu", module)
        for forbidden in True, False:
            module.forbid_int8_dot(forbidden)
            assert not (forbidden and "dot products" in fused_gru.explain(frozen, input))
            found.append(frozen(input, hx)[0])
    assert max(error(output, found[0].double()) for output in found) < 2e-6


@pytest.mark.parametrize("weights", FORMATS, ids=str)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("column", [0, 17, 130])
def test_nan_stays_in_its_sequence(int8_backend, weights, bad, column):
    frozen, input = freeze(torch.nn.GRU(131, 72, 2), weights), torch.randn(5, 9, 131)
    clean = frozen(input)[0]
    input[2, 4, column] = bad
    output = frozen(input)[0]
    if bad != torch.inf or weights == torch.int8:
        assert output[2:, 4].isnan().all()
    output[2:, 4] = clean[2:, 4]
    assert torch.equal(output, clean)


@pytest.mark.parametrize("size", [0, 1e-37, 1e-20, 1e20, 3e38])
def test_int8_takes_rows_of_any_size(int8_backend, size):
    cell = torch.nn.GRUCell(128, 32)
    with torch.no_grad():
        cell.weight_ih /= min(max(size, 1e-20), 1e30)
    input = (torch.rand(3, 128) * 2 - 1) * size
    input[1] = size  # a row with no range at all
    with torch.no_grad():
        exact = cell.double()(input.double())
    output = freeze(cell.float(), torch.int8)(input)
    # At 3e38 the gates saturate, and a rounding may tip one over.
    assert output.isfinite().all() and decibels(output, exact) > (35 if size < 1e30 else 5)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        (torch.ones(128), torch.int8),
        (torch.ones(127), torch.float16),
        (torch.logspace(-1, 1, 63), torch.float32),
        (torch.logspace(-2, 2, 128), torch.float16),
        (torch.logspace(-4, 6, 128), torch.float32),
        (torch.tensor([300.0] + [1] * 199), torch.float16),
        (torch.tensor([0.01] + [1] * 199), torch.float16),
    ],
)
def test_int8_keeps_small_features(sizes, dtype):
    layer, input = torch.nn.GRU(len(sizes), 64, 2), torch.randn(30, 4, len(sizes)) * sizes
    with torch.no_grad():
        layer.weight_ih_l0 /= sizes
        frozen = freeze(layer, torch.int8)
        assert [weight.dtype for weight in frozen.buffers() if weight.dim() == 2] == [
            dtype,
            *[torch.int8] * 3,
        ]
        assert decibels(frozen(input)[0], layer(input)[0]) > 38


@pytest.mark.parametrize("density", [1, 0.25])
def test_int8_keeps_the_small_values_beside_a_large_one(int8_backend, density):
    layer = prune_blocks(torch.nn.GRU(203, 64), density)
    input = torch.randn(12, 5, 203)
    # The bias makes up for a feature near 300, which only some sequences have.
    input[:, ::2, 7] += 300
    frozen = freeze(layer, torch.int8)
    assert frozen.weight_ih_l0.dtype == torch.int8
    frozen.bias_ih_l0 -= 300 * matrices(frozen)["weight_ih_l0"][0][:, 7].float()
    with torch.no_grad():
        exact = live_twin(frozen)(input.double())[0]
    stream = frozen.stream(5)
    stepped = torch.stack([stream(frame) for frame in input])
    for output in frozen(input)[0], frozen(input[:1])[0], stepped:
        assert decibels(output[:, ::2], exact[: len(output), ::2]) > 45
    input[::3, :, 7] = 0
    whole, cut = frozen.stream(5), frozen.stream(5)
    assert torch.equal(whole(input), torch.stack([cut(frame) for frame in input]))


def test_int8_weights_are_the_nearest_levels():
    layer = torch.nn.GRU(128, 64)
    with torch.no_grad():
        layer.weight_hh_l0[5] = 0
    for name, (rounded, _) in matrices(freeze(layer, torch.int8)).items():
        weight = getattr(layer, name).detach().double()
        assert ((rounded - weight).abs() <= weight.abs().amax(1, True) / 254 * 1.0001).all()


@pytest.mark.parametrize("weights", FORMATS, ids=str)
def test_large_layers_with_the_planners_own_plan(cpu_backend, weights):
    layer, input = torch.nn.GRU(1100, 150, 2, bidirectional=True), torch.randn(5, 70, 1100)
    frozen = freeze(layer, weights)
    with torch.no_grad():
        exact = live_twin(frozen)(input.double())[0]
    assert error(frozen(input)[0], exact) < (0.02 if weights == torch.int8 else 2e-6)
