"""The equations in plain torch: the kernels' oracle, and the route for calls they cannot take.

It takes any call, on any device and dtype, to any order of derivative. It is also what a scripted
variant runs, so it compiles under TorchScript, and keeps no tuples in lists: ONNX export of a
scripted model fails on those.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from . import _layouts, _norms, _zoneout
from ._call import Call, cell_count, directions, has_norm, weights_per_cell


class CellWeights(NamedTuple):
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    gain: Tensor | None
    mean: Tensor | None  # batch norm's running statistics
    variance: Tensor | None


class Steps(NamedTuple):
    """What the call says about each step of each sequence, as (T, B, 1) or (T, B, H)."""

    alive: Tensor | None
    resets: Tensor | None
    update_scale: Tensor | None
    state_scale: Tensor | None


def widened(tensor: Tensor) -> Tensor:
    """16-bit values are computed in float32."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def cell_weights(call: Call, index: int) -> CellWeights:
    count, batch_norm = weights_per_cell(call), has_norm(call, "batch")
    own = [widened(weight) for weight in call.weights[index * count : (index + 1) * count]]
    return CellWeights(
        weight_ih=own[0],
        weight_hh=own[1],
        bias_ih=own[2] if call.bias else None,
        bias_hh=own[3] if call.bias else None,
        gain=own[4 if call.bias else 2] if call.norm is not None else None,
        mean=own[-2] if batch_norm else None,
        variance=own[-1] if batch_norm else None,
    )


def draw_masks(call: Call) -> Tensor:
    """The masks of recurrent dropout, as (L*D, B, H)."""
    ones = torch.ones_like(_layouts.initial_state(call), memory_format=torch.contiguous_format)
    return torch.dropout(widened(ones), call.recurrent_dropout, True)


def _rows(cell: CellWeights, start: int, end: int) -> CellWeights:
    """Some rows of what belongs to the recurrent product, with weight_hh transposed."""
    bias, gain, mean, variance = cell.bias_hh, cell.gain, cell.mean, cell.variance
    return CellWeights(
        weight_ih=cell.weight_ih,
        weight_hh=cell.weight_hh[start:end].t(),
        bias_ih=cell.bias_ih,
        bias_hh=None if bias is None else bias[start:end],
        gain=None if gain is None else gain[start:end],
        mean=None if mean is None else mean[start:end],
        variance=None if variance is None else variance[start:end],
    )


def _recurrent(
    call: Call,
    operand: Tensor,
    rows: CellWeights,
    gates: int,
    alive: Tensor | None,
    seen: list[Tensor],
) -> Tensor:
    """N(W_h operand) + b_h. In training, batch norm appends its statistics to `seen`."""
    weight, bias, gain = rows.weight_hh, rows.bias_hh, rows.gain
    mean, variance = rows.mean, rows.variance
    if gain is None:
        return operand.mm(weight) if bias is None else torch.addmm(bias, operand, weight)
    product = widened(operand.mm(weight))  # narrow under autocast
    if mean is None or variance is None:
        normalised = _norms.layer_norm(product.unflatten(1, (gates, operand.size(1))))
    elif call.training:
        assert alive is not None
        normalised, statistics = _norms.batch_norm(product, alive, mean, variance)
        seen.append(statistics)
    else:
        normalised = (product - mean) * _norms.scale_of(variance)
    return gain * normalised if bias is None else torch.addcmul(bias, gain, normalised)


def _with_zoneout(
    call: Call, scale: Tensor | None, seed: Tensor | None, input: Tensor, hidden: int
) -> Tensor | None:
    """The update scale of one cell."""
    if call.zoneout == 0:
        return scale
    if seed is None:
        factor = torch.full_like(input[:, :, :1], 1 - call.zoneout)
    else:
        factor = _zoneout.updates(seed, call.zoneout, input.size(0), input.size(1), hidden)
    return factor.to(input.dtype) if scale is None else scale * factor


