"""Builds the options that the kernels lack out of calls that they take.

Dropout and residual links act between layers. Batch norm in eval mode is folded into the weights.
Whatever is random is drawn here, so that the kernels are pure functions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _norms, _reference, _zoneout
from ._call import PER_CELL, PER_STEP, Call, cell_count, directions, weights_per_cell
from ._layouts import as_state, is_one_step

RunFused = Callable[[Call], tuple[Tensor, Any, Any]]  # gives the first three fields of Results


def is_needed(call: Call) -> bool:
    return bool(
        call.residual
        or call.norm == "batch"
        or (call.training and (call.dropout or call.recurrent_dropout or call.zoneout))
        or (call.coupled_gates and call.input.is_cuda)
    )


def _folded_batch_norm(call: Call) -> Call:
    """With biases and no norm, computing what batch norm does in eval mode."""
    folded: list[Tensor] = []
    for index in range(cell_count(call)):
        cell = _reference.cell_weights(call, index)
        assert cell.gain is not None and cell.mean is not None and cell.variance is not None
        scale = cell.gain * _norms.scale_of(cell.variance)
        shift = scale * cell.mean.clone()  # a training call may move it before backward
        folded += [cell.weight_ih, scale.unsqueeze(1) * cell.weight_hh]
        folded.append(torch.zeros_like(shift) if cell.bias_ih is None else cell.bias_ih)
        folded.append(-shift if cell.bias_hh is None else cell.bias_hh - shift)
    return call._replace(weights=folded, bias=True, norm=None, mixed_dtypes=True)


def uncoupled(call: Call) -> Call:
    """Rows f, n as r, z, n, for a call without a norm: 1 - sigmoid(x) is sigmoid(-x)."""
    halves = [weight.chunk(2) for weight in call.weights]
    expanded = [torch.cat([gate, -gate, candidate]) for gate, candidate in halves]
    return call._replace(weights=expanded, coupled_gates=False)


def with_kernel_weights(call: Call) -> Call:
    if call.norm == "batch" and not call.training:
        call = _folded_batch_norm(call)
    # The GPU's persistent kernels need three gates, and are worth the copies over several steps.
    persistent = call.input.is_cuda and call.reset_after and call.norm is None
    return uncoupled(call) if call.coupled_gates and persistent and not is_one_step(call) else call


def run(call: Call, run_fused: RunFused) -> tuple[Tensor, Any, Any]:
    call = with_kernel_weights(call)
    if call.training and call.recurrent_dropout > 0:
        masks = as_state(call, _reference.draw_masks(call))
        call = call._replace(masks=masks, recurrent_dropout=0.0, mixed_dtypes=True)
    if call.training and call.zoneout > 0:
        call = call._replace(zoneout_seeds=_zoneout.draw_seeds(call))
    drops = call.training and call.dropout > 0
    if not (drops or call.residual) or cell_count(call) == directions(call):
        return run_fused(call)
    # Time-major, so that a seed gives the dropout masks of nn.GRU.
    if not (call.batch_first and call.input.dim() == 3):
        return _layer_by_layer(call, drops, run_fused)
    given = {name: getattr(call, name) for name in PER_STEP}
    turned: Any = {name: t.transpose(0, 1) for name, t in given.items() if t is not None}
    output, *rest = _layer_by_layer(call._replace(batch_first=False, **turned), drops, run_fused)
    return output.transpose(0, 1), rest[0], rest[1]


def _layer_by_layer(call: Call, drops: bool, run_fused: RunFused) -> tuple[Tensor, Any, Any]:
    count, each = directions(call), weights_per_cell(call)
    output, finals, statistics = call.input, [], []
    for first in range(0, cell_count(call), count):
        given = {name: getattr(call, name) for name in PER_CELL}
        own: Any = {name: t[first : first + count] for name, t in given.items() if t is not None}
        below = output
        layer = call._replace(
            input=torch.dropout(below, call.dropout, True) if drops and first > 0 else below,
            weights=call.weights[first * each : (first + count) * each],
            dropout=0.0,
            residual=False,
            **own,
        )
        output, final, seen = run_fused(layer)
        if call.residual and first > 0:
            output = output + below if torch.is_grad_enabled() else output.add_(below)
        finals.append(final)
        statistics.append(seen)
    return output, torch.cat(finals), torch.cat(statistics) if call.norm == "batch" else None
