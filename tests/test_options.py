"""The options as attributes, in subclasses and in state dicts."""

import copy
import io
import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from twins import (
    Model,
    assert_same,
    assert_twins_agree,
    named_tensors,
    outcome,
    randn,
    twins,
    variant,
)

import fused_gru

ASSIGNABLE = {"reset_after": False, "recurrent_dropout": 0.5, "residual": True}
ASSIGNABLE |= {"zoneout": 0.25, "nonlinearity": "relu"}
# Those that change a stack's results in eval mode, and not its parameters.
HIDDEN = [{}, {"reset_after": False}, {"residual": True}, {"reset_after": False, "residual": True}]
HIDDEN += [{"zoneout": 0.1}, {"zoneout": 0.25}, {"nonlinearity": "relu"}]


class Plain(fused_gru.GRU):
    pass


class PlainCell(fused_gru.GRUCell):
    pass


def test_options_show_in_repr():
    layer = fused_gru.GRU(3, 5, 2, recurrent_dropout=0.25, norm="layer", residual=True)
    assert repr(layer) == (
        "fused_gru.GRU(3, 5, num_layers=2, recurrent_dropout=0.25, norm='layer', residual=True)"
    )
    cell = fused_gru.GRUCell(3, 5, reset_after=False, coupled_gates=True)
    assert repr(cell) == "fused_gru.GRUCell(3, 5, reset_after=False, coupled_gates=True)"


@pytest.mark.parametrize("norm", ["layer", "batch"])
@pytest.mark.parametrize("coupled", [False, True])
@pytest.mark.parametrize(("kind", "suffix"), [("GRU", "_l0"), ("GRUCell", "")])
def test_tensors_of_the_options(kind, suffix, coupled, norm):
    rows = 10 if coupled else 15
    starts = {"gain_hh": 0.1}
    starts |= {"running_mean_hh": 0, "running_var_hh": 1} if norm == "batch" else {}
    fresh = getattr(fused_gru, kind)(3, 5, norm=norm, coupled_gates=coupled)
    used = variant(kind, norm=norm, coupled_gates=coupled, dtype=torch.float32)
    used.reset_parameters()
    for layer in fresh, used:
        state = layer.state_dict()
        for name, start in starts.items():
            assert_same(state.pop(name + suffix), torch.full((rows,), float(start)))
        assert [t.shape for t in state.values()] == [(rows, 3), (rows, 5), (rows,), (rows,)]
        assert all(0 < t.std() < t.abs().max() <= 5**-0.5 for t in state.values())


@pytest.mark.parametrize("cls", [fused_gru.GRU, Plain])
def test_options_are_attributes(cls):
    layer = cls(3, 3, norm="layer")
    layer.recurrent_dropout = 0.5
    assert (layer.norm, layer.recurrent_dropout, layer.residual) == ("layer", 0.5, False)
    input = torch.randn(4, 8, 3)
    assert not torch.equal(layer(input)[0], layer(input)[0])
    with pytest.raises(ValueError, match="recurrent_dropout"):
        layer.recurrent_dropout = 2
    with pytest.raises(AttributeError, match="constructor"):
        layer.norm = None


@pytest.mark.parametrize("name", ASSIGNABLE)
@pytest.mark.parametrize("parametrised", [False, True])
def test_an_option_assigned_on_a_subclass_acts(name, parametrised):
    layer = Plain(3, 5, 2).double()
    built = variant(num_layers=2, **{name: ASSIGNABLE[name]})
    built.load_state_dict(layer.state_dict())
    twin = copy.copy(layer)
    if parametrised:
        for module in layer, built:
            parametrizations.weight_norm(module, "weight_hh_l0")
    setattr(layer, name, ASSIGNABLE[name])
    assert_twins_agree((layer, built), randn(4, 2, 3))
    assert getattr(twin, name) != getattr(layer, name)


def test_an_option_assigned_on_a_subclass_of_the_cell_acts():
    cell, built = PlainCell(3, 5).double(), variant("GRUCell", reset_after=False)
    built.load_state_dict(cell.state_dict())
    cell.reset_after = False
    assert_twins_agree((cell, built), randn(2, 3), randn(2, 5))


def test_a_cell_has_no_layer_below_for_a_residual_link():
    ours, theirs = twins("GRUCell")
    ours.residual = True
    assert_twins_agree((ours, theirs), randn(2, 3), randn(2, 5))


class Configured(fused_gru.GRU):
    """Passes its arguments on, and keeps them too."""

    def __init__(self, residual=False, norm=None):
        super().__init__(3, 5, 2, residual=residual, norm=norm, dtype=torch.float64)
        self.residual, self.norm = residual, norm

    def link(self):
        self.residual = True


