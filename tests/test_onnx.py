"""Export to ONNX and import from it, with ONNX Runtime and the onnx package as the oracles."""

import copy
import io
import json
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.backend.test.case.node import gru as onnx_cases
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from twins import OPTIONS, STACK, Model, Ragged, Scaled, needs_script, tensors, twins, variant

import fused_gru

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Exporting a model to ONNX"
)
EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["legacy", "dynamo"])


def run(proto, *arguments):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    arrays = [np.asarray(a) for a in arguments if a is not None]
    feed = {input.name: array for input, array in zip(session.get_inputs(), arrays, strict=True)}
    return [torch.from_numpy(array) for array in session.run(None, feed)]


def export(model, arguments, dynamo, dynamic=None):
    """`dynamic` lists the dynamic dimensions of each argument."""
    model.eval()
    if dynamo:
        free = torch.export.Dim.DYNAMIC
        sizes = dynamic and [dict.fromkeys(dims, free) or None for dims in dynamic]
        return torch.onnx.export(model, arguments, dynamic_shapes=sizes, verbose=False).model_proto
    file, names = io.BytesIO(), [f"input{i}" for i, a in enumerate(arguments) if a is not None]
    axes = dynamic and {
        name: {dim: f"{name}_{dim}" for dim in dims}
        for name, dims in zip(names, dynamic, strict=False)
    }
    torch.onnx.export(model, arguments, file, dynamo=False, input_names=names, dynamic_axes=axes)
    return onnx.load_from_string(file.getvalue())


def gru_nodes(proto):
    assert all(node.domain == "" for node in proto.graph.node)
    return sum(node.op_type == "GRU" for node in proto.graph.node)


def assert_runs_as(proto, model, *arguments):
    torch.testing.assert_close(run(proto, *arguments), tensors(model(*arguments)))


@EXPORTERS
@pytest.mark.parametrize("options", [{"bias": False}, STACK | {"batch_first": True}], ids=str)
def test_standard_nodes_at_any_size(dynamo, options):
    ours, theirs = map(Model, twins(dtype=torch.float32, **options))
    proto = export(ours, (torch.randn(4, 2, 3),), dynamo, [(0, 1)])
    assert gru_nodes(proto) == ours.layer.num_layers
    for shape in (9, 5, 3), (1, 1, 3):
        assert_runs_as(proto, theirs, torch.randn(shape))


@EXPORTERS
@pytest.mark.parametrize("options", [{}, {"norm": "layer"}], ids=str)
def test_cell(dynamo, options):
    cell = variant("GRUCell", dtype=torch.float32, **options)
    proto = export(cell, (torch.randn(2, 3), torch.randn(2, 5)), dynamo, [(0,), (0,)])
    assert_runs_as(proto, cell, torch.randn(6, 3), torch.randn(6, 5))
    assert gru_nodes(proto) == 0, "ONNX Runtime quantises products, but no GRU node"


@pytest.mark.parametrize("options", [{}, {"coupled_gates": True}, {"norm": "layer"}], ids=str)
def test_an_exported_program_goes_on(options):
    model = Model(variant(dtype=torch.float32, **STACK, **options)).eval()
    has_node = "norm" not in options
    sizes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] if has_node else None
    program = torch.export.export(model, (torch.randn(4, 2, 3),), dynamic_shapes=sizes)
    proto = torch.onnx.export(program, verbose=False).model_proto
    assert gru_nodes(proto) == 2 * has_node
    assert_runs_as(proto, model, torch.randn((7, 5, 3) if has_node else (4, 2, 3)))


@EXPORTERS
def test_weights_are_constants(dynamo):
    graph = export(variant(dtype=torch.float32, **STACK), (torch.randn(4, 2, 3),), dynamo).graph
    weights = {name for node in graph.node if node.op_type == "GRU" for name in node.input[1:4]}
    assert len(weights) == 6 and weights <= {tensor.name for tensor in graph.initializer}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_packing_under_the_legacy_exporter():
    class Packing(Model):
        def forward(self, input, lengths):
            output, h_n = self.layer(pack_padded_sequence(input, lengths))
            return pad_packed_sequence(output)[0], h_n

    ours, theirs = map(Packing, twins(dtype=torch.float32, **STACK))
    proto = export(ours, (torch.randn(4, 2, 3), torch.tensor([4, 2])), False, [(0, 1), (0,)])
    assert_runs_as(proto, theirs, torch.randn(6, 3, 3), torch.tensor([6, 5, 1]))


class Carried(Model):
    def forward(self, input, hx):
        return self.layer(input, hx)


@pytest.mark.parametrize("options", [{"bias": False}, STACK | {"batch_first": True}], ids=str)
@pytest.mark.parametrize("carries", [False, True])
@needs_script
def test_a_scripted_model_goes_on_to_standard_nodes(options, carries):
    ours, theirs = map(Carried if carries else Model, twins(dtype=torch.float32, **options))
    layer = ours.layer

    def arguments(steps):
        input = torch.randn((2, steps, 3) if layer.batch_first else (steps, 2, 3))
        return (input, torch.randn(len(layer.all_weights), 2, 5))[: 1 + carries]

    proto = export(torch.jit.script(ours.eval()), arguments(4), False, [(int(layer.batch_first),)])
    assert gru_nodes(proto) == layer.num_layers
    assert_runs_as(proto, theirs, *arguments(7))


