"""Copying and storing layers, and the many ways to change their weights."""

import copy
import io
import pickle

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


@pytest.mark.parametrize("before", [None, "parameter replaced", "registered"])
@pytest.mark.parametrize("how", ["list", "item"])
def test_assigned_flat_weights_take_effect_until_a_parameter_is_replaced(kernels, how, before):
    input, fast, found = randn(4, 3), randn(15, 5, grad=True), []
    for layer in twins():
        torch.manual_seed(2)
        if before:
            CHANGES[before](layer, "weight_hh_l0")
            layer(input)
        if how == "list":
            layer._flat_weights = [layer.weight_ih_l0, 2 * fast, *layer._flat_weights[2:]]
        else:
            layer._flat_weights[1] = 2 * fast
        output = layer(input)[0]
        layer.bias_ih_l0 = nn.Parameter(randn(15))
        found.append((output, torch.autograd.grad(output.sum(), fast), layer(input)))
    assert_same(*found)
    assert kernels.passes["backward"] == 1


def test_assigned_flat_weights_under_compile():
    pair, input, fast = twins(), randn(4, 3), randn(15, 5)
    for layer in pair:
        layer._flat_weights[1] = fast
    torch._dynamo.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = torch.compile(pair[0], backend="aot_eager", fullgraph=True)
        assert_same(compiled(input), pair[1](input))


def test_a_parametrised_layer_can_be_copied_after_a_call():
    layer, input = parametrizations.weight_norm(twins()[0], "weight_hh_l0"), randn(4, 3)
    layer._flat_weights = [weight.detach() for weight in layer._flat_weights]
    expected = layer(input)
    assert_same(copy.deepcopy(layer)(input), expected)
