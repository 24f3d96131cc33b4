"""Batch norm in training: its gradients where sequences are alike, and its running statistics."""

import copy
from unittest import mock

import pytest
import torch
from parity import assert_accurate, by_reference
from torch.nn.utils.rnn import PackedSequence
from torch.utils.checkpoint import checkpoint
from twins import STACK, assert_same, loss, named_tensors, outcome, pack, randn, tensors, variant

import fused_gru
from fused_gru import _batch_norm
from fused_gru.functional import Weights, gru

KINDS = [{}, {"reset_after": False, "bias": False}, {"coupled_gates": True}]


@pytest.mark.parametrize("options", [*KINDS, {"recurrent_dropout": 0.5}], ids=str)
@pytest.mark.parametrize("batch", [2, 5])
@pytest.mark.parametrize("tail", [0, 0.01, 1], ids=["silent", "quiet", "loud"])
def test_gradients_stay_small_through_a_long_tail(tail, batch, options):
    layer, input = fused_gru.GRU(10, 32, norm="batch", **options), torch.randn(1000, batch, 10)
    input[50:] *= tail
    layer(input)[1].square().mean().backward()
    assert all(weight.grad.norm() < 100 for weight in layer.parameters())


def ragged(layer, input):
    return layer(input, None, [6, 4, 1])


def twice_packed(layer, input):
    return layer(pack(input, [6, 4, 1])), layer(pack(input, [2, 3, 5]))


def alone_and_together(layer, input):
    return layer(input[:, 0]), layer(input), layer(input[:, :1])


def cell_on_a_changing_batch(cell, input):
    return [cell(row[:count], cell(row[:count])) for row, count in zip(input, [1, 3, 1, 2] * 2)]  # noqa: B905


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("options", KINDS, ids=str)
@pytest.mark.parametrize(
    "use", [ragged, twice_packed, alone_and_together, cell_on_a_changing_batch]
)
def test_checkpointing_changes_nothing(use, options, reentrant):
    kind, shape = ("GRUCell", {}) if use is cell_on_a_changing_batch else ("GRU", STACK)
    layer, input, found = variant(kind, norm="batch", **shape, **options), randn(6, 3, 3), []
    for checkpointed in False, True:
        twin, leaf = copy.deepcopy(layer), input.clone().requires_grad_()

        def segment(x, twin=twin):
            return loss(use(twin, x))

        for _ in range(2):
            first, second = (
                checkpoint(segment, x, use_reentrant=reentrant) if checkpointed else segment(x)
                for x in (leaf, 1 * leaf)
            )
            (first + second).backward()
        found.append(([t.grad for t in (leaf, *twin.parameters())], [*twin.buffers()]))
    assert_same(*found)


@pytest.mark.parametrize("lengths", [None, torch.tensor([3, 1])], ids=["dense", "ragged"])
@pytest.mark.parametrize("compiled_outside", [False, True])
def test_checkpointing_with_the_compiler(compiled_outside, lengths):
    def compiled(function):
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    def checkpointed(function):
        return lambda input: checkpoint(function, input, use_reentrant=False)

    # A checkpoint inside a graph saves the buffers, as for nn.BatchNorm1d, so it takes one call.
    layer, inputs, found = variant(norm="batch"), randn(1 if compiled_outside else 3, 3, 2, 3), []
    wrappers = (checkpointed, compiled) if compiled_outside else (compiled, checkpointed)
    torch._dynamo.reset()
    for wrapped in False, True:
        twin = copy.deepcopy(layer)

        def segment(input, twin=twin):
            return twin(input, None, lengths)[0].sin()

        run = wrappers[1](wrappers[0](segment)) if wrapped else segment
        with torch._dynamo.config.patch(allow_rnn=True):
            loss([run(input) for input in inputs]).backward()
        found.append(([weight.grad for weight in twin.parameters()], [*twin.buffers()]))
    assert_same(*found)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_does_not_restore_the_random_state(reentrant):
    def forgetful(layer, input):
        options = {"use_reentrant": reentrant, "preserve_rng_state": False}
        return checkpoint(lambda x: loss(ragged(layer, x)), input, **options)

    layer, input = variant(norm="batch"), randn(6, 3, 3, grad=True)
    twin = copy.deepcopy(layer)
    for _ in range(2):
        forgetful(layer, input).backward()
        loss(ragged(twin, input)).backward()
    assert_same(*([w.grad for w in module.parameters()] for module in (layer, twin)))
    with pytest.raises(RuntimeError, match="preserve_rng_state=True"):
        (forgetful(layer, input) + forgetful(layer, input)).backward()


