"""What is wrong with a call, in the words and exception types of nn.GRU.

The core validates every call whose tensors it can read. These checks run only for the rest: to
explain a call that it refused, and for tensors without memory, such as a compiler's.
"""

import torch
from torch import Tensor

from . import _autocast, _layouts, _torch_internals
from ._call import DIFFERENTIABLE, Call, cell_count, directions, weight_names


def check_ranks(call: Call) -> None:
    """Compiles under TorchScript."""
    rank, hx = call.input.dim(), call.hx
    if call.cell:
        if rank not in (1, 2):
            raise ValueError(f"GRUCell: Expected input to be 1D or 2D, got {rank}D instead")
        if hx is not None and hx.dim() not in (1, 2):
            raise ValueError(f"GRUCell: Expected hidden to be 1D or 2D, got {hx.dim()}D instead")
    elif call.batch_sizes is None:
        if rank not in (2, 3):
            raise ValueError(f"GRU: Expected input to be 2D or 3D, got {rank}D instead")
        if hx is not None and hx.dim() != rank:
            kind = "batched" if rank == 3 else "unbatched"
            raise RuntimeError(
                f"For {kind} {rank}-D input, hx should also be {rank}-D but got {hx.dim()}-D tensor"
            )


def check_cell_shapes(call: Call) -> None:
    """Compiles under TorchScript."""
    inputs, hidden = call.weights[0].shape[-1], call.weights[1].shape[-1]
    if call.input.size(-1) != inputs:
        raise RuntimeError(
            f"input has inconsistent input_size: got {call.input.size(-1)} expected {inputs}"
        )
    hx, batch = call.hx, _layouts.batch_size(call)
    if hx is None:
        return
    hx = _layouts.batched_state(call, hx)
    if hx.size(1) != batch:
        raise RuntimeError(
            f"Input batch size {batch} doesn't match hidden0 batch size {hx.size(1)}"
        )
    if hx.dim() != 3 or hx.size(2) != hidden:
        found = hx.size(2) if hx.dim() > 2 else 1
        raise RuntimeError(f"hidden0 has inconsistent hidden_size: got {found}, expected {hidden}")


def check_layer_shapes(call: Call, batch: int) -> None:
    """Compiles under TorchScript."""
    input, hx = _layouts.time_major(call, call.input), call.hx
    inputs, hidden = call.weights[0].shape[-1], call.weights[1].shape[-1]
    if call.batch_sizes is not None and input.dim() != 2:
        raise RuntimeError(f"input must have 2 dimensions, got {input.dim()}")
    if input.size(-1) != inputs:
        raise RuntimeError(
            f"input.size(-1) must be equal to input_size. Expected {inputs}, got {input.size(-1)}"
        )
    if hx is not None:
        hx, cells = _layouts.batched_state(call, hx), cell_count(call)
        if hx.dim() != 3 or hx.size(0) != cells or hx.size(1) != batch or hx.size(2) != hidden:
            raise RuntimeError(
                f"Expected hidden size ({cells}, {batch}, {hidden}), got {list(hx.size())}"
            )
    if input.size(0) == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")


def _check_scale_shape(call: Call, scale: Tensor | None, name: str) -> None:
    if scale is None:
        return
    leading, hidden = list(call.input.shape[:-1]), call.weights[1].shape[-1]
    if list(scale.shape[:-1]) != leading or (scale.size(-1) != hidden and scale.size(-1) != 1):
        raise ValueError(
            f"{name} must have the input's shape with 1 or {hidden} as the last size, "
            f"{leading + [1]} or {leading + [hidden]}, got {list(scale.shape)}"  # noqa: RUF005
        )


def check_extra_shapes(call: Call) -> None:
    """Those of the arguments that nn.GRU lacks. Compiles under TorchScript."""
    lengths, resets, leading = call.lengths, call.resets, list(call.input.shape[:-1])
    if lengths is not None:
        batch = _layouts.batch_size(call)
        if lengths.dim() != 1 or lengths.size(0) != batch:
            raise ValueError(
                f"lengths must have one value for each of {batch} sequences, "
                f"got shape {list(lengths.shape)}"
            )
    if resets is not None and list(resets.shape) != leading:
        raise ValueError(
            "resets must have the input's shape without its last dimension, "
            f"{leading}, got {list(resets.shape)}"
        )
    _check_scale_shape(call, call.update_scale, "update_scale")
    _check_scale_shape(call, call.state_scale, "state_scale")