def _partly(state: Tensor, following: Tensor, scale: Tensor) -> Tensor:
    """Moves the state by `scale` of the way. At 0, NaN in the input stays out of the result."""
    change = following - state
    return state + scale * change.masked_fill((scale == 0) & ~change.isfinite(), 0)


def _direction(
    call: Call,
    index: int,  # of the cell
    input: Tensor,  # (T, B, I)
    state: Tensor,  # (B, H)
    mask: Tensor | None,  # (B, H)
    seed: Tensor | None,  # of zoneout
    steps: Steps,
    statistics: list[Tensor],  # gets the cell's next running statistics, if it has any
) -> tuple[Tensor, Tensor]:
    cell, hidden = cell_weights(call, index), state.size(1)
    reverse = call.bidirectional and index % 2 == 1
    valid, starts = steps.alive, steps.resets
    if starts is not None and reverse:
        starts = torch.cat([starts[1:], torch.zeros_like(starts[:1])])
    update_scale, state_scale = (
        _with_zoneout(call, steps.update_scale, seed, input, hidden),
        steps.state_scale,
    )
    # Unbound, because the gradient of each index into one tensor would be as large as all of it.
    update_scales = None if update_scale is None else update_scale.unbind(0)
    state_scales = None if state_scale is None else state_scale.unbind(0)
    gates = 2 if call.coupled_gates else 3
    projected = linear(input, cell.weight_ih, cell.bias_ih).chunk(gates, 2)
    reset_inputs, candidate_inputs = projected[0].unbind(0), projected[-1].unbind(0)
    update_inputs = projected[1].unbind(0)
    # If the reset comes before the product, the candidate's rows have a product of their own.
    first_gates = gates if call.reset_after else gates - 1
    first = _rows(cell, 0, first_gates * hidden)
    second = _rows(cell, (gates - 1) * hidden, gates * hidden)
    first_seen: list[Tensor] = []
    second_seen: list[Tensor] = []
    outputs: list[Tensor] = []
    for i in range(len(reset_inputs)):
        t = len(reset_inputs) - 1 - i if reverse else i
        previous = state if starts is None else state.masked_fill(starts[t], 0)
        alive = None if valid is None else valid[t]
        if alive is not None:
            previous = previous.masked_fill(~alive, 0)
        if state_scales is not None:
            previous = previous * state_scales[t]
        operand = previous if mask is None else previous * mask
        terms = _recurrent(call, operand, first, first_gates, alive, first_seen).chunk(
            first_gates, 1
        )
        reset = (reset_inputs[t] + terms[0]).sigmoid_()
        update = 1 - reset if call.coupled_gates else (update_inputs[t] + terms[1]).sigmoid_()
        if call.reset_after:
            recurrent = reset * terms[-1]
        else:
            recurrent = _recurrent(call, reset * operand, second, 1, alive, second_seen)
        candidate = candidate_inputs[t] + recurrent
        candidate = candidate.relu_() if call.nonlinearity == "relu" else candidate.tanh_()
        following = (previous - candidate) * update + candidate
        if update_scales is not None:
            following = _partly(previous, following, update_scales[t])
        state = following if alive is None else torch.where(alive, following, state)
        outputs.append(following)
    mean, variance = cell.mean, cell.variance
    if call.training and mean is not None and variance is not None and valid is not None:
        seen = torch.stack(first_seen)
        if not call.reset_after:
            seen = torch.cat([seen, torch.stack(second_seen)], 2)
        running, counts = torch.stack([mean, variance]), valid.sum([1, 2])
        statistics.append(
            _norms.next_statistics(running, seen, counts.flip(0) if reverse else counts)
        )
    if reverse:
        outputs.reverse()
    output = torch.stack(outputs)
    return output if valid is None else output.masked_fill(~valid, 0), state


