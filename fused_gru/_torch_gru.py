"""A standard call on torch's own GRU, as its modules make it. Compiles under TorchScript."""

import torch
from torch import Tensor

from . import _layouts
from ._call import Call, cell_count, directions


def run_layer(call: Call) -> tuple[Tensor, Tensor]:
    input, hx, sizes = call.input, _layouts.initial_state(call), call.batch_sizes
    weights, bias, dropout, training = call.weights, call.bias, call.dropout, call.training
    layers, both = cell_count(call) // directions(call), call.bidirectional
    if sizes is not None:
        return torch.gru(input, sizes, hx, weights, bias, layers, dropout, training, both)
    batched, batch_dim = input.dim() == 3, 0 if call.batch_first else 1
    if not batched:
        input = input.unsqueeze(batch_dim)
    output, h_n = torch.gru(
        input, hx, weights, bias, layers, dropout, training, both, call.batch_first
    )
    if not batched:
        output, h_n = output.squeeze(batch_dim), h_n.squeeze(1)
    return output, h_n


def run_cell(call: Call) -> Tensor:
    input, hx, weights = call.input, _layouts.initial_state(call)[0], call.weights
    rows = input if input.dim() == 2 else input.unsqueeze(0)
    bias_ih, bias_hh = weights[2] if call.bias else None, weights[3] if call.bias else None
    state = torch.gru_cell(rows, hx, weights[0], weights[1], bias_ih, bias_hh)
    return state if input.dim() == 2 else state.squeeze(0)


def run(call: Call) -> tuple[Tensor, Tensor | None]:
    return (run_cell(call), None) if call.cell else run_layer(call)