@pytest.mark.parametrize("options", [OPTIONS[-1], {"nonlinearity": "relu"}], ids=str)
def test_options_that_onnx_has_stay_dynamic(options):
    model = Ragged(variant(dtype=torch.float32, recurrent_dropout=0.5, **STACK, **options))
    example = torch.randn(4, 2, 3), torch.randn(4, 2, 5), torch.tensor([2, 4]), None
    proto = export(model, example, True, [(0, 1), (1,), (0,), ()])
    assert gru_nodes(proto) == 2
    other = torch.randn(7, 3, 3), torch.randn(4, 3, 5), torch.tensor([5, 0, 7]), None
    assert_runs_as(proto, model, *other)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("dynamo", "options"),
    [(True, {"norm": "layer"}), (False, {"norm": "layer"}), (False, OPTIONS[-1])],
)
def test_other_calls_unroll_and_refuse_another_length(dynamo, options):
    def arguments(steps, lengths):
        resets = torch.rand(steps, 2) < 0.5
        return torch.randn(steps, 2, 3), torch.randn(2, 2, 5), torch.tensor(lengths), resets

    model = Ragged(variant(dtype=torch.float32, bidirectional=True, **options))
    proto = export(model, arguments(2, [1, 2]), dynamo, None if dynamo else [(0,), (), (), (0,)])
    assert gru_nodes(proto) == 0
    assert_runs_as(proto, model, *arguments(2, [2, 0]))
    for steps in 1, 4:
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(proto, *arguments(steps, [1, 1]))


@EXPORTERS
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("zoneout", [0, 0.25])
def test_scales_and_zoneout_unroll(dynamo, zoneout):
    def arguments():
        return torch.randn(2, 3, 3), torch.rand(2, 3, 1), torch.rand(2, 3, 5)

    model = Scaled(variant(dtype=torch.float32, zoneout=zoneout))
    assert_runs_as(export(model, arguments(), dynamo), model, *arguments())


@pytest.mark.parametrize("linear_before_reset", [0, 1])
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize(("bias", "candidate"), [(False, "Tanh"), (True, "Tanh"), (True, "Relu")])
def test_from_onnx_against_onnx_runtime(kernels, linear_before_reset, directions, bias, candidate):
    shapes = {"X": (6, 4, 3), "W": (directions, 15, 3), "R": (directions, 15, 5)}
    shapes |= {"B": (directions, 30), "h": (directions, 4, 5)}
    X, W, R, B, h = (0.5 * torch.randn(shape) for shape in shapes.values())
    direction = "forward" if directions == 1 else "bidirectional"
    activations = ["Sigmoid", candidate] * directions
    proto = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 14]>
        layer (float[] X, float[] W, float[] R, float[] B, int32[] n, float[] h)
            => (float[] Y, float[] Y_h) {{
            Y, Y_h = GRU <hidden_size = 5, linear_before_reset = {linear_before_reset},
                direction = "{direction}", activations = {json.dumps(activations)}
            > (X, W, R, B, n, h)
        }}""")
    lengths = torch.tensor([3, 6, 1, 5], dtype=torch.int32)
    Y, Y_h = run(proto, X, W, R, B * bias, lengths, h)

    random_state = torch.get_rng_state()
    arrays = W.numpy(), R.numpy(), B.numpy() if bias else None
    layer = fused_gru.GRU.from_onnx(
        *arrays, linear_before_reset=linear_before_reset, activations=activations
    )
    assert torch.equal(random_state, torch.get_rng_state())
    W.zero_()
    torch.testing.assert_close(layer(X, h, lengths), (Y.transpose(1, 2).flatten(2), Y_h))
    assert kernels.passes["forward"] == 1


@pytest.mark.parametrize("name", ["defaults", "initial_bias", "seq_length", "batchwise"])
def test_the_onnx_packages_own_cases(kernels, name):
    with mock.patch.object(onnx_cases, "expect") as expect:
        getattr(onnx_cases.GRU, f"export_{name}")()
    (node,), case = expect.call_args
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    X, *weights = copy.deepcopy(case["inputs"])
    layer = fused_gru.GRU.from_onnx(*weights, **attributes)
    _, h_n = layer(torch.from_numpy(X))
    Y_h = torch.from_numpy(case["outputs"][-1])
    torch.testing.assert_close(h_n, Y_h.transpose(0, 1) if layer.batch_first else Y_h)
    assert kernels.passes["forward"] == 1


@pytest.mark.parametrize(
    ("name", "shape"), [("W", (1, 12, 3)), ("R", (15, 5)), ("R", (3, 15, 5)), ("B", (1, 15))]
)
def test_from_onnx_names_a_bad_array(name, shape):
    shapes = {"W": (1, 15, 3), "R": (1, 15, 5), "B": (1, 30), name: shape}
    with pytest.raises(ValueError, match=f"{name} must have"):
        fused_gru.GRU.from_onnx(*map(np.zeros, shapes.values()))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("clip", 0.5),
        ("direction", "reverse"),
        ("direction", b"bidirectional"),
        ("activations", [b"HardSigmoid", b"Tanh"]),
        ("activations", ["Sigmoid", "Softsign"]),
        ("hidden_size", 4),
        ("layout", 2),
        ("linear_after_reset", 1),
    ],
    ids=str,
)
def test_from_onnx_names_an_attribute_that_it_cannot_follow(name, value):
    arrays = np.zeros((1, 15, 3)), np.zeros((1, 15, 5))
    usual = {"direction": b"forward", "activations": [b"Sigmoid", b"Tanh"], "clip": None}
    assert fused_gru.GRU.from_onnx(*arrays, **usual, activation_alpha=[]).hidden_size == 5
    with pytest.raises(ValueError, match=name):
        fused_gru.GRU.from_onnx(*arrays, **{name: value})