def test_a_training_call_between_an_eval_call_and_its_backward():
    layer, input = variant(norm="batch").eval(), randn(6, 3, 3)
    expected, results = outcome(layer, input)[1], layer(input)
    layer.train()(input)
    assert_same(torch.autograd.grad(loss(results), [*layer.parameters()]), expected)


def test_running_statistics_get_no_gradient_in_training(route):
    mean, variance = randn(15, grad=True), torch.ones(15, dtype=torch.float64)
    weights = [Weights(*variant(norm="batch").parameters(), 1 * mean, variance)]
    loss(gru(randn(6, 2, 3), None, weights, norm="batch", training=True, lengths=[6, 2])).backward()
    assert mean.grad is None and weights[0].weight_hh.grad.any()


def test_a_large_batch_is_summed_accurately(cpu_backend):
    layer, input = variant(hidden=8, norm="batch", dtype=torch.float32), torch.randn(3, 30_000, 3)
    incoming = torch.randn(3, 30_000, 8) + 1

    def gradients(layer):
        dtype = layer.gain_hh_l0.dtype
        layer(input.to(dtype))[0].backward(incoming.to(dtype))
        return {name: weight.grad for name, weight in layer.named_parameters()}

    with by_reference():
        expected = gradients(copy.deepcopy(layer)), gradients(copy.deepcopy(layer).double())
    assert_accurate(gradients(layer), *expected)
    assert cpu_backend.passes["backward"] == 1


def test_what_is_kept_for_checkpoints_is_bounded(monkeypatch):
    monkeypatch.setattr(_batch_norm, "_MAX_BYTES", 20_000)
    cell = variant("GRUCell", norm="batch")
    for _ in range(100):
        cell(randn(3))
    assert 0 < len(_batch_norm._seen) < 20


@pytest.mark.parametrize("name", ["gain_hh_l0", "bias_hh_l0", "running_var_hh_l0"])
@pytest.mark.parametrize("lengths", [None, [6, 4, 1]], ids=str)
def test_strided_tensors(name, lengths):
    layer, input = variant(norm="batch"), randn(6, 3, 3)
    strided = copy.deepcopy(layer)
    tensor = getattr(strided, name)
    tensor.data = torch.stack([tensor.data, torch.full_like(tensor, 7)], 1)[:, 0]
    assert_same(*(outcome(module, input, None, lengths) for module in (strided, layer)))
    assert_same(named_tensors(strided), named_tensors(layer))


def test_a_call_that_fails_late_leaves_the_statistics():
    layer, input = variant(norm="batch", dropout=0.5, **STACK), randn(6, 3, 3)
    before = copy.deepcopy([*layer.buffers()])
    data, sizes, order, _ = pack(input, [6, 4, 1])
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        layer(PackedSequence(data, sizes, order, torch.tensor([0, 1, 7])))
    with mock.patch.object(torch, "dropout", side_effect=MemoryError), pytest.raises(MemoryError):
        layer(input)
    assert_same([*layer.buffers()], before)
    assert tensors(layer(input)) and not torch.equal(layer.running_mean_hh_l0, before[0])


def test_a_checkpoint_never_takes_the_statistics_of_a_layer_that_is_gone():
    memory, input = bytearray(4 * 12), torch.randn(4, 1, 3, requires_grad=True)

    def layer_at_that_address(mean):
        layer = fused_gru.GRU(3, 4, norm="batch")
        layer.running_mean_hh_l0 = torch.frombuffer(memory, dtype=torch.float32).fill_(mean)
        torch.manual_seed(0)
        return layer

    gone = layer_at_that_address(5)
    gone(input), gone(input)
    layer = layer_at_that_address(0)
    output = checkpoint(layer, input, use_reentrant=False, preserve_rng_state=False)[0]
    found = torch.autograd.grad(output.sum(), input)
    torch.testing.assert_close(found, torch.autograd.grad(layer(input)[0].sum(), input))


@pytest.mark.parametrize("lengths", [None, [5, 2, 4]])
@pytest.mark.parametrize("order", [1, -1])
def test_16_bit_statistics_under_autocast_to_the_other_dtype(route, order, lengths):
    stored, cast = [torch.float16, torch.bfloat16][::order]
    layer = fused_gru.GRU(4, 8, 2, norm="batch").to(stored)
    wide, input = copy.deepcopy(layer).float(), torch.randn(5, 3, 4).to(stored)
    with torch.autocast("cpu", cast):
        found, expected = layer(input, lengths=lengths), wide(input.float(), lengths=lengths)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(layer.running_var_hh_l1, wide.running_var_hh_l1.to(stored))
