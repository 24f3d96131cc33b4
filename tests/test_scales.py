"""update_scale, state_scale and zoneout, against loops over torch's own cell."""

import io
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from parity import by_reference
from torch import nn
from torch.export import Dim
from twins import (
    OPTIONS,
    STACK,
    Scaled,
    assert_agrees_with_eager,
    assert_same,
    assert_twins_agree,
    needs_script,
    outcome,
    pack,
    randn,
    twins,
    variant,
)

import fused_gru
from fused_gru._call import SCALES
from fused_gru.functional import Weights, gru

LENGTHS = [6, 0, 3, 5]


def fractions(*shape):
    return torch.rand(shape, dtype=torch.float64, requires_grad=True)


def by_torchs_cell(layer, input, hx, update, state):
    """A bidirectional stack, with g = s * h and h' = g + a * (cell(x, g) - g)."""
    finals, steps = [], range(len(input))
    for first in range(0, len(hx), 2):
        halves = []
        for index, order in (first, steps), (first + 1, reversed(steps)):
            h, states = hx[index], {}
            for t in order:
                g = state[t] * h
                following = torch.gru_cell(input[t], g, *layer.all_weights[index])
                h = states[t] = g + update[t] * (following - g)
            halves.append(torch.stack([states[t] for t in steps]))
            finals.append(h)
        input = torch.cat(halves, 2)
    return input, torch.stack(finals)


@pytest.mark.parametrize("widths", [(1, 1), (5, 5), (1, 5), (5, None), (None, 1)], ids=str)
@pytest.mark.parametrize("batch_first", [False, True])
def test_equations(route, widths, batch_first):
    ours, theirs = twins(**STACK, batch_first=batch_first)
    scales = [width and fractions(6, 4, width) for width in widths]

    def turned(tensor):
        return tensor.transpose(0, 1) if batch_first and tensor is not None else tensor

    def whole(input, hx, update, state):
        output, h_n = ours(
            turned(input), hx, update_scale=turned(update), state_scale=turned(state)
        )
        return turned(output), h_n

    def loop(input, hx, *scales):
        return by_torchs_cell(theirs, input, hx, *([1] * 6 if s is None else s for s in scales))

    arguments = randn(6, 4, 3, grad=True), randn(4, 4, 5, grad=True), *scales
    assert_same(outcome(ours, *arguments, call=whole), outcome(theirs, *arguments, call=loop))


