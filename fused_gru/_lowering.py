"""Builds the options that the kernels lack out of calls that they take.

Dropout and residual links act between layers. Coupled gates, and batch norm in eval mode, are
rewritten as plain weights. The masks of recurrent dropout are drawn here.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _norms, _reference
from ._call import PER_STEP, Call, cell_count, directions, weight_names, weights_per_cell
from ._layouts import as_state


def is_needed(call: Call) -> bool:
    return bool(
        call.coupled_gates
        or call.residual
        or call.norm == "batch"
        or (call.training and (call.dropout or call.recurrent_dropout))
    )


def _folded_batch_norm(call: Call) -> Call:
    """With biases and no norm, computing what batch norm does in eval mode."""
    folded: list[Tensor] = []
    for index in range(cell_count(call)):
        cell = _reference.cell_weights(call, index)
        assert cell.gain is not None and cell.mean is not None and cell.variance is not None
        scale = cell.gain * _norms.scale_of(cell.variance)
        shift = scale * cell.mean
        folded += [cell.weight_ih, scale.unsqueeze(1) * cell.weight_hh]
        folded.append(torch.zeros_like(shift) if cell.bias_ih is None else cell.bias_ih)
        folded.append(-shift if cell.bias_hh is None else cell.bias_hh - shift)
    return call._replace(weights=folded, bias=True, norm=None, mixed_dtypes=True)


def _uncoupled(call: Call) -> Call:
    """With rows f, n as rows r, z, n: z = 1 - f is the sigmoid of the negated sum."""
    names, expanded = weight_names(call.bias, call.norm), []
    for i, weight in enumerate(call.weights):
        gate, candidate = weight.chunk(2)
        unsigned = names[i % len(names)] in ("gain_hh", "running_var_hh")
        expanded.append(torch.cat([gate, gate if unsigned else -gate, candidate]))
    return call._replace(weights=expanded, coupled_gates=False)


def with_kernel_weights(call: Call) -> Call:
    if call.norm == "batch" and not call.training:
        call = _folded_batch_norm(call)
    return _uncoupled(call) if call.coupled_gates else call


def run(call: Call, run_fused: Callable[[Call], tuple[Tensor, Any]]) -> tuple[Tensor, Any]:
    call = with_kernel_weights(call)
    if call.training and call.recurrent_dropout > 0:
        masks = as_state(call, _reference.draw_masks(call))
        call = call._replace(masks=masks, recurrent_dropout=0.0, mixed_dtypes=True)
    drops = call.training and call.dropout > 0
    if not (drops or call.residual):
        return run_fused(call)
    # Time-major, so that a seed gives the dropout masks of nn.GRU.
    if not (call.batch_first and call.input.dim() == 3):
        return _layer_by_layer(call, drops, run_fused)
    given = {name: getattr(call, name) for name in PER_STEP}
    turned: Any = {name: t.transpose(0, 1) for name, t in given.items() if t is not None}
    output, h_n = _layer_by_layer(call._replace(batch_first=False, **turned), drops, run_fused)
    return output.transpose(0, 1), h_n


def _layer_by_layer(
    call: Call, drops: bool, run_fused: Callable[[Call], tuple[Tensor, Any]]
) -> tuple[Tensor, Tensor]:
    count, each = directions(call), weights_per_cell(call)
    output, finals = call.input, []
    for first in range(0, cell_count(call), count):
        below, own = output, slice(first, first + count)
        layer = call._replace(
            input=torch.dropout(below, call.dropout, True) if drops and first > 0 else below,
            hx=None if call.hx is None else call.hx[own],
            weights=call.weights[first * each : (first + count) * each],
            masks=None if call.masks is None else call.masks[own],
            dropout=0.0,
            residual=False,
        )
        output, final = run_fused(layer)
        if call.residual and first > 0:
            output = output + below if torch.is_grad_enabled() else output.add_(below)
        finals.append(final)
    return output, torch.cat(finals)
