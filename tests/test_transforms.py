"""torch.func's grad and vmap on the kernels, against the reference equations."""

from unittest import mock

import pytest
import torch
from parity import by_reference
from torch.func import functional_call, grad, jacrev, stack_module_state, vjp, vmap
from twins import OPTIONS, STACK, assert_same, loss, pack, randn, tensors, twins, variant

import fused_gru
from fused_gru import _reference, _transforms


def on_kernels(function, kernels, backward_passes):
    """Its results, which must be those of the equations without using them."""
    torch.manual_seed(1)
    with mock.patch.object(_reference, "run", None):
        found = function()
    assert kernels.passes["forward"] > 0 and kernels.passes["backward"] == backward_passes
    torch.manual_seed(1)
    with by_reference():
        assert_same(found, function())
    return found


def weights_of(layer):
    return {name: weight.detach() for name, weight in layer.named_parameters()}


def per_sample(layer, *arguments, in_dims=0, **keywords):
    def own_loss(weights, *own):
        return loss(functional_call(layer, weights, own))

    dims = in_dims if isinstance(in_dims, tuple) else (in_dims,) * len(arguments)
    return vmap(grad(own_loss, (0, 1)), (None, *dims), **keywords)(weights_of(layer), *arguments)


@pytest.mark.parametrize(
    ("options", "shape", "state"),
    [
        (STACK, (6, 3), (4, 5)),
        (STACK | {"batch_first": True}, (2, 6, 3), (4, 2, 5)),
        ({"bias": False}, (6, 2, 3), (1, 2, 5)),
    ],
    ids=str,
)
@pytest.mark.parametrize("shared_state", [False, True])
def test_per_sample_gradients_are_torchs(kernels, options, shape, state, shared_state):
    ours, theirs = twins(**options)
    inputs, states = randn(*shape, 3), randn(3, *state)
    hx, dims = (states[0], (-1, None)) if shared_state else (states, (-1, 0))
    found = on_kernels(lambda: per_sample(ours, inputs, hx, in_dims=dims), kernels, 3)
    assert kernels.passes["forward"] == 1 + 3, "the samples' forward pass is one call"
    for i in range(3):
        results = theirs(inputs[..., i], states[0 if shared_state else i])
        expected = torch.autograd.grad(loss(results), [*theirs.parameters()])
        assert_same([grads[i] for grads in found[0].values()], [*expected])


@pytest.mark.parametrize("options", [o for o in OPTIONS if o.get("norm") != "batch"], ids=str)
def test_options_and_extra_arguments(kernels, options):
    layer = variant(**options)
    lengths, resets = torch.tensor([[6, 0], [2, 5], [1, 6]]), torch.rand(6, 2) < 0.3
    arguments = randn(3, 6, 2, 3), None, lengths, resets, randn(6, 3, 2, 1), randn(3, 6, 2, 5)
    dims = 0, None, 0, None, 1, 0
    on_kernels(
        lambda: per_sample(layer, *arguments, in_dims=dims, randomness="different"), kernels, 3
    )


def test_dropout_follows_vmaps_randomness(kernels):
    layer, inputs = variant(**STACK, dropout=0.5), randn(6, 3).expand(3, 6, 3)
    found = on_kernels(lambda: per_sample(layer, inputs, randomness="different"), kernels, 6)
    assert not torch.equal(found[1][0], found[1][1])
    with pytest.raises(RuntimeError, match="randomness"):
        per_sample(layer, inputs)


def test_packed_input(kernels):
    layer, packed = variant(**STACK), pack(randn(6, 2, 3), [2, 6])
    data = randn(3, *packed.data.shape)
    gradient = grad(lambda own: loss(layer(packed._replace(data=own))))
    on_kernels(lambda: vmap(gradient)(data), kernels, 3)


def test_stacked_models(kernels):
    layers, input = [variant(**STACK) for _ in range(3)], randn(6, 2, 3)
    weights = stack_module_state(layers)[0]

    def run():
        results = vmap(lambda own: functional_call(layers[0], own, input))(weights)
        return results, torch.autograd.grad(loss(results), [*weights.values()])

    on_kernels(run, kernels, 3)


def test_ordinary_backward_through_nested_vmaps_is_one_pass(kernels):
    layer, input = variant(**STACK), randn(2, 3, 6, 3, grad=True)

    def run():
        results = vmap(vmap(layer))(input)
        return results, torch.autograd.grad(loss(results), [input, *layer.parameters()])

    on_kernels(run, kernels, 1)


def test_a_jacobian_of_one_result(kernels):
    layer, input = variant(), randn(6, 3)
    on_kernels(lambda: jacrev(lambda own: layer(own)[1])(input), kernels, 5)


def test_many_tiny_samples_take_the_equations_together(kernels):
    layer, inputs = variant(), randn(200, 3, 3)
    found = per_sample(layer, inputs)
    assert kernels.passes == {"forward": 1}
    with mock.patch.object(_transforms, "_loop_pays", lambda *_: True):
        assert_same(found, per_sample(layer, inputs))
    assert kernels.passes["backward"] == 200


def test_derivatives_of_gradients(kernels):
    layer, inputs = variant(**STACK), randn(3, 6, 3)
    gradient = grad(lambda own: loss(layer(own)).sin())

    def run():
        second = vmap(grad(lambda own: gradient(own).square().sum()))(inputs)
        # As in meta-learning: ordinary autograd through the transform.
        outer = torch.autograd.grad(vmap(gradient)(inputs).square().sum(), [*layer.parameters()])
        pullback = vjp(lambda own: layer(own)[0], inputs[0])[1]
        return second, outer, jacrev(gradient)(inputs[0]), pullback(randn(6, 10))

    torch.manual_seed(1)
    found = run()
    assert kernels.passes["backward"] > 0
    torch.manual_seed(1)
    with by_reference():
        assert_same(found, run())


def test_a_pullback_under_forward_ad():
    layer, input, incoming = variant(), randn(6, 3), randn(6, 5)
    pullback = vjp(lambda own: layer(own)[0], input)[1]
    assert_same(*torch.func.jvp(pullback, (incoming,), (incoming,)))


def test_what_stays_with_the_equations(kernels):
    layer, input, routes = variant(), randn(6, 2, 3), []

    def explained(layer):
        return lambda own: routes.append(fused_gru.explain(layer, own).split()[0]) or layer(own)[0]

    assert_same(torch.func.functionalize(explained(layer))(input), tensors(layer(input))[0])
    torch.func.jvp(explained(layer), (input,), (input,))
    vmap(explained(variant(norm="batch").eval()), 1)(input)
    vmap(explained(layer))(input)
    vmap(explained(layer), 1)(input)
    assert routes == [*["reference"] * 4, "transforms"]