def _steps(call: Call, input: Tensor, batch: int, rows: Tensor | None) -> Steps:
    batch_sizes, lengths, resets = call.batch_sizes, call.lengths, call.resets
    alive: Tensor | None = None
    if batch_sizes is not None:
        alive = torch.arange(batch, device=batch_sizes.device) < batch_sizes.unsqueeze(1)
        alive = alive.to(input.device).unsqueeze(2)
    elif lengths is not None:
        alive = (torch.arange(input.size(0), device=input.device).unsqueeze(1) < lengths).unsqueeze(
            2
        )
    elif call.training and has_norm(call, "batch"):
        alive = torch.ones([input.size(0), batch, 1], dtype=torch.bool, device=input.device)
    if resets is not None:
        resets = _layouts.time_major(call, resets).unsqueeze(2)
        if alive is not None:
            resets = resets & alive
    update, state = call.update_scale, call.state_scale
    if update is not None:
        update = _padded(widened(_layouts.time_major(call, update)), alive, rows)
    if state is not None:
        state = _padded(widened(_layouts.time_major(call, state)), alive, rows)
    return Steps(alive=alive, resets=resets, update_scale=update, state_scale=state)


def _padded(input: Tensor, alive: Tensor | None, rows: Tensor | None) -> Tensor:
    """(T, B, N), with zeros in the padding. `rows` says where those of a packed sequence go."""
    if alive is None:
        return input
    if rows is None:
        return input.masked_fill(~alive, 0)
    padded = input.new_zeros([alive.numel(), input.size(1)]).index_copy(0, rows, input)
    return padded.unflatten(0, alive.shape[:2])


def run(call: Call) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output and h_n. If batch norm is training, also its next statistics: (L*D, 2, rows)."""
    hx, input = _layouts.initial_state(call), _layouts.time_major(call, call.input)
    batch_sizes, masks, seeds = call.batch_sizes, call.masks, call.zoneout_seeds
    rows: Tensor | None = None
    if batch_sizes is not None:
        # On the CPU, where the sizes are, so that a GPU need not be waited for.
        present = torch.arange(hx.size(1), device=batch_sizes.device) < batch_sizes.unsqueeze(1)
        rows = present.flatten().nonzero().squeeze(1).to(input.device)
    steps = _steps(call, input, hx.size(1), rows)
    if masks is not None:
        masks = widened(_layouts.batched_state(call, masks))
    elif call.training and call.recurrent_dropout > 0:
        masks = draw_masks(call)
    if seeds is None and call.training and call.zoneout > 0:
        seeds = _zoneout.draw_seeds(call)
    drops, count = call.training and call.dropout > 0, directions(call)
    output = input
    finals: list[Tensor] = []
    statistics: list[Tensor] = []
    for first in range(0, cell_count(call), count):
        below = output
        source = torch.dropout(below, call.dropout, True) if drops and first > 0 else below
        source = _padded(widened(source), steps.alive, rows)
        outputs: list[Tensor] = []
        for i in range(first, first + count):
            mask, seed = None if masks is None else masks[i], None if seeds is None else seeds[i]
            output, final = _direction(
                call, i, source, widened(hx[i]), mask, seed, steps, statistics
            )
            outputs.append(output)
            finals.append(final)
        output = torch.cat(outputs, 2) if call.bidirectional else outputs[0]
        if rows is not None:
            output = output.flatten(0, 1).index_select(0, rows)
        if drops or call.residual:
            output = output.to(hx.dtype)  # what acts between layers does so in the results' dtype
        if call.residual and first > 0:
            output = output + below
    h_n = _layouts.as_state(call, torch.stack(finals).to(hx.dtype))
    # A cell's result must not be a view, which detach_() refuses.
    output = h_n.clone() if call.cell else _layouts.as_output(call, output.to(hx.dtype))
    return output, h_n, torch.stack(statistics) if len(statistics) > 0 else None


def update_statistics(call: Call, statistics: Tensor) -> None:
    """Copies those that `run` returned into the call's running statistics."""
    count = weights_per_cell(call)
    for index in range(cell_count(call)):
        for which in range(2):
            call.weights[(index + 1) * count - 2 + which].copy_(statistics[index, which])
