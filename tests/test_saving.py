"""What autograd keeps between forward and backward, on every fused route."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from twins import OPTIONS, STACK, assert_same, loss, pack, randn, tensors, twins, variant

import fused_gru

# The class, its options, and the leading sizes of its input and state.
LAYERS = {
    "layer": ("GRU", {}, (4, 2), (1, 2)),
    "stack": ("GRU", STACK | {"batch_first": True}, (2, 4), (4, 2)),
    "dropout": ("GRU", {"num_layers": 2, "dropout": 0.5}, (4, 2), (2, 2)),
    "unbatched": ("GRU", {}, (4,), (1,)),
    "one step": ("GRU", {"num_layers": 2}, (1, 2), (2, 2)),
    "cell": ("GRUCell", {}, (2,), (2,)),
}
MODES = {"direct": contextlib.nullcontext, "operator": lambda: FlopCounterMode(display=False)}


@pytest.fixture(params=MODES)
def mode(request):
    return MODES[request.param]


@pytest.fixture(params=LAYERS)
def agree(request):
    """Compares what `story(layer, input, hx)` returns or raises for the twins."""
    kind, options, leading, state = LAYERS[request.param]
    pair, given = twins(kind, **options), (randn(*leading, 3), randn(*state, 5))

    def compare(story, may_be_more_lenient=False):
        found = []
        for layer in copy.deepcopy(pair):
            torch.manual_seed(1)
            try:
                found.append(story(layer, *(t.clone() for t in given)))
            except RuntimeError as error:
                assert "modified" in str(error)
                found.append(None)
        if found[1] is not None or not may_be_more_lenient:
            assert_same(*found)
        return found[1] is not None

    return compare


@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("leaves", [False, True])
def test_data_replaced_between_the_passes(kernels, agree, mode, leaves, second_order):
    def story(layer, input, hx):
        sources = [input.requires_grad_(), hx.requires_grad_(), *layer.parameters()]
        given = (input, hx) if leaves else (2 * input, 2 * hx)
        with mode():
            value = loss(layer(*given))
        # Only for ours, since nn.GRUCell goes wrong if its input is replaced.
        if isinstance(layer, (fused_gru.GRU, fused_gru.GRUCell)):
            for tensor in (*given, *layer.parameters()):
                tensor.data = torch.ones_like(tensor)
        grads = torch.autograd.grad(value, sources, create_graph=second_order)
        return torch.autograd.grad(loss(grads), sources) if second_order else grads

    assert agree(story)
    assert kernels.passes["forward"] > 0


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_data_of_a_variant_replaced_between_the_passes(options):
    layer, input, found = variant(**STACK, **options), randn(4, 3, 3), []
    for replaces in False, True:
        torch.manual_seed(1)
        twin = copy.deepcopy(layer)
        value = loss(twin(input, None, [4, 1, 3]))
        if replaces:
            doubled = 2 * nn.utils.parameters_to_vector(twin.parameters())
            nn.utils.vector_to_parameters(doubled, twin.parameters())
        found.append(torch.autograd.grad(value, [*twin.parameters()]))
    assert_same(*found)


@pytest.mark.parametrize("learns", ["weights", "all", "the last layer", "the input"])
def test_whatever_torch_lets_a_program_edit_before_backward(agree, mode, learns):
    def story(layer, input, hx, edited):
        weights = [*layer.parameters()]
        sources = {
            "weights": weights,
            "all": [input, hx, *weights],
            "the last layer": weights[-4:],
            "the input": [input],
        }[learns]
        layer.requires_grad_(False)
        for source in sources:
            source.requires_grad_()
        with mode():
            value = loss(layer(input, hx))
        with torch.no_grad():
            [input, hx, *weights][edited % (2 + len(weights))].add_(1)
        return torch.autograd.grad(value, sources)

    allowed = [agree(lambda *given, i=i: story(*given, i), True) for i in range(18)]
    assert any(allowed) and not all(allowed)


def test_a_second_derivative_after_such_an_edit_is_refused():
    layer = twins()[0]
    value = loss(layer(randn(4, 2, 3)))
    with torch.no_grad():
        layer.bias_hh_l0.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(value, layer.weight_hh_l0, create_graph=True)


def test_a_compiled_cell_lets_its_biases_be_edited():
    found, input = [], randn(2, 3)
    for cell in twins("GRUCell"):
        torch._dynamo.reset()
        value = loss(torch.compile(cell, backend="aot_eager", fullgraph=True)(input))
        with torch.no_grad():
            cell.bias_ih.add_(1)
        found.append(torch.autograd.grad(value, [*cell.parameters()]))
    assert_same(*found)


def test_lengths_resets_and_batch_sizes_may_be_refilled(mode):
    layer, input, found = variant(**STACK), randn(4, 3, 3), []
    for refills in False, True:
        lengths, resets, packed = (
            torch.tensor([4, 1, 3]),
            torch.eye(4, 3) > 0,
            pack(input, [4, 1, 3]),
        )
        with mode():
            value = loss(layer(input, None, lengths, resets)) + loss(layer(packed))
        for tensor in (lengths, resets, packed.batch_sizes) * refills:
            tensor.zero_()
        found.append(torch.autograd.grad(value, [*layer.parameters()]))
    assert_same(*found)


@pytest.mark.parametrize("covered", ["forward", "backward"])
def test_checkpoint_with_a_dispatch_mode_over_one_pass(kernels, agree, covered):
    def story(layer, input, hx):
        modes = {name: MODES["operator" if name == covered else "direct"] for name in passes}
        with modes["forward"]():
            value = loss(checkpoint(layer, input, hx, use_reentrant=False))
        with modes["backward"]():
            value.backward()
        return [weight.grad for weight in layer.parameters()]

    passes = "forward", "backward"
    assert agree(story)
    assert kernels.passes["backward"] > 0


@pytest.mark.parametrize("options", [{}, *OPTIONS], ids=str)
@pytest.mark.parametrize("form", ["dense", "ragged", "packed", "autocast"])
def test_every_route_saves_the_same_tensors(options, form):
    layer, input = variant(**STACK, **options).float(), torch.randn(4, 3, 3)
    arguments = {"ragged": (input, None, [4, 1, 3]), "packed": (pack(input, [4, 1, 3]),)}
    found = []
    for mode in MODES.values():
        found.append([])
        note = torch.autograd.graph.saved_tensors_hooks(
            lambda t: found[-1].append((t.shape, t.dtype)), lambda t: t
        )
        with note, mode(), torch.autocast("cpu", enabled=form == "autocast"):
            layer(*arguments.get(form, (input,)))
    assert found[0] == found[1] != []


def test_backward_frees_the_input_while_the_graph_lives():
    input = randn(4, 2, 3)
    storage = torch.multiprocessing.reductions.StorageWeakRef(input.untyped_storage())
    value = loss(twins()[0](input))
    del input
    assert not storage.expired()
    value.backward()
    assert storage.expired()


def shrink(tensor, bytes_short):
    storage = tensor.untyped_storage()
    storage.resize_(max(storage.nbytes() - bytes_short, 0))


@pytest.mark.parametrize("bytes_short", [8, 10**6])
@pytest.mark.parametrize("options", [{}, {"coupled_gates": True, "norm": "batch"}], ids=str)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_a_tensor_larger_than_its_storage_raises(backend, kind, training, options, bytes_short):
    layer = variant(kind, **options).train(training).to(backend.device)
    given = [randn(4, 2, 3), randn(1, 2, 5), torch.tensor([4, 2]), torch.ones(4, 2) > 0]
    given = given if kind == "GRU" else [randn(2, 3), randn(2, 5)]
    for i in range(len(given) + len([*layer.parameters(), *layer.buffers()])):
        twin, arguments = copy.deepcopy(layer), [t.to(backend.device, copy=True) for t in given]
        shrink([*arguments, *twin.parameters(), *twin.buffers()][i], bytes_short)
        with torch.set_grad_enabled(training), pytest.raises(RuntimeError, match="storage"):
            twin(*arguments)
    assert not backend.passes


@pytest.mark.parametrize("name", ["input", "weight", "gradient"])
def test_a_storage_shrunk_between_the_passes_raises(mode, name):
    layer, input, incoming = twins()[0], randn(4, 2, 3), randn(4, 2, 5)
    output = layer(input)[0]
    shrink({"input": input, "weight": layer.weight_hh_l0, "gradient": incoming}[name], 8)
    with mode(), pytest.raises(RuntimeError, match="storage"):
        output.backward(incoming)


def test_a_storage_that_is_freed_and_refilled_between_the_passes(kernels):
    """As FSDP does with its parameters."""
    found, input = [], randn(4, 2, 3, grad=True)
    for layer in twins():
        value, sources = loss(layer(input)), [input, *layer.parameters()]
        for weight in layer.parameters():
            values, size = weight.detach().clone(), weight.untyped_storage().nbytes()
            weight.untyped_storage().resize_(0)
            weight.untyped_storage().resize_(size)
            weight.data.copy_(values)
        found.append(torch.autograd.grad(value, sources))
    assert_same(*found)
    assert kernels.passes["backward"] == 1


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_copy_on_write_tensors_stay_shared(kernels, mode, kind, training):
    (ours, theirs), input = twins(kind), randn(4, 3)
    shared = [torch._lazy_clone(t.detach()) for t in (input, *theirs.parameters())]
    ours.load_state_dict(dict(zip(ours.state_dict(), shared[1:], strict=True)), assign=True)
    with torch.set_grad_enabled(training), mode():
        results = ours(shared[0])
        if training:
            loss(results).backward()
    assert all(map(torch._C._is_cow_tensor, shared))
    assert_same(tensors(results), tensors(theirs(input)))
    assert kernels.passes["forward"] == 1


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_the_profiler_names_each_pass(kind):
    layer, input = getattr(fused_gru, kind)(3, 5), torch.randn(4, 3)
    with torch.profiler.profile() as profile:
        with torch.inference_mode():
            layer(input)
        loss(layer(input)).backward()
    names = [event.name for event in profile.events() if event.name.startswith("fused_gru")]
    assert names == ["fused_gru::forward"] * 2 + ["fused_gru::backward"]


def test_a_graph_of_gradients_after_the_weights_were_frozen():
    found, input = [], randn(4, 2, 3, grad=True)
    for layer in twins():
        results = layer(input)
        layer.requires_grad_(False)
        (grad,) = torch.autograd.grad(loss(results), input, create_graph=True)
        found.append((grad, torch.autograd.grad(grad.square().sum(), input)))
    assert_same(*found)


def test_a_graph_of_gradients_through_a_view_from_no_grad_mode():
    input, states = randn(4, 2, 3, grad=True), randn(2, 2, 5, grad=True)
    with torch.no_grad():
        hx = states[:1]
    assert_same(
        *(torch.autograd.grad(loss(m(input, hx)), input, create_graph=True) for m in twins())
    )
