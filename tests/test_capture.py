"""TorchScript, tracing, torch.fx, torch.export and dispatch modes."""

import copy
import io

import pytest
import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune
from torch.nn.utils.rnn import PackedSequence
from torch.utils.flop_counter import FlopCounterMode
from twins import (
    OPTIONS,
    STACK,
    Model,
    Ragged,
    assert_agrees_with_eager,
    assert_same,
    assert_twins_agree,
    loss,
    needs_script,
    pack,
    randn,
    tensors,
    twins,
    variant,
)

import fused_gru

pytestmark = [
    pytest.mark.filterwarnings("ignore:.torch.jit.*deprecated"),
    pytest.mark.filterwarnings("error::torch.jit.TracerWarning"),
]
needs_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="gone from this torch")


def reloaded(library, program):
    file = io.BytesIO()
    library.save(program, file)
    file.seek(0)
    return library.load(file)


def ragged_arguments(steps=4, batch=3):
    lengths = torch.arange(batch).flip(0) * steps // (batch - 1)
    return randn(steps, batch, 3), randn(4, batch, 5), lengths, torch.rand(steps, batch) < 0.3


class Packed(Model):
    def forward(self, input: PackedSequence, hx: Tensor | None = None):
        return self.layer(input, hx)


@pytest.mark.parametrize(
    "options", [{"bias": False}, STACK | {"batch_first": True, "dropout": 0.5}]
)
@needs_script
def test_script(options):
    ours, theirs = twins(**options)
    dense, packed = (reloaded(torch.jit, torch.jit.script(cls(ours))) for cls in (Model, Packed))
    for input in randn(4, 2, 3, grad=True), randn(7, 3):
        assert_twins_agree((dense, Model(theirs)), input)
    assert_twins_agree((packed, theirs), pack(randn(4, 2, 3), [2, 4]))
    assert type(ours) is fused_gru.GRU
    with pytest.raises(torch.jit.Error, match="input_size"):
        dense(randn(4, 2, 4))


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"norm": "batch", "coupled_gates": True}])
@needs_script
def test_script_cell(options):
    cell = variant("GRUCell", **options)
    assert_agrees_with_eager(torch.jit.script, cell, randn(4, 3), randn(4, 5, grad=True))
    assert_agrees_with_eager(torch.jit.script, cell, randn(3))


@pytest.mark.parametrize("options", [{"recurrent_dropout": 0.5, "norm": "layer"}, OPTIONS[-1]])
@pytest.mark.parametrize("training", [False, True])
@needs_script
def test_script_options(options, training):
    model = Ragged(variant(**STACK, **options)).train(training)
    assert_agrees_with_eager(torch.jit.script, model, *ragged_arguments())


@needs_script
@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_a_scripted_plain_layer_is_torchs_and_goes_on_to_the_lite_interpreter(kind):
    from torch.jit.mobile import _load_for_lite_interpreter

    ours, theirs = map(Model, twins(kind))
    scripted, input = torch.jit.script(ours.eval()), randn(4, 3)
    graph = str(scripted.inlined_graph)
    assert "aten::gru" in graph and "prim::Loop" not in graph
    lite = _load_for_lite_interpreter(io.BytesIO(scripted._save_to_buffer_for_lite_interpreter()))
    assert_same(lite(input), theirs(input))


@needs_script
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_scripted_variant_goes_on_to_the_lite_interpreter(options):
    from torch.jit.mobile import _load_for_lite_interpreter

    model, arguments = Ragged(variant(**STACK, **options)).eval(), ragged_arguments()
    file = io.BytesIO(torch.jit.script(model)._save_to_buffer_for_lite_interpreter())
    assert_same(_load_for_lite_interpreter(file)(*arguments), model(*arguments))


@needs_script
def test_script_takes_the_current_weights():
    ours, theirs = twins()
    fused_gru.convert(model := Model(copy.deepcopy(theirs)))
    weight = nn.Parameter(randn(15, 5))
    for layer in model.layer, ours, theirs:
        layer.register_parameter("weight_hh_l0", weight)
    for layer in model, Model(ours):
        assert_twins_agree((torch.jit.script(layer), Model(theirs)), randn(4, 3))


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
@needs_trace
def test_trace_runs_at_other_sizes(kind):
    ours, theirs = twins(kind, **(STACK if kind == "GRU" else {}))
    example, other = (
        (randn(4, 2, 3), randn(7, 5, 3)) if kind == "GRU" else (randn(2, 3), randn(5, 3))
    )
    with torch.no_grad():
        traced = reloaded(torch.jit, torch.jit.trace(ours, example))
    assert_twins_agree((traced, theirs), other)


