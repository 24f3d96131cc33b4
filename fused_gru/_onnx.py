"""Layers as ONNX's standard GRU node, for the torch.export-based exporter."""

from typing import Any

import torch
from torch import Tensor

from . import _layouts, _lowering
from ._call import Call, directions, weights_per_cell


def swap_gates(tensor: Tensor) -> Tensor:
    """Between torch's order of rows, r, z, n, and that of ONNX and Keras, z, r, n."""
    # Slices, because the exporter folds those into constants, and a split it does not.
    size = tensor.shape[0] // 3
    return torch.cat([tensor[size : 2 * size], tensor[:size], tensor[2 * size :]])


def can_express(call: Call) -> bool:
    masked = call.training and call.recurrent_dropout > 0
    normalised = call.norm == "layer" or (call.norm == "batch" and call.training)
    absent = call.resets, call.batch_sizes, call.update_scale, call.state_scale, call.masks
    return not (masked or normalised or call.zoneout) and all(t is None for t in absent)


def emit(call: Call) -> tuple[Tensor, Tensor, None]:
    """The results of a call that needs no lowering, from one node for each layer."""
    call = _lowering.uncoupled(call) if call.coupled_gates else call
    input, hx = _layouts.time_major(call, call.input), _layouts.initial_state(call)
    weights = [swap_gates(weight).to(input.dtype) for weight in call.weights]
    count, each, lengths = directions(call), weights_per_cell(call), call.lengths
    steps, batch, hidden = *input.shape[:2], hx.shape[2]
    attributes: dict[str, Any] = {
        "hidden_size": hidden,
        "direction": "bidirectional" if call.bidirectional else "forward",
        "linear_before_reset": int(call.reset_after),
    }
    if call.nonlinearity == "relu":
        attributes["activations"] = ["Sigmoid", "Relu"] * count
    finals = []
    for first in range(0, hx.shape[0], count):
        own, state = weights[first * each : (first + count) * each], hx[first : first + count]
        weight_ih, weight_hh, *biases = (torch.stack(own[i::each]) for i in range(each))
        bias = torch.cat(biases, 1) if biases else None
        output, final = torch.onnx.ops.symbolic_multi_out(
            "GRU",
            [input, weight_ih, weight_hh, bias, None if lengths is None else lengths.int(), state],
            attributes,
            dtypes=[input.dtype] * 2,
            shapes=[[steps, count, batch, hidden], [count, batch, hidden]],
        )
        input = output.transpose(1, 2).flatten(2)
        # ONNX leaves the final state of an empty sequence open.
        finals.append(final if lengths is None else torch.where(lengths[:, None] > 0, final, state))
    return _layouts.as_output(call, input), _layouts.as_state(call, torch.cat(finals)), None
