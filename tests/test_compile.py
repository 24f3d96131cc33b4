"""torch.compile. Inductor is slow to run, so most cases stop at the graphs that it would get."""

import copy
import logging.handlers

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from twins import (
    OPTIONS,
    STACK,
    Model,
    Ragged,
    assert_agrees_with_eager,
    assert_same,
    assert_twins_agree,
    needs_compiler,
    outcome,
    pack,
    randn,
    twins,
    variant,
)

import fused_gru
from fused_gru import _operators
from fused_gru._call import DIFFERENTIABLE, Call

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    # torch causes this one itself, and hides it in a way that an "error" filter defeats.
    "ignore:The .grad attribute of a Tensor that is not a leaf",
)


@pytest.fixture(autouse=True)
def fresh_and_quiet():
    torch._dynamo.reset()
    logger, handler = logging.getLogger("torch._dynamo"), logging.handlers.BufferingHandler(1000)
    logger.addHandler(handler)
    yield
    logger.removeHandler(handler)
    assert not [record.getMessage() for record in handler.buffer]


@pytest.fixture
def allow_rnn():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


def whole(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@needs_compiler
def test_inductor_compiles_one_graph_for_every_length(kernels, allow_rnn):
    ours, theirs = map(Model, twins(**STACK, batch_first=True))
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(ours, backend=counter, fullgraph=True, dynamic=True)
    assert_twins_agree((compiled, theirs), randn(2, 7, 3, grad=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch, steps in (6, 40), (3, 2):
            assert_twins_agree((compiled, theirs), randn(batch, steps, 3, grad=True))
    assert len(counter.graphs[-1].graph.nodes) < 50
    assert kernels.passes == {"forward": 3, "backward": 3}


@pytest.mark.parametrize("bare", [False, True])
def test_without_allow_rnn_the_graph_breaks_as_for_torch(kernels, bare):
    pair = twins(**STACK, dropout=0.5)
    counters = [CompileCounterWithBackend("aot_eager") for _ in pair]
    for steps in range(2, 14):
        input, found = randn(steps, 2, 3, grad=True), []
        for layer, counter in zip(pair, counters, strict=True):
            model = (layer if bare else Model(layer)).train(steps % 2 == 0)
            found.append(outcome(torch.compile(model, backend=counter), input))
        assert_same(*found)
    assert counters[0].frame_count == counters[1].frame_count
    assert kernels.passes == {"forward": 18, "backward": 18}
    assert not torch._dynamo.config.allow_rnn


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("lengths", [[4, 2], [2, 4]], ids=["sorted", "unsorted"])
def test_packed(kernels, allowed, lengths):
    ours, theirs = twins(**STACK)
    input = randn(4, 2, 3)
    input = torch.nn.utils.rnn.pack_padded_sequence(input, lengths, False, lengths[0] == 4)
    with torch._dynamo.config.patch(allow_rnn=allowed):
        assert_twins_agree((torch.compile(ours, backend="aot_eager"), theirs), input)
    assert kernels.passes == {"forward": 1, "backward": 1}


def test_bare_layer_unbatched_and_in_inference(kernels, allow_rnn):
    (ours, theirs), input = twins(), randn(4, 3)
    with torch.inference_mode():
        assert_same(whole(ours)(input), theirs(input))
    assert kernels.passes == {"forward": 1}


def test_functional_and_cell_need_no_flag(kernels):
    ours, theirs = twins()
    weights = [fused_gru.functional.Weights(*ours.parameters())]
    call = whole(lambda x: fused_gru.functional.gru(x, None, weights, lengths=[4, 4]))
    input = randn(4, 2, 3, grad=True)
    assert_same(outcome(ours, input, call=call), outcome(theirs, input))
    ours, theirs = twins("GRUCell", bias=False)
    assert_twins_agree((whole(ours), theirs), randn(2, 3), randn(2, 5, grad=True))
    assert kernels.passes == {"forward": 2, "backward": 2}


@pytest.mark.parametrize(
    ("options", "training"),
    [({"norm": "layer", "recurrent_dropout": 0.5, "dropout": 0.5}, True), (OPTIONS[-1], False)],
    ids=str,
)
def test_options(kernels, allow_rnn, options, training):
    model = Ragged(variant(**STACK, **options)).train(training)
    extras = torch.tensor([4, 0, 2]), torch.eye(4, 3)
    assert_agrees_with_eager(whole, model, randn(4, 3, 3), randn(4, 3, 5, grad=True), *extras)
    assert kernels.passes == {"forward": 4, "backward": 4}


@pytest.mark.parametrize("lengths", [None, torch.tensor([2, 1, 0])])
def test_batch_norm_in_training_is_one_node(kernels, allow_rnn, lengths):
    model = Ragged(variant(norm="batch", reset_after=False))
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(copy.deepcopy(model), backend=counter, fullgraph=True, dynamic=True)
    for steps, stance in (7, "default"), (30, "fail_on_recompile"):
        arguments = randn(steps, 3, 3), None, lengths, torch.rand(steps, 3) < 0.1
        with torch.compiler.set_stance(stance):
            assert_twins_agree((compiled, model), *arguments)
        assert_same([*compiled.buffers()], [*model.buffers()])
    assert [node.target for node in counter.graphs[-1].graph.nodes].count(_operators.gru) == 1
    assert kernels.passes == {"forward": 4, "backward": 4}


def test_compiled_autograd(kernels):
    (ours, theirs), input = twins(), randn(4, 2, 3)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        found = outcome(ours, input)
    assert_same(found, outcome(theirs, input))
    assert kernels.passes["backward"] == 1


def test_a_saved_graph_may_leave_out_the_autocast_field(kernels):
    layer, input, hx = variant(), randn(4, 2, 3), randn(1, 2, 5)
    form = [False, False, True, True, False, True]
    output = torch.ops.fused_gru.forward(form, input, layer.all_weights[0], *[None] * 4, hx, True)[
        0
    ]
    outputs = output, layer(input, hx)[0]
    assert torch.equal(*outputs)
    assert torch.equal(*(torch.autograd.grad(o.sum(), layer.bias_hh_l0)[0] for o in outputs))


@pytest.mark.parametrize("case", ["plain", "packed", "options"])
def test_opcheck(case):
    options = case == "options"
    layer = variant(**STACK, norm="layer" if options else None)
    weights = [weight for cell in layer.all_weights for weight in cell]
    call = Call(randn(4, 2, 3), randn(4, 2, 5, grad=True), weights, bidirectional=True)
    if case == "packed":
        data, sizes = pack(call.input, [4, 2])[:2]
        call = call._replace(input=data, batch_sizes=sizes)
    if options:
        call = call._replace(lengths=torch.tensor([4, 1]), resets=torch.eye(4, 2) > 0)
        call = call._replace(masks=randn(4, 2, 5), reset_after=False, norm="layer")
    call.input.requires_grad_()
    # What is saved has gaps, which only this mode fills.
    torch.use_deterministic_algorithms(options)
    try:
        torch.library.opcheck(_operators.gru, (*call,))
        call = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (*call,))
        torch.library.opcheck(_operators.gru, call, {"save": True})
        output, *_, saved = _operators.gru(*call, save=True)
        needs = [name == "input" for name in DIFFERENTIABLE]
        needs += [i % 3 > 0 for i in range(len(weights))]
        torch.library.opcheck(_operators.gru_backward, (saved, output, None, needs, *call))
    finally:
        torch.use_deterministic_algorithms(False)