@needs_trace
def test_trace_of_packing_runs_at_other_sizes():
    class Packing(Model):
        def forward(self, input, lengths):
            return self.layer(pack(input, lengths))[1]

    ours, theirs = map(Packing, twins(**STACK))
    traced = torch.jit.trace(ours, (randn(4, 2, 3), torch.tensor([2, 4])))
    assert_twins_agree((traced, theirs), randn(6, 3, 3), torch.tensor([5, 1, 6]))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("options", [{"norm": "layer"}, OPTIONS[-1]], ids=str)
@needs_trace
def test_trace_of_options_holds_for_its_own_length_only(options):
    model = Ragged(variant(**STACK, **options)).eval()
    traced = torch.jit.trace(model, ragged_arguments())
    assert_twins_agree((traced, model), *ragged_arguments(4, 5))
    for steps in 3, 5:
        with pytest.raises(RuntimeError, match="elements"):
            traced(*ragged_arguments(steps))


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_fx_records_one_node_and_hooks_run_once(kernels, kind):
    ours, theirs = twins(kind)
    converted, calls = fused_gru.convert(copy.deepcopy(theirs)), []
    for layer in copy.deepcopy(ours), converted:
        prune.identity(layer, "weight_hh_l0" if kind == "GRU" else "weight_hh")
        layer.register_forward_hook(lambda *_: calls.append(1))
        traced = fx.symbolic_trace(Model(layer))
        assert traced.code == fx.symbolic_trace(Model(theirs)).code
        input = randn(4, 3)
        assert_same(traced(input), Model(theirs)(input))
    assert len(calls) == kernels.passes["forward"] == 2


def test_fx_records_the_functional_form():
    def function(input, *weights):
        return fused_gru.functional.gru(input, None, [fused_gru.functional.Weights(*weights)])

    theirs, input = twins(bias=False)[1], randn(4, 3)
    traced = fx.symbolic_trace(lambda x, a, b: function(x, a, b))
    assert_same(traced(input, *theirs.parameters()), theirs(input))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_export_with_dynamic_sizes(kernels, strict, batch_first):
    ours, theirs = map(Model, twins(**STACK, batch_first=batch_first))
    sizes = [{0: Dim("first"), 1: Dim("second")}]
    program = torch.export.export(ours, (randn(4, 2, 3),), dynamic_shapes=sizes, strict=strict)
    # Decomposing any model that returns a transposed view, torch 2.16 guards that its sizes differ.
    guarded = batch_first and torch.__version__ >= "2.16"
    module = reloaded(torch.export, program if guarded else program.run_decompositions()).module()
    for input in randn(9, 5, 3, grad=True), randn(1, 1, 3):
        assert_twins_agree((module, theirs), input)
    assert kernels.passes["backward"] == 2
    (node,) = (
        n for n in program.graph.nodes if n.target is torch.ops.fused_gru.exported_gru.default
    )
    assert len(node.meta["val"]) == 2, "inference would save activations"


@pytest.mark.parametrize("options", [{"norm": "layer"}, OPTIONS[-1]], ids=str)
def test_export_of_options(kernels, options):
    model = Ragged(variant(**STACK, **options)).eval()
    steps, batch = Dim("steps"), Dim("batch")
    sizes = [{0: steps, 1: batch}, {1: batch}, {0: batch}, {0: steps, 1: batch}]
    module = torch.export.export(model, ragged_arguments(), dynamic_shapes=sizes).module()
    arguments = ragged_arguments(9, 5)
    assert_same(module(*arguments), model(*arguments))
    assert kernels.passes["forward"] >= 2


def test_export_of_a_bare_cell():
    ours, theirs = twins("GRUCell", bias=False)
    module = torch.export.export(ours, (randn(4, 3),), dynamic_shapes=[{0: Dim("batch")}]).module()
    assert_twins_agree((module, theirs), randn(7, 3))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_sees_the_call(pre_dispatch):
    (ours, theirs), other = twins(), randn(4, 2, 3)
    with torch.no_grad():
        graph = make_fx(ours, pre_dispatch=pre_dispatch)(randn(4, 2, 3))
        assert_same(graph(other), theirs(other))


def test_fake_tensors(kernels):
    with FakeTensorMode():
        found = [layer(randn(4, 2, 3)) for layer in twins(**STACK, batch_first=True)]
        loss(found[0]).backward()
    ours, theirs = ([(t.shape, t.stride(), t.dtype) for t in tensors(r)] for r in found)
    assert ours == theirs and not kernels.passes


@pytest.mark.parametrize("input_grad", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_flop_counter(kernels, input_grad, frozen):
    counts = []
    for layer in twins(**STACK):
        layer.weight_hh_l1.requires_grad_(not frozen)
        with FlopCounterMode(display=False) as counter:
            results = layer(randn(4, 2, 3, grad=input_grad), randn(4, 2, 5, grad=True))
            forward = counter.get_total_flops()
            loss(results).backward()
        counts.append((forward, counter.get_total_flops()))
    assert counts[0] == counts[1] and kernels.passes["backward"] == 1
