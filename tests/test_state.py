"""Copying and storing layers, and the many ways to change their weights."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from twins import OPTIONS, STACK, assert_same, assert_twins_agree, outcome, randn, twins, variant

import fused_gru


def saved_and_loaded(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("options", [{}, *OPTIONS], ids=str)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_copies_keep_their_options_and_own_their_weights(duplicate, options):
    layer, input = variant(**STACK, **options), randn(4, 3, 3)
    layer(input)
    twin = duplicate(layer)
    assert type(twin) is fused_gru.GRU and repr(twin) == repr(layer)
    expected = outcome(layer, input)
    for tensor in layer.state_dict().values():
        tensor.zero_()
    assert_same(outcome(twin, input), expected)


def test_layers_stored_by_release_0_1_still_open():
    """The file holds layers with an input and their results. Never write it again."""
    stored = torch.load(Path(__file__).parent / "data" / "layers-0.1.pt", weights_only=False)
    assert len(stored) == 4
    for layer, description, input, results in stored:
        assert repr(layer) == description
        assert_same(layer(input), results)


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_state_dict_loads_into_torch(kind):
    ours, theirs = twins(kind)
    ours.reset_parameters()
    theirs.load_state_dict(ours.state_dict())
    assert_twins_agree((ours, theirs), randn(4, 3))


def _weight_drop(layer, name):
    layer.raw = layer._parameters.pop(name)

    def drop(module, _):
        setattr(module, name, nn.functional.dropout(module.raw))

    layer.register_forward_pre_hook(drop)


CHANGES = {
    "old weight_norm": nn.utils.weight_norm,
    "weight_norm": parametrizations.weight_norm,
    "orthogonal": parametrizations.orthogonal,
    "pruning": lambda m, name: prune.l1_unstructured(m, name, 0.5),
    "weight drop": _weight_drop,
    "data in place": lambda m, name: getattr(m, name).data.mul_(2),
    "data replaced": lambda m, name: setattr(getattr(m, name), "data", randn(15, 5)),
    "parameter replaced": lambda m, name: setattr(m, name, nn.Parameter(randn(15, 5))),
    "registered": lambda m, name: m.register_parameter(name, nn.Parameter(randn(15, 5))),
    "tied": lambda m, name: setattr(m, name, getattr(m, name.replace("hh", "ih"))),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("kind", "name"), [("GRU", "weight_hh_l0"), ("GRUCell", "weight_hh")])
def test_changed_weights_take_effect_and_train(kernels, kind, name, change):
    pair, input = twins(kind, inputs=5), randn(4, 5)
    for layer in pair:
        layer(input)
        torch.manual_seed(2)
        CHANGES[change](layer, name)
        for _ in range(2):
            for weight, grad in zip(layer.parameters(), outcome(layer, input)[1], strict=True):
                weight.data -= 0.1 * grad
    assert_twins_agree(pair, input)
    assert kernels.passes["backward"] == 3


def test_functional_call_leaves_nothing_behind(kernels):
    pair, input, weight = twins(), randn(4, 3), randn(15, 5, grad=True)
    found = [torch.func.functional_call(m, {"weight_hh_l0": weight}, input)[0] for m in pair]
    assert_same(*((output, torch.autograd.grad(output.sum(), weight)) for output in found))
    assert_twins_agree(pair, input)
    assert kernels.passes["backward"] == 2


def test_options_show_in_repr():
    layer = fused_gru.GRU(3, 5, 2, recurrent_dropout=0.25, norm="layer", residual=True)
    assert repr(layer) == (
        "GRU(3, 5, num_layers=2, recurrent_dropout=0.25, norm='layer', residual=True)"
    )
    cell = fused_gru.GRUCell(3, 5, reset_after=False, coupled_gates=True)
    assert repr(cell) == "GRUCell(3, 5, reset_after=False, coupled_gates=True)"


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


class Wrapped(fused_gru.GRU):
    """Written for nn.GRU, with attributes that share their names with our options."""

    def __init__(self):
        super().__init__(3, 3, 2)
        self.norm = nn.LayerNorm(3)
        self.residual = True
        self.recurrent_dropout = 0.5


def test_a_subclass_keeps_its_own_attributes(kernels):
    layer, theirs, input = Wrapped(), nn.GRU(3, 3, 2), torch.randn(4, 2, 3)
    theirs.load_state_dict(layer.state_dict(), strict=False)
    assert isinstance(layer.norm, nn.LayerNorm) and layer.residual is True
    torch.testing.assert_close(layer(input), theirs(input))
    assert kernels.passes["forward"] == 1


def test_options_are_attributes():
    layer = fused_gru.GRU(3, 3, norm="layer")
    layer.recurrent_dropout = 0.5
    assert (layer.norm, layer.recurrent_dropout, layer.residual) == ("layer", 0.5, False)
    input = torch.randn(4, 8, 3)
    assert not torch.equal(layer(input)[0], layer(input)[0])
    with pytest.raises(ValueError, match="recurrent_dropout"):
        layer.recurrent_dropout = 2
    with pytest.raises(AttributeError, match="constructor"):
        layer.norm = None
