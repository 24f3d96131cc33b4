"""The options against oracles that share no code with the package."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn
from twins import (
    OPTIONS,
    STACK,
    assert_same,
    named_tensors,
    outcome,
    pack,
    randn,
    twins,
    variant,
)

import fused_gru

LENGTHS = [6, 0, 3, 5, 1]


def piece_by_piece(gru, input, hx, lengths, resets):
    """A bidirectional nn.GRU on each piece of each sequence alone."""
    outputs, finals = [], []
    forward = (torch.arange(len(hx)) % 2 == 0).view(-1, 1)
    for b, length in enumerate(lengths):
        cuts = [0, *(t for t in range(1, length) if resets[t, b]), length]
        pieces, states = [], []
        for start, end in pairwise(cuts) if length else []:
            kept = torch.where(forward, start == 0 and not resets[0, b], end == length)
            output, state = gru(input[start:end, b], hx[:, b] * kept)
            pieces.append(output)
            states.append(state)
        outputs.append(torch.cat([*pieces, input.new_zeros(len(input) - length, 10)]))
        finals.append(torch.where(forward, states[-1], states[0]) if length else hx[:, b])
    return torch.stack(outputs, 1), torch.stack(finals, 1)


@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=str)
@pytest.mark.parametrize("rate", [0, 0.3, 1])
@pytest.mark.parametrize("batch_first", [False, True])
def test_lengths_and_resets_against_pieces(route, lengths, rate, batch_first):
    ours, theirs = twins(**STACK, batch_first=batch_first)
    input, hx, resets = (
        randn(6, 5, 3, grad=True),
        randn(4, 5, 5, grad=True),
        torch.rand(6, 5) < rate,
    )

    def turned(tensor):
        return tensor.transpose(0, 1) if batch_first else tensor

    def whole(input, hx):
        output, h_n = ours(turned(input), hx, lengths, turned(resets) if rate else None)
        return turned(output), h_n

    def pieces(input, hx):
        return piece_by_piece(theirs, input, hx, lengths or [6] * 5, resets)

    assert_same(outcome(ours, input, hx, call=whole), outcome(theirs, input, hx, call=pieces))


@pytest.mark.parametrize("options", [{}, {"residual": True}], ids=str)
def test_lengths_and_resets_in_any_form(kernels, options):
    layer, input, resets = variant(**STACK, **options), randn(6, 5, 3), torch.rand(6, 5) < 0.3
    lengths = torch.tensor(LENGTHS)
    expected = layer(input, None, lengths, resets)
    for form in (
        torch.Tensor.tolist,
        torch.Tensor.numpy,
        torch.Tensor.int,
        torch.Tensor.byte,
        lambda t: torch.stack([t, t], -1)[..., 0],
        lambda t: tuple(t.tolist()),
    ):
        assert_same(layer(input, None, form(lengths), form(resets)), expected)
    assert_same(layer(input, None, [*lengths], resets.half().requires_grad_()), expected)
    for length in 3, [3], torch.tensor(3):
        alone = layer(input[:, 2], None, length, resets[:, 2])
        assert_same(alone, [t[:, 2] for t in expected])
    assert kernels.passes["forward"] >= 11


@pytest.mark.parametrize("options", [{}, *OPTIONS], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_padding_changes_nothing(options, training):
    layer, input = variant(**STACK, **options).train(training), randn(6, 5, 3)
    padding, resets = torch.arange(6).view(6, 1) >= torch.tensor(LENGTHS), torch.eye(6, 5)
    found = []
    for filler in 0, torch.nan:
        twin = copy.deepcopy(layer)
        filled = input.masked_fill(padding[..., None], filler).requires_grad_()
        results, grads = outcome(twin, filled, None, LENGTHS, resets.masked_fill(padding, filler))
        assert not results[0][padding].any() and not grads[0][padding].any()
        found.append((results, grads, twin.state_dict()))
    assert_same(*found)


def test_textbook_cell(route):
    reset, update, candidate = gates = nn.ModuleList(nn.Linear(8, 5).double() for _ in range(3))
    input, first = randn(6, 4, 3), randn(4, 5)
    h, states = first, []
    for x in input:
        r, z = (torch.sigmoid(gate(torch.cat([x, h], 1))) for gate in (reset, update))
        h = (1 - z) * h + z * torch.tanh(candidate(torch.cat([x, r * h], 1)))
        states.append(h)

    signs = torch.tensor([1, -1, 1]).repeat_interleave(5)
    weight = signs[:, None] * torch.cat([gate.weight for gate in gates])
    bias = signs * torch.cat([gate.bias for gate in gates])
    layer, cell = (variant(kind, reset_after=False) for kind in ("GRU", "GRUCell"))
    for module in layer, cell:
        values = weight[:, :3], weight[:, 3:], bias, 0 * bias
        module.load_state_dict(dict(zip(dict(module.named_parameters()), values, strict=True)))
    assert_same(layer(input, first[None])[0], torch.stack(states))
    assert_same(cell(input[0], first), states[0])


def by_the_equations(layer, input, h, lengths, masks=1):
    """One layer and direction, gate by gate: the results, and the next running statistics."""
    count = 2 if layer.coupled_gates else 3
    own = {name[:-3]: t.chunk(count) for name, t in named_tensors(layer).items()}
    seen, outputs = [[] for _ in range(count)], []

    def term(gate, operand):
        v = operand @ own["weight_hh"][gate].t()
        if layer.norm == "layer":
            v = own["gain_hh"][gate] * nn.functional.layer_norm(v, [5])
        elif layer.norm == "batch":
            mean, var = own["running_mean_hh"][gate], own["running_var_hh"][gate]
            if layer.training and len(v) > 1:
                mean, var = v.mean(0), v.var(0, correction=0).clamp(min=5e-3)
                seen[gate].append(torch.stack([mean, var]))
            v = own["gain_hh"][gate] * (v - mean) / torch.sqrt(var + 1e-5)
        return v + own["bias_hh"][gate]

    for t, row in enumerate(input):
        alive = (t < torch.tensor(lengths)).nonzero()[:, 0]
        sums = [
            row[alive] @ w.t() + b for w, b in zip(own["weight_ih"], own["bias_ih"], strict=True)
        ]
        dropped = (masks * h)[alive]
        r = torch.sigmoid(sums[0] + term(0, dropped))
        z = 1 - r if layer.coupled_gates else torch.sigmoid(sums[1] + term(1, dropped))
        inner = r * term(-1, dropped) if layer.reset_after else term(-1, r * dropped)
        following = (1 - z) * getattr(torch, layer.nonlinearity)(sums[-1] + inner) + z * h[alive]
        h = h.index_copy(0, alive, following)
        outputs.append(torch.zeros_like(h).index_copy(0, alive, following))
    statistics = [*layer.buffers()]
    if seen[0]:
        means = torch.cat([torch.stack(steps).mean(0) for steps in seen], 1)
        statistics = [0.9 * old + 0.1 * new for old, new in zip(statistics, means, strict=True)]
    return (torch.stack(outputs), h[None]), statistics


def assert_follows_the_equations(layer, lengths, **equation_options):
    input, h = randn(6, len(lengths), 3, grad=True), randn(len(lengths), 5, grad=True)
    twin, extras = copy.deepcopy(layer), {} if min(lengths) == 6 else {"lengths": lengths}
    results, statistics = by_the_equations(twin, input, h, lengths, **equation_options)
    expected = outcome(twin, input, h, call=lambda *_: results)
    found = outcome(layer, input, h, call=lambda x, h: layer(x, h[None], **extras))
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)  # two sequences amplify
    assert_same([*layer.buffers()], statistics)


@pytest.mark.parametrize("norm", [None, "layer", "batch"])
@pytest.mark.parametrize("reset_after", [False, True])
@pytest.mark.parametrize("coupled_gates", [False, True])
@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
def test_equations(route, norm, reset_after, coupled_gates, nonlinearity):
    gates = {"reset_after": reset_after, "coupled_gates": coupled_gates}
    layer = variant(norm=norm, nonlinearity=nonlinearity, **gates)
    assert_follows_the_equations(layer.eval(), LENGTHS)


@pytest.mark.parametrize("lengths", [[6] * 4, LENGTHS, [6], [2, 0]], ids=str)
@pytest.mark.parametrize("options", [{}, {"reset_after": False, "coupled_gates": True}], ids=str)
def test_batch_norm_in_training(route, lengths, options):
    assert_follows_the_equations(variant(norm="batch", **options), lengths)


def test_batch_norm_in_reverse_and_packed():
    both, single = variant(norm="batch", bidirectional=True), variant(norm="batch")
    own = {k.removesuffix("_reverse"): t for k, t in both.state_dict().items() if "reverse" in k}
    single.load_state_dict(own)
    input = randn(6, 3, 3)
    _, h_n = both(pack(input, [4, 6, 4]))
    # Going back, the longest sequence takes two steps alone, and then the others join it.
    h0 = torch.zeros(1, 3, 5, dtype=torch.float64)
    h0[:, 1] = single(input[4:, 1].flip(0))[1]
    assert_same(h_n[1:], single(input[:4].flip(0), h0)[1])
    assert_same([*both.buffers()][2:], [*single.buffers()])


@pytest.mark.parametrize("options", [{}, {"reset_after": False, "norm": "layer"}], ids=str)
def test_recurrent_dropout_holds_one_mask_for_all_steps(route, options):
    torch.manual_seed(1)  # as `outcome` does
    masks = nn.functional.dropout(torch.ones(4, 5, dtype=torch.float64), 0.5)
    assert set(masks.flatten().tolist()) == {0, 2}
    layer = variant(recurrent_dropout=0.5, **options)
    assert_follows_the_equations(layer, [6] * 4, masks=masks)
    assert_follows_the_equations(layer.eval(), [6] * 4)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_residual_against_single_layers(route, dropout):
    ours = variant(num_layers=3, bidirectional=True, residual=True, dropout=dropout)
    singles = nn.ModuleList(nn.GRU(n, 5, bidirectional=True).double() for n in (3, 10, 10))
    singles.load_state_dict(dict(zip(singles.state_dict(), ours.parameters(), strict=True)))

    def stack(input):
        below, final = singles[0](input)
        for single in singles[1:]:
            output, h_n = single(nn.functional.dropout(below, dropout))
            below, final = output + below, torch.cat([final, h_n])
        return below, final

    input = randn(6, 4, 3, grad=True)
    expected = outcome(singles, input, call=stack)
    assert_same(outcome(ours, input), expected)
    with torch.no_grad():
        torch.manual_seed(1)
        assert_same([*ours(input)], expected[0])


@pytest.mark.parametrize("options", [OPTIONS[0], *OPTIONS[2:5], OPTIONS[7]], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_cell_is_one_step_of_the_layer(options, training):
    layer, cell = (variant(kind, **options).train(training) for kind in ("GRU", "GRUCell"))
    cell.load_state_dict({name[:-3]: t for name, t in named_tensors(layer).items()})
    for input, h in (randn(4, 3), randn(4, 5, grad=True)), (randn(3), randn(5)):
        expected = outcome(layer, input, h, call=lambda x, h: layer(x[None], h[None])[0][0])
        assert_same(outcome(cell, input, h), expected)
    assert_same([*cell.buffers()], [*layer.buffers()])


@pytest.mark.parametrize("norm", ["layer", "batch"])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"reset_after": False}], ids=str)
@pytest.mark.parametrize("lengths", [None, [208] * 6 + [205]], ids=["dense", "ragged"])
def test_training_through_200_silent_frames(norm, options, lengths):
    layer = fused_gru.GRU(3, 16, norm=norm, **options)
    input = torch.cat([torch.zeros(200, 7, 3), torch.randn(8, 7, 3)])
    _, grads = outcome(layer, input.requires_grad_(), None, lengths)
    assert all(0 < grad.norm() < 1e5 for grad in grads)


@pytest.mark.parametrize("lengths", [None, [200] * 7], ids=["dense", "ragged"])
def test_batch_norm_keeps_silent_sequences_together(lengths):
    layer, hx = fused_gru.GRU(3, 16, norm="batch"), 1e-7 * torch.randn(1, 7, 16)
    (output, _), grads = outcome(layer, torch.zeros(200, 7, 3), hx.requires_grad_(), lengths)
    assert output.std(1).max() < 1e-6
    assert all(grad.norm() < 1e5 for grad in grads)


@pytest.mark.parametrize("norm", ["layer", "batch"])
def test_silence_leaves_the_gradients_of_the_weights_exact(norm):
    layer = variant(norm=norm, bias=norm == "batch")
    input = torch.cat([0 * randn(2, 4, 3), randn(3, 4, 3)])
    names, buffers = [*dict(layer.named_parameters())], dict(layer.named_buffers())

    def run(*weights):
        state = dict(zip(names, weights, strict=True)) | copy.deepcopy(buffers)
        return torch.func.functional_call(layer, state, input)

    assert torch.autograd.gradcheck(run, [*layer.parameters()], fast_mode=True)