@pytest.mark.parametrize("options", [{}, *OPTIONS], ids=str)
def test_scales_of_one_change_nothing(route, options):
    layer, input, ones = variant(**STACK, **options), randn(6, 4, 3), torch.ones(6, 4, 1).double()
    scaled = outcome(layer, input, update_scale=ones, state_scale=ones)
    torch.testing.assert_close(scaled, outcome(layer, input), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("filler", [1e30, torch.nan, torch.inf])
@pytest.mark.parametrize("options", [{}, {"reset_after": False, "nonlinearity": "relu"}], ids=str)
def test_a_skipped_step_carries_the_state_exactly(backend, options, filler, dtype):
    layer = variant(hidden=21, dtype=dtype, **options).to(backend.device)
    input, hx = (torch.randn(s).to(backend.device, dtype) for s in ((7, 2, 3), (1, 2, 21)))
    taken = torch.tensor([0, 1, 0, 0, 1, 1, 0], device=backend.device).bool()
    input[~taken] = filler
    output, h_n = layer(input, hx, update_scale=taken.view(7, 1, 1).expand(7, 2, 1))
    assert torch.equal(output[~taken], torch.cat([hx, output[[1, 1, 5]]]))
    assert torch.equal(h_n[0], output[5])
    alone = layer(input[taken], hx, update_scale=input.new_ones(3, 2, 1))[0]
    torch.testing.assert_close(output[taken], alone)
    assert backend.passes["forward"] == 2


def test_a_skipped_step_gives_its_input_no_gradient(route):
    layer, input = variant(**STACK), randn(6, 4, 3, grad=True)
    taken = torch.rand(6, 4, 1) < 0.5
    grad = outcome(layer, input, update_scale=taken)[1][0]
    assert torch.equal(grad != 0, taken.expand(6, 4, 3))


@pytest.mark.parametrize("options", [{}, {"norm": "batch", "residual": True}], ids=str)
def test_scales_in_the_padding_change_nothing(route, options):
    input, scales, found = randn(6, 4, 3), (fractions(6, 4, 1), fractions(6, 4, 5)), []
    padding = (torch.arange(6).view(6, 1) >= torch.tensor(LENGTHS)).unsqueeze(2)
    for filler in 0, torch.nan:
        torch.manual_seed(0)
        filled = [scale.detach().masked_fill(padding, filler).requires_grad_() for scale in scales]
        found.append(outcome(variant(**STACK, **options), input, None, LENGTHS, None, *filled))
        assert not any((grad * padding).any() for grad in found[-1][1][:2])
    assert_same(*found)


@pytest.mark.parametrize("as_data", [False, True])
def test_scales_of_a_packed_sequence(route, as_data):
    layer, lengths = variant(**STACK), [3, 6, 1, 5]

    def packed(input, *scales):
        scales = [pack(scale, lengths) for scale in scales]
        scales = [scale.data for scale in scales] if as_data else scales
        output, h_n = layer(pack(input, lengths), None, None, None, *scales)
        return nn.utils.rnn.pad_packed_sequence(output)[0], h_n

    def padded(input, *scales):
        return layer(input, None, lengths, None, *scales)

    arguments = randn(6, 4, 3, grad=True), fractions(6, 4, 5), fractions(6, 4, 1)
    assert_same(*(outcome(layer, *arguments, call=call) for call in (packed, padded)))


@pytest.mark.parametrize("name", SCALES)
def test_a_scale_in_any_form(kernels, name):
    layer, input, mask = variant(**STACK), randn(6, 4, 3), torch.rand(6, 4, 1) < 0.7
    expected = layer(input, **{name: mask.double()})
    forms = [mask, mask.tolist(), mask.numpy(), mask.int(), mask.double().expand(6, 4, 5)]
    forms += [mask.double().permute(1, 2, 0).contiguous().permute(2, 0, 1)]
    for form in forms:
        assert_same(layer(input, **{name: form}), expected)
    assert_same(layer(input[:, 2], **{name: mask[:, 2]}), [t[:, 2] for t in expected])
    weights = [Weights(*cell) for cell in layer.all_weights]
    assert_same(gru(input, None, weights, bidirectional=True, **{name: mask}), expected)
    assert kernels.passes["forward"] == 9


@pytest.mark.parametrize("name", SCALES)
def test_a_float32_scale_under_autocast(kernels, name):
    layer, input, scale = fused_gru.GRU(3, 5), torch.randn(6, 4, 3), torch.rand(6, 4, 1)
    expected = layer(input, **{name: scale})[0]
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(input.bfloat16(), **{name: scale.requires_grad_()})[0]
    torch.testing.assert_close(output.float(), expected, rtol=0, atol=2**-7)
    assert torch.autograd.grad(output.sum(), scale)[0].dtype == torch.float32
    assert kernels.passes == {"forward": 2, "backward": 1}


@pytest.mark.parametrize("name", SCALES)
@pytest.mark.parametrize(
    ("value", "error"),
    [
        (torch.ones(6, 4).double(), ValueError),
        (torch.ones(4, 6, 1).double(), ValueError),
        (torch.ones(6, 4, 3).double(), ValueError),
        (torch.ones(6, 1, 5).double(), ValueError),
        (torch.ones(1, 6, 4, 1).double(), ValueError),
        (0.5, ValueError),
        (np.ones((6, 4, 2)), ValueError),
        (pack(torch.ones(6, 4, 1).double(), [6] * 4), ValueError),
        ("half", TypeError),
        (torch.ones(6, 4, 1), RuntimeError),
        (torch.ones(6, 4, 1, dtype=torch.complex128), RuntimeError),
        (torch.ones(6, 4, 1, dtype=torch.float64, device="meta"), RuntimeError),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("mode", [nullcontext, by_reference])
def test_a_bad_scale_is_named_and_changes_nothing(mode, value, error, name):
    layer, input = variant(norm="batch", zoneout=0.5), randn(6, 4, 3)
    before = [t.clone() for t in (*layer.buffers(), torch.get_rng_state())]
    with mode(), pytest.raises(error, match=name):
        layer(input, **{name: value})
    assert all(map(torch.equal, before, (*layer.buffers(), torch.get_rng_state())))


def test_a_scale_that_is_packed_otherwise_is_named():
    layer, input = variant(), pack(randn(6, 3, 3), [6, 2, 4])
    for scale in pack(randn(6, 3, 1), [6, 4, 2]), pack(randn(6, 3, 1), [5, 3, 4]), randn(6, 3, 1):
        with pytest.raises(ValueError, match="update_scale"):
            layer(input, update_scale=scale)


@pytest.mark.parametrize("options", [{}, {"zoneout": 0.25}, {"norm": "batch"}], ids=str)
def test_second_derivatives(kernels, options):
    layer = variant(inputs=2, hidden=3, bidirectional=True, **options)

    def run(input, update, state):
        torch.manual_seed(0)
        return layer(input, None, [3, 3, 2], None, update, state)

    sources = randn(3, 3, 2, grad=True), fractions(3, 3, 1), fractions(3, 3, 3)
    assert torch.autograd.gradgradcheck(run, sources, fast_mode=True)
    assert kernels.passes["forward"] > 0


def scaled_arguments(steps=4, batch=3):
    return randn(steps, batch, 3), fractions(steps, batch, 1), fractions(steps, batch, 5)


@pytest.mark.parametrize("options", [{}, {"zoneout": 0.25, "nonlinearity": "relu"}], ids=str)
def test_compiled_as_one_node(kernels, options):
    torch._dynamo.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_agrees_with_eager(
            lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
            Scaled(variant(**STACK, **options)),
            *scaled_arguments(),
        )
    assert kernels.passes == {"forward": 2, "backward": 2}


def test_exported_for_every_size(kernels):
    model, file = Scaled(variant(**STACK, zoneout=0.25)).eval(), io.BytesIO()
    sizes = [{0: Dim("steps"), 1: Dim("batch")}] * 3
    torch.export.save(torch.export.export(model, scaled_arguments(), dynamic_shapes=sizes), file)
    file.seek(0)
    assert_twins_agree((torch.export.load(file).module(), model), *scaled_arguments(7, 2))
    assert kernels.passes == {"forward": 2, "backward": 2}


@pytest.mark.filterwarnings("ignore:.torch.jit.*deprecated")
@needs_script
@pytest.mark.parametrize("training", [False, True])
def test_scripted(training):
    model = Scaled(variant(**STACK, zoneout=0.25, nonlinearity="relu")).train(training)
    assert_agrees_with_eager(torch.jit.script, model, *scaled_arguments())


def test_vmap_over_a_scale():
    layer, input, scales = variant(), randn(4, 3, 3), fractions(2, 4, 3, 1)

    def run(scale):
        return layer(input, update_scale=scale, state_scale=scale)[0]

    assert_same(torch.vmap(run)(scales), torch.stack([*map(run, scales)]))


def kept_units(layer, steps=60, batch=8):
    """(T, B, D, H): where the top layer's state stayed as it was."""
    hx = randn(len(layer.all_weights), batch, layer.hidden_size)
    output = layer(randn(steps, batch, 3), hx)[0].unflatten(2, (2, -1))
    before = [torch.cat([hx[-2:-1], output[:-1, :, 0]]), torch.cat([output[1:, :, 1], hx[-1:]])]
    return output == torch.stack(before, 2)


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_zoneout_draws_afresh_for_each_call_step_sequence_direction_and_unit(route, probability):
    layer = variant(hidden=40, bidirectional=True, zoneout=probability)
    kept = torch.stack([kept_units(layer), kept_units(layer)]).double()
    noise = (kept - probability) / (probability * (1 - probability)) ** 0.5
    bound = 4 * (noise.numel() / 2) ** -0.5  # four standard deviations
    assert noise.mean().abs() < bound
    for dimension in range(noise.dim()):
        assert (noise * noise.roll(1, dimension)).mean().abs() < bound


def test_zoneout_differs_between_layers(route):
    hx = randn(2, 50, 40)
    kept = variant(hidden=40, num_layers=2, zoneout=0.5)(randn(1, 50, 3), hx)[1] == hx
    assert 0.2 < kept.all(0).double().mean() < 0.3


def test_zoneout_is_an_update_scale(route):
    plain = twins()[0]
    layer = variant(zoneout=0.25)
    layer.load_state_dict(plain.state_dict())
    input, hx, scale = randn(6, 4, 3, grad=True), randn(1, 4, 5), fractions(6, 4, 1)

    def with_scale(factor):
        return outcome(plain, input, scale, call=lambda x, a: plain(x, hx, None, None, a * factor))

    found = outcome(layer, input, hx, None, None, scale)
    output = found[0][0]
    moved = output != torch.cat([hx, output[:-1]])
    assert 0.6 < moved.double().mean() < 0.9
    assert_same(found, with_scale(moved))
    assert_same(outcome(layer.eval(), input, hx, None, None, scale), with_scale(0.75))


@pytest.mark.parametrize("training", [False, True])
def test_a_zoneout_of_one_keeps_the_first_state(route, training):
    hx = randn(1, 4, 5)
    assert torch.equal(variant(zoneout=1.0).train(training)(randn(6, 4, 3), hx)[1], hx)


def test_zoneout_repeats_under_a_checkpoint(kernels):
    layer, input = variant(**STACK, zoneout=0.5), randn(6, 4, 3, grad=True)

    def checkpointed(input):
        return torch.utils.checkpoint.checkpoint(layer, input, use_reentrant=False)

    assert_same(outcome(layer, input, call=checkpointed), outcome(layer, input))
    assert kernels.passes == {"forward": 3, "backward": 2}
