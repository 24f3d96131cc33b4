"""The CPU kernels' activations and number formats, one value at a time."""

import copy
import math

import pytest
import torch
from parity import Case, assert_accurate

import fused_gru
from fused_gru._call import Call, Results

SATURATED = 1000.0


def step(backend, input, hx, weight_ih, bias, dtype=None):
    """One step of one unit for each value, without a recurrent product."""
    like = {"dtype": torch.promote_types(input.dtype, torch.float32)}
    weights = [
        torch.tensor(weight_ih, **like)[:, None],
        torch.zeros(3, 1, **like),
        torch.tensor(bias, **like),
        torch.zeros(3, **like),
    ]
    output = torch.empty(len(input), 1, dtype=dtype or input.dtype)
    call = Call(input[:, None], hx[:, None], weights, cell=True, mixed_dtypes=True)
    backend.forward(backend.read(call), False, Results(output))
    return output[:, 0]


def sigmoid(backend, values):
    return step(backend, values, torch.ones_like(values), [0, 1, 0], [0, 0, 0])


def tanh(backend, values):
    return step(backend, values, torch.zeros_like(values), [0, 0, 1], [0, -SATURATED, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("ours", "theirs"), [(sigmoid, torch.sigmoid), (tanh, torch.tanh)])
def test_activations_keep_their_relative_accuracy(cpu_backend, dtype, ours, theirs):
    sizes = torch.cat([torch.logspace(-30, 0, 2000), torch.linspace(0.01, 80, 20000)]).to(dtype)
    values = torch.cat([sizes, -sizes])
    exact = theirs(values.double())
    errors = ((ours(cpu_backend, values) - exact) / exact).abs() / torch.finfo(dtype).eps
    # In the far tail, half an ulp of the argument is |x| / 2 ulp of the result.
    assert (errors <= 3 + values.abs() / 2).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_activations_saturate_exactly_and_pass_nan(cpu_backend, dtype):
    values = torch.tensor([-1e30, -SATURATED, SATURATED, 1e30, 0, math.nan], dtype=dtype)
    for function, expected in ((sigmoid, [0, 0, 1, 1, 0.5]), (tanh, [-1, -1, 1, 1, 0])):
        *found, last = function(cpu_backend, values).tolist()
        assert found == expected
        assert math.isnan(last)
    assert tanh(cpu_backend, torch.linspace(4, 25, 50000, dtype=dtype)).max() == 1


def carried(backend, values, dtype):
    """The values as a state that a closed update gate passes on."""
    return step(backend, torch.zeros(len(values)), values, [0, 0, 0], [0, SATURATED, 0], dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_formats_convert_as_in_torch(cpu_backend, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    # An infinite state meets a zero weight, and a denormal float32 is flushed.
    every = every[~every.isinf() & ~(every.float().abs() < 2.0**-125)]
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(carried(cpu_backend, every, torch.float32), every.float(), **exactly)

    ordered = every[every.isfinite()].float().sort().values
    ties = ordered[1:] / 2 + ordered[:-1] / 2
    edges = torch.tensor([65519.9, 65520, 3.4e38, 2.0**-25, 2.0**-26, math.nan])
    values = torch.cat([ties, ties.nextafter(ordered[1:]), ties.nextafter(ordered[:-1]), edges])
    values = values[~(values.abs() < 2.0**-125)]
    torch.testing.assert_close(carried(cpu_backend, values, dtype), values.to(dtype), **exactly)


def test_denormals_are_flushed_in_the_kernel_alone(cpu_backend):
    assert carried(cpu_backend, torch.tensor([1e-40]), torch.float32) == 0
    cpu_backend.force_plan(False, torch.get_num_threads(), 1, 8, 8, True)
    fused_gru.GRU(4, 4)(torch.randn(2, 64, 4))[0].sum().backward()
    # Large enough for every one of torch's threads to take a share.
    assert (torch.full((1 << 20,), 1e-30) * 1e-10).view(torch.int32).min() > 0


def test_sums_of_millions_of_like_terms_stay_accurate(kernels):
    def gradients(layer, input):
        loss = (layer(input)[0] - 1).square().mean()
        names, weights = zip(*layer.named_parameters(), strict=True)
        return dict(zip(names, torch.autograd.grad(loss, weights), strict=True))

    oracle, input = torch.nn.GRU(2, 4), torch.rand(20, 100_000, 2)
    kernels.force_plan(False, 1, 1, 32, 64, True)
    try:
        ours = gradients(fused_gru.convert(copy.deepcopy(oracle)), input)
    finally:
        kernels.release_plan()
    assert_accurate(ours, gradients(oracle, input), gradients(oracle.double(), input.double()))
    assert kernels.passes["backward"] == 1


@pytest.mark.parametrize("team", [(1, False), (2, False), (1, True)], ids=str)
def test_jobs_of_many_blocks(cpu_backend, team):
    cpu_backend.force_plan(False, 2, team[0], 2, 2, True, team[1])
    Case(150, 5, 3, 40, {"bidirectional": True}, ragged="packed").check(cpu_backend)


def test_both_directions_of_a_16_bit_gradient_are_rounded_once(kernels):
    layer = fused_gru.GRU(9, 8, bidirectional=True).bfloat16()
    input, found = torch.randn(6, 4, 9).bfloat16(), []
    for dtype in (torch.bfloat16, torch.float32):
        given = input.to(dtype).requires_grad_()
        output, _ = layer.to(dtype)(given, lengths=[6, 2, 0, 5])
        found.append(torch.autograd.grad(output.sum(), given)[0].bfloat16())
    assert torch.equal(*found)
    assert kernels.passes["backward"] == 2


def test_long_sequences_stay_accurate(kernels):
    Case(3000, 16, 2, 8).check(kernels)
