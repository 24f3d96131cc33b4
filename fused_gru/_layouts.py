"""Between the shapes that a call may have and time-major batches. Compiles under TorchScript.

The kernels read every layout in place. This serves the routes that are written in torch.
"""

import torch
from torch import Tensor

from ._call import Call, cell_count


def is_batched(call: Call) -> bool:
    return call.batch_sizes is not None or call.input.dim() == (2 if call.cell else 3)


def time_major(call: Call, tensor: Tensor) -> Tensor:
    """One of the call's tensors with a value for each step and sequence, as (T, B, ...).

    The rows of a packed sequence stay as they are.
    """
    if call.batch_sizes is not None:
        return tensor
    if call.cell:
        tensor = tensor.unsqueeze(0)
    if not is_batched(call):
        return tensor.unsqueeze(1)
    return tensor.transpose(0, 1) if call.batch_first else tensor


def as_output(call: Call, output: Tensor) -> Tensor:
    """The inverse of `time_major`."""
    if call.batch_sizes is not None:
        return output
    if not is_batched(call):
        output = output.squeeze(1)
    elif call.batch_first:
        output = output.transpose(0, 1)
    return output.squeeze(0) if call.cell else output


def batched_state(call: Call, state: Tensor) -> Tensor:
    """A tensor in the shape of the call's hx, as (L*D, B, H)."""
    if call.cell:
        state = state.unsqueeze(0)
    return state if is_batched(call) else state.unsqueeze(1)


def as_state(call: Call, state: Tensor) -> Tensor:
    """The inverse of `batched_state`."""
    if not is_batched(call):
        state = state.squeeze(1)
    return state.squeeze(0) if call.cell else state


def batch_size(call: Call) -> int:
    batch_sizes, hx = call.batch_sizes, call.hx
    if batch_sizes is not None:
        return int(batch_sizes[0]) if hx is None else hx.size(1)
    return call.input.size(0 if call.cell or call.batch_first else 1) if is_batched(call) else 1


def step_count(call: Call) -> int:
    batch_sizes = call.batch_sizes
    if batch_sizes is not None:
        return batch_sizes.size(0)
    return 1 if call.cell else call.input.size(int(call.batch_first and call.input.dim() == 3))


def is_one_step(call: Call) -> bool:
    """False for a symbolic length, which may be any. Not for TorchScript."""
    if call.cell:
        return True
    shape = call.input.shape
    steps = shape[call.batch_first and len(shape) == 3]
    return type(steps) is int and steps == 1


def zero_state(call: Call, batch: int) -> Tensor:
    size = [cell_count(call), batch, call.weights[1].shape[-1]]
    return torch.zeros(size, dtype=call.input.dtype, device=call.input.device)


def initial_state(call: Call) -> Tensor:
    """hx or zeros, as (L*D, B, H)."""
    hx = call.hx
    return zero_state(call, batch_size(call)) if hx is None else batched_state(call, hx)
