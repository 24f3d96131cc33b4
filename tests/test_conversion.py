"""convert, revert, explain and functional.gru."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from twins import (
    OPTIONS,
    STACK,
    assert_same,
    assert_twins_agree,
    outcome,
    pack,
    randn,
    twins,
    variant,
)

import fused_gru
from fused_gru.functional import Weights


class Custom(nn.GRU):
    pass


def test_convert_keeps_the_objects_hooks_sharing_and_mode(kernels):
    shared, calls = nn.GRU(3, 5), []
    layers = {"a": shared, "b": nn.Sequential(shared), "c": nn.GRUCell(3, 5), "d": Custom(3, 5)}
    model = nn.ModuleDict(layers).eval()
    shared.register_forward_hook(lambda *_: calls.append(1))
    weights, random_state = [*model.parameters()], torch.get_rng_state()

    assert fused_gru.convert(model) is model
    assert torch.equal(random_state, torch.get_rng_state())
    assert [type(model[name]) for name in "acd"] == [fused_gru.GRU, fused_gru.GRUCell, Custom]
    assert model.a is model.b[0] is shared and not shared.training
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    model.a(torch.randn(4, 3))
    model.c(torch.randn(4, 3))
    assert calls == [1] and kernels.passes["forward"] == 2


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_revert_leaves_no_trace(kernels, kind):
    ours, theirs = twins(kind)
    for layer in ours, fused_gru.convert(copy.deepcopy(theirs)):
        assert fused_gru.revert(layer) is layer
        assert type(layer) is type(theirs) and vars(layer).keys() == vars(theirs).keys()
        assert_twins_agree((layer, theirs), randn(4, 3))
    assert not kernels.passes


def test_parametrised_layer_converts_and_reverts_without_its_copies(kernels):
    theirs = parametrizations.weight_norm(twins()[1], "weight_hh_l0")
    ours = fused_gru.convert(copy.deepcopy(theirs))
    assert not isinstance(theirs, fused_gru.GRU)
    assert_twins_agree((ours, theirs), randn(4, 3))
    assert kernels.passes["backward"] == 1
    reverted = fused_gru.revert(copy.deepcopy(ours))
    for layer, cls in (ours, fused_gru.GRU), (reverted, nn.GRU):
        assert type(parametrize.remove_parametrizations(layer, "weight_hh_l0")) is cls


@pytest.mark.parametrize("options", OPTIONS[:-1], ids=str)
def test_revert_changes_all_or_none(options):
    model = nn.ModuleDict({"plain": fused_gru.GRU(3, 5), "odd": fused_gru.GRU(3, 5, **options)})
    with pytest.raises(ValueError, match=f"{next(iter(options))}.* in odd"):
        fused_gru.revert(model)
    assert type(model.plain) is type(model.odd) is fused_gru.GRU


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
def test_dynamic_quantisation_after_revert():
    model = fused_gru.revert(nn.Sequential(fused_gru.GRU(3, 5)))
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.GRU})
    assert type(quantised[0]) is torch.ao.nn.quantized.dynamic.GRU


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match=r"nn\.Module"):
        fused_gru.convert([nn.GRU(3, 5)])
    with pytest.raises(TypeError, match="LSTM"):
        fused_gru.explain(nn.LSTM(3, 5), torch.randn(4, 3))


def test_explain_names_the_route_and_runs_nothing(kernels):
    layer, input = variant(recurrent_dropout=0.5), randn(4, 2, 3)
    batch_norm, cell, meta = variant(norm="batch"), variant("GRUCell"), variant(device="meta")
    random_state = torch.get_rng_state()

    def route(*arguments, **keywords):
        line = fused_gru.explain(*arguments, **keywords)
        assert "\n" not in line
        if line.startswith(("native", "autograd")):
            assert kernels.instruction_set in line
        return line.split()[0]

    assert route(layer, input, lengths=[4, 1], resets=torch.zeros(4, 2)) == "autograd"
    assert route(layer, pack(input, [2, 4])) == route(cell, input[0, 0]) == "autograd"
    assert route(batch_norm, input) == "autograd"
    assert route(meta, input.to("meta")) == "torch"
    with torch.no_grad():
        assert route(layer, input[0]) == route(batch_norm.eval(), input) == "native"
    with torch.autograd.forward_ad.dual_level():
        assert route(layer, input) == "reference"
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        assert route(layer, input) == "operator"
    assert not kernels.passes and torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize("options", [{}, {"batch_first": True, "dropout": 0.5}, *OPTIONS], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_functional_equals_the_module(kernels, options, training):
    layer = variant(**STACK, **options).train(training)
    twin = copy.deepcopy(layer)
    weights = [
        Weights(*(getattr(twin, name + suffix, None) for name in Weights._fields))
        for suffix in ("_l0", "_l0_reverse", "_l1", "_l1_reverse")
    ]
    keywords = {name: value for name, value in options.items() if name != "bias"}

    def call(input, hx, **extras):
        return fused_gru.functional.gru(
            input, hx, weights, bidirectional=True, training=training, **keywords, **extras
        )

    input, hx = randn(4, 4, 3, grad=True), randn(4, 4, 5, grad=True)
    for arguments, extras in [
        ((input, hx), {"lengths": [4, 0, 2, 3], "resets": torch.eye(4)}),
        ((input[0], None), {}),
        ((pack(input, [2, 4, 1, 4]), hx), {}),
    ]:
        found = outcome(twin, *arguments, call=call, **extras)
        assert_same(found, outcome(layer, *arguments, **extras))
    assert_same(twin.state_dict(), layer.state_dict())
    assert kernels.passes["backward"] >= 6
