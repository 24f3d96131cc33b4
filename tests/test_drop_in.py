"""With default options, both classes are torch's in every way that a program can see."""

from itertools import product

import pytest
import torch
from parity import assert_accurate
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing._internal.common_modules import ModuleErrorEnum, module_db
from torch.testing._internal.two_tensor import TwoTensor
from twins import STACK, assert_same, assert_twins_agree, loss, outcome, pack, randn, tensors, twins

import fused_gru

CONSTRUCTORS = [
    ("GRU", (3, 5)),
    ("GRU", (3, 5, 2, False, True, 0.25, True)),
    ("GRUCell", (3, 5)),
    ("GRUCell", (3, 5, False, "cpu", torch.float64)),
]


@pytest.mark.parametrize(("kind", "arguments"), CONSTRUCTORS, ids=str)
def test_seeded_construction_and_reset(kind, arguments):
    def built(library):
        torch.manual_seed(4)
        layer = getattr(library, kind)(*arguments)
        first = {name: t.clone() for name, t in layer.state_dict().items()}
        layer.reset_parameters()
        return layer, (first, layer.state_dict(), torch.get_rng_state())

    (ours, our_values), (theirs, their_values) = built(fused_gru), built(nn)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == f"fused_gru.{theirs!r}"
    assert [*ours.state_dict()] == [*theirs.state_dict()]
    torch.testing.assert_close(our_values, their_values, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["batched", "unbatched", "sorted", "unsorted"])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("dropout", [0, 0.5, 1])
@pytest.mark.parametrize("h0", [False, True])
def test_values_strides_and_dropout_masks(kernels, layout, batch_first, dropout, h0):
    pair = twins(num_layers=3, bidirectional=True, batch_first=batch_first, dropout=dropout)
    input, hx = randn(4, 4, 3, grad=True), randn(6, 4, 5, grad=True)
    if layout == "unbatched":
        input, hx = input[0], hx[:, 0]
    elif layout == "sorted":
        input = pack_padded_sequence(input, [4, 2, 2, 1], batch_first)
    elif layout == "unsorted":
        input = pack(input, [2, 4, 1, 2], batch_first)
    found = []
    for layer in pair:
        results, grads = outcome(layer, input, hx if h0 else None)
        with torch.no_grad():
            results += tensors(layer(input, hx if h0 else None))
        found.append((results, grads, torch.get_rng_state()))
    assert_same(*found, check_stride=False)
    assert_same(found[0][0], found[1][0], check_stride=True)
    assert kernels.passes["forward"] == 2 * kernels.passes["backward"] > 0


def test_packed_result_keeps_the_indices(kernels):
    input = pack(randn(4, 3, 3), [2, 4, 1])
    output, _ = twins()[0](input)
    assert type(output) is PackedSequence
    assert all(a is b for a, b in zip(output[1:], input[1:], strict=True))


def test_handmade_batch_sizes(kernels):
    (ours, theirs), data = twins(), randn(7, 3, grad=True)
    expected = outcome(theirs, PackedSequence(data, torch.tensor([3, 2, 2, 0])))
    for sizes in torch.tensor([3, 2, 2, 0]), torch.tensor([3, 9, 2, 9, 2])[::2]:
        assert_same(outcome(ours, PackedSequence(data, sizes)), expected)
    assert kernels.passes["backward"] == 2


@pytest.mark.parametrize("shape", [(), (1,), (4,), (0,)], ids=str)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("h0", [False, True])
def test_cell(kernels, shape, bias, h0):
    hx = randn(*shape, 5, grad=True) if h0 else None
    assert_twins_agree(twins("GRUCell", bias=bias), randn(*shape, 3, grad=True), hx)
    assert kernels.passes == {"forward": 1, "backward": 1}


@pytest.mark.parametrize("name", ["bias_ih", "bias_hh"])
def test_cell_with_one_bias_removed(kernels, name):
    pair = twins("GRUCell")
    for cell in pair:
        setattr(cell, name, None)
    assert_twins_agree(pair, randn(4, 3, grad=True), randn(4, 5, grad=True))
    assert_twins_agree(pair, torch._neg_view(randn(4, 3, grad=True)))
    assert kernels.passes["backward"] == 2


@pytest.mark.parametrize("options", [{}, {"coupled_gates": True}, {"norm": "batch"}], ids=str)
def test_cell_result_can_be_edited_and_detached(options):
    state = fused_gru.GRUCell(3, 5, **options)(torch.randn(4, 3))
    state.relu_().sum().backward()
    assert not state.detach_().requires_grad