def check(call: Call) -> None:
    """Raises what nn.GRU raises before it computes, or an error that names an extra argument."""
    check_ranks(call)
    names = weight_names(call.bias, call.norm)
    for i, weight in enumerate(call.weights):
        if not isinstance(weight, Tensor):
            raise TypeError(
                f"{names[i % len(names)]} must be a tensor, got {type(weight).__name__}"
            )
    if _torch_internals.is_tracing():
        return  # a trace would warn that it cannot record the rest
    if call.cell:
        return check_cell_shapes(call)
    input, weight, batch_sizes = call.input, call.weights[0], call.batch_sizes
    # A graph cannot read a packed sequence's sizes, and leaves that comparison to the kernels.
    known = batch_sizes is not None and not _torch_internals.is_captured()
    batch = int(batch_sizes[0]) if known else _layouts.batch_size(call)  # type: ignore[index]
    if input.dtype != weight.dtype and not _torch_internals.is_any_autocast_enabled():
        raise ValueError(
            f"RNN input dtype ({input.dtype}) does not match weight dtype ({weight.dtype}). "
            f"Convert input: input.to({weight.dtype}), or convert model: model.to({input.dtype})"
        )
    check_layer_shapes(call, batch)
    check_extra_shapes(call)
    if batch_sizes is not None:
        _check_batch_sizes(batch_sizes, input.size(0))
    if call.lengths is not None:
        _check_lengths(call.lengths, _layouts.time_major(call, input).size(0))


def irregularity(call: Call) -> str | None:
    """The first tensor that does not fit the others. torch's own GRU takes some such calls."""
    input, names, count = call.input, weight_names(call.bias, call.norm), directions(call)
    hidden = call.weights[1].shape[-1]
    gates = (2 if call.coupled_gates else 3) * hidden
    others = [name for name in DIFFERENTIABLE[1:] if getattr(call, name) is not None]
    for i, tensor in enumerate((*call.weights, *(getattr(call, name) for name in others))):
        cell, index = divmod(i, len(names))
        name = names[index] if i < len(call.weights) else others[i - len(call.weights)]
        mixes = call.mixed_dtypes and tensor.dtype in _autocast.NARROW
        if tensor.dtype != input.dtype and not mixes:
            return f"{name} has dtype {tensor.dtype}, and the input {input.dtype}"
        if tensor.device != input.device:
            return f"{name} is on {tensor.device}, and the input on {input.device}"
        if tensor.layout != input.layout:
            return f"{name} has layout {tensor.layout}, and the input {input.layout}"
        columns = hidden if index == 1 else input.shape[-1] if cell < count else count * hidden
        shape = (gates, columns) if index < 2 else (gates,)
        if name not in others and tensor.shape != shape:
            return f"{name} must have shape {shape}, got {tuple(tensor.shape)}"
    return None


def is_readable(tensor: Tensor) -> bool:
    """Whether a check may look at a tensor's values."""
    if not _torch_internals.is_plain_eager() or type(tensor) is not Tensor or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _check_batch_sizes(batch_sizes: Tensor, rows: int) -> None:
    if batch_sizes.dim() != 1 or batch_sizes.dtype != torch.int64:
        raise RuntimeError("batch_sizes must be a 1-D int64 tensor")
    if not is_readable(batch_sizes):
        return
    sizes = batch_sizes.tolist()
    if sizes[-1] < 0 or sum(sizes) != rows or sizes != sorted(sizes, reverse=True):
        raise RuntimeError(
            f"batch_sizes must be positive, never rise, and add up to the {rows} rows of data"
        )


def _check_lengths(lengths: Tensor, steps: int) -> None:
    values = lengths.tolist() if is_readable(lengths) else None
    if values and not 0 <= min(values) <= max(values) <= steps:
        raise ValueError(
            f"lengths must lie between 0 and the {steps} steps of the input, "
            f"got values from {min(values)} to {max(values)}"
        )