@pytest.mark.parametrize("norm", [None, "layer"])
def test_a_subclass_that_passes_an_option_on_can_assign_it(norm):
    layer, built = Configured(norm=norm), Configured(True, norm)
    built.load_state_dict(layer.state_dict())
    layer.link()
    assert_twins_agree((layer, built), randn(4, 2, 3))


class Wrapped(fused_gru.GRU):
    """Written for nn.GRU, with attributes that share their names with our options."""

    def __init__(self):
        super().__init__(3, 3, 2)
        self.norm = nn.LayerNorm(3)
        self.residual = True
        self.recurrent_dropout = 0.5
        self._reset_after, self._norm, self._options, self._weights = False, "batch", {}, None


def test_a_subclass_keeps_its_own_attributes(kernels):
    with pytest.warns(UserWarning, match=r"Wrapped sets .* super\(\).__init__") as caught:
        layer = Wrapped()
    assert len(caught) == 2
    theirs, input = nn.GRU(3, 3, 2), torch.randn(4, 2, 3)
    theirs.load_state_dict(layer.state_dict(), strict=False)
    assert isinstance(layer.norm, nn.LayerNorm) and layer.residual is True
    layer.recurrent_dropout, layer.norm, layer._residual = 0.25, None, True
    for module in layer, copy.deepcopy(layer):
        torch.testing.assert_close(module(input), theirs(input))
    assert kernels.passes["forward"] == 2


def test_a_converted_layer_keeps_its_private_names():
    theirs = nn.GRU(3, 3, 2).double()
    theirs._residual = True
    ours = copy.deepcopy(fused_gru.convert(copy.deepcopy(theirs)))
    assert_twins_agree((ours, theirs), randn(4, 2, 3))
    assert fused_gru.revert(ours)._residual is True


@pytest.mark.parametrize("options", [{}, {"coupled_gates": True}, {"norm": "batch"}], ids=str)
@pytest.mark.parametrize("base", [fused_gru.GRU, fused_gru.GRUCell])
def test_an_overridden_reset_parameters_runs_once_on_the_final_tensors(base, options):
    class Constant(base):
        def reset_parameters(self):
            calls.append([weight.shape for weight in self.parameters()])
            for weight in self.parameters():
                nn.init.constant_(weight, 0.25)

    calls = []
    weights = [*Constant(3, 5, **options).parameters()]
    assert calls == [[weight.shape for weight in weights]]
    assert all((weight == 0.25).all() for weight in weights)


@pytest.mark.parametrize(("stored", "loading"), [*itertools.product(HIDDEN, HIDDEN)], ids=str)
def test_a_state_dict_loads_only_under_its_own_options(stored, loading):
    source, target = (Model(variant(num_layers=2, **options)) for options in (stored, loading))
    state = source.state_dict()
    assert len(state) == 8 + bool(stored)
    if stored in ({}, loading):  # a dict without the entry may be from release 0.1.0
        target.load_state_dict(state)
    else:
        with pytest.raises(RuntimeError, match=f"layer.options_{next(iter(stored))}"):
            target.load_state_dict(state)
        assert len(target.load_state_dict(state, strict=False).unexpected_keys) == 1
    assert_same(named_tensors(target), named_tensors(source))


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_a_variants_state_dict_does_not_load_into_torch(kind):
    state = variant(kind, reset_after=False).state_dict()
    with pytest.raises(RuntimeError, match="reset_after"):
        getattr(nn, kind)(3, 5).load_state_dict(state)


def test_options_that_do_not_change_eval_mode_add_nothing():
    layer = fused_gru.GRU(3, 5, recurrent_dropout=0.5, residual=True)
    nn.GRU(3, 5).load_state_dict(layer.state_dict())


def test_the_entry_survives_what_programs_do_to_state_dicts():
    layer, input = variant(num_layers=2, residual=True), randn(4, 2, 3)
    expected, file = outcome(layer, input), io.BytesIO()
    torch.save({name: (t + 3 * t) / 4 for name, t in layer.state_dict().items()}, file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layer.load_state_dict(state, assign=True)
        assert_same(torch.func.functional_call(layer, state, input), tuple(expected[0]))
    assert_same(outcome(layer, input), expected)
    assert {t.dtype for t in layer.half().state_dict().values()} == {torch.float16}


@pytest.mark.parametrize(
    "options",
    [{}, {"reset_after": False, "bias": False}, {"recurrent_dropout": 0.5, "bias": False}],
    ids=str,
)
@pytest.mark.parametrize("scale", [1, 0.01])
@pytest.mark.parametrize("hidden", [8, 256])
def test_layer_norm_as_built_trains_on_long_sequences(hidden, scale, options):
    layer = fused_gru.GRU(10, hidden, norm="layer", **options)
    layer(scale * torch.randn(3000, 2, 10))[0].square().mean().backward()
    assert all(0 < weight.grad.norm() < 100 for weight in layer.parameters())