def _unaligned(tensor):
    memory = bytearray(tensor.numel() * 8 + 1)
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape).copy_(tensor)


DISGUISES = {
    "strided": lambda t: torch.stack([t, t], -1)[..., 1],
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "expanded": lambda t: t[:1].expand(t.shape),
    "one value": lambda t: t.flatten()[0].expand(t.shape),
    "unaligned": _unaligned,
    "negated": torch._neg_view,
    "zero": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype),
}


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("role", ["input", "hx", "weights", "gradients"])
@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_odd_tensors_give_the_results_of_clean_ones(kernels, kind, role, disguise):
    ours, theirs = twins(kind, **(STACK if kind == "GRU" else {}))
    leading = (4, 2) if kind == "GRU" else (2,)
    input, hx = randn(*leading, 3), randn(*leading, 5)
    given = {"input": [input], "hx": [hx], "weights": [w.detach() for w in ours.parameters()]}
    given["gradients"] = [torch.randn_like(t) for t in tensors(theirs(input, hx))]
    odd = given | {role: [DISGUISES[disguise](t) for t in given[role]]}
    clean = {name: [torch.empty(t.shape).double().copy_(t) for t in odd[name]] for name in odd}

    def run(layer, values):
        sources = [t.requires_grad_() for t in values["input"] + values["hx"] + values["weights"]]
        weights = dict(zip(layer.state_dict(), sources[2:], strict=True))
        results = tensors(torch.func.functional_call(layer, weights, tuple(sources[:2])))
        return results, torch.autograd.grad(results, sources, values["gradients"])

    assert_same(run(ours, odd), run(theirs, clean))
    assert kernels.passes == {"forward": 1, "backward": 1}


def test_sparse_incoming_gradient(kernels):
    input, rows = randn(6, 3, grad=True), torch.tensor([1, 4])
    cell = twins("GRUCell")
    grads = [
        torch.autograd.grad(nn.functional.embedding(rows, layer(input), sparse=sparse).sum(), input)
        for layer, sparse in zip(cell, (True, False), strict=True)
    ]
    assert_same(*grads)
    assert kernels.passes["backward"] == 1


def test_subclass_comes_back_as_itself(kernels):
    class Tagged(torch.Tensor):
        pass

    pair, input = twins(), randn(4, 2, 3, grad=True).as_subclass(Tagged)
    assert [type(layer(input)[0]) for layer in pair] == [Tagged, Tagged]
    assert_twins_agree(pair, input)
    assert kernels.passes["backward"] == 1


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_complex_dtype(kind):
    input = torch.randn(4, 3, dtype=torch.complex128)
    assert_same(*(layer(input) for layer in twins(kind, dtype=torch.complex128)))


def test_bias_that_only_broadcasts():
    pair = twins()
    for layer in pair:
        layer.bias_ih_l0 = nn.Parameter(torch.ones(1, dtype=torch.float64))
    assert_twins_agree(pair, randn(4, 2, 3, grad=True))


NARROW = [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
@pytest.mark.parametrize("dtypes", [*product(NARROW, NARROW, [None, *NARROW])], ids=str)
def test_autocast(kernels, kind, dtypes):
    options = STACK if kind == "GRU" else {}
    ours, theirs = twins(kind, 8, 16, dtypes[0], **options)
    leading = (4, 6) if kind == "GRU" else (6,)
    arguments = [torch.randn(*leading, 8, dtype=dtypes[1], requires_grad=True)]
    if dtypes[2]:
        arguments.append(torch.randn(*leading, 16, dtype=dtypes[2], requires_grad=True))

    def run(layer, arguments):
        with torch.autocast("cpu", torch.bfloat16):
            results = tensors(layer(*arguments))
        sources = [*arguments, *layer.parameters()]
        grads = torch.autograd.grad(loss([t.double() for t in results]), sources)
        return dict(enumerate([*results, *grads]))

    found = run(ours, arguments), run(theirs, arguments)
    assert_accurate(*found, run(theirs.double(), [t.double() for t in arguments]))
    assert kernels.passes == {"forward": 1, "backward": 1}


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16], ids=str)
def test_result_dtypes_under_autocast(kernels, kind, autocast):
    dtypes = [*NARROW, torch.float16]
    for weights, input, hx in product(dtypes, dtypes, [None, *dtypes]):
        pair = twins(kind, dtype=weights)
        state = hx and torch.randn(1 if kind == "GRU" else 4, 5, dtype=hx)
        arguments = torch.randn(4, 3, dtype=input), state
        with torch.autocast("cpu", autocast):
            ours, theirs = ([t.dtype for t in tensors(layer(*arguments))] for layer in pair)
        assert ours == theirs, (weights, input, hx)
    assert kernels.passes["forward"] == 36


@pytest.mark.parametrize(("inputs", "hidden"), [(3, 0), (0, 5)])
@pytest.mark.parametrize("shape", [(), (4,)], ids=str)
def test_cell_without_units_or_inputs(inputs, hidden, shape):
    arguments = randn(*shape, inputs, grad=True), randn(*shape, hidden, grad=True)
    pair = twins("GRUCell", inputs, hidden)
    assert_twins_agree(pair, *arguments)
    for options in {"reset_after": False}, {"norm": "layer"}, {"norm": "batch"}:
        cell = fused_gru.GRUCell(inputs, hidden, **options).double()
        assert cell(*arguments).shape == (*shape, hidden)


@pytest.mark.parametrize("form", ["batch_first", "time-major", "packed"])
def test_torchs_per_sample_gradients(form):
    input, found = randn(4, 4, 3), []
    input = pack_padded_sequence(input, [4, 3, 3, 1]) if form == "packed" else input
    for layer in twins(**STACK, batch_first=form == "batch_first"):
        call = call_for_per_sample_grads(layer, batch_size=4, batch_first=form != "time-major")
        loss(call(input)).backward()
        found.append([weight.grad_sample for weight in layer.parameters()])
    assert_same(*found)


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_a_subclass_that_wraps_tensors_gets_torchs_operators(kind):
    input = TwoTensor(randn(4, 3), randn(4, 3))
    with torch.no_grad():
        ours, theirs = (tensors(layer(input))[0] for layer in twins(kind))
    assert_same((ours.a, ours.b), (theirs.a, theirs.b))
    assert fused_gru.explain(twins(kind)[0], input).startswith("torch route (TwoTensor")


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_meta_device(kind):
    with torch.device("meta"):
        ours, theirs = twins(kind)
        results = [tensors(layer(randn(4, 3))) for layer in (ours, theirs)]
        loss(results[0]).backward()
    assert_same(*results)
    assert all(weight.grad.is_meta for weight in ours.parameters())
    ours.to_empty(device="cpu").reset_parameters()
    theirs.load_state_dict(ours.state_dict(), assign=True)
    assert_twins_agree((ours, theirs), randn(4, 3))


def test_default_device_and_dtype_do_not_reach_the_results(kernels):
    pair, input = twins(**STACK), pack(randn(4, 2, 3), [3, 4])
    with torch.device("meta"):
        results = pair[0](input)
    assert_same(results, pair[1](input))
    assert kernels.passes["forward"] == 1


@pytest.fixture(params=["GRU", "GRUCell"])
def torch_cases(request):
    """PyTorch's own cases for one of its classes, and our class."""
    (info,) = (i for i in module_db if i.module_cls is getattr(nn, request.param))
    return info, getattr(fused_gru, request.param)


@pytest.mark.parametrize("training", [False, True])
def test_pytorchs_own_samples(kernels, torch_cases, training):
    info, cls = torch_cases
    samples = info.module_inputs_func(info, "cpu", torch.float64, True, training)
    for sample in samples:
        built, called = sample.constructor_input, sample.forward_input
        pair = [c(*built.args, **built.kwargs).double() for c in (cls, info.module_cls)]
        pair[0].load_state_dict(pair[1].state_dict())
        assert_twins_agree([layer.train(training) for layer in pair], *called.args, **called.kwargs)
    assert kernels.passes["backward"] == len(samples) > 0


def test_pytorchs_own_errors(torch_cases):
    info, cls = torch_cases
    errors = info.module_error_inputs_func(info, "cpu", torch.float32, False, False)
    assert errors
    for error in errors:
        built = error.module_error_input.constructor_input
        called = error.module_error_input.forward_input
        with pytest.raises(error.error_type, match=error.error_regex):
            layer = cls(*built.args, **built.kwargs)
            if error.error_on == ModuleErrorEnum.FORWARD_ERROR:
                layer(*called.args, **called.kwargs)
