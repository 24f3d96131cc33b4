"""From the arguments that users give to a checked, time-major call, and back.

All but the shortcut compiles under TorchScript, which skips only a bare `if not is_scripting()`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import autograd, checks, cuda, layers, modes, native, routes
from .options import Form, Options, cell_names, direct_form, torch_can_run

Result = tuple[Tensor, Tensor]


@modes.never_a_graph
def shortcut(
    form: Form,
    input: Tensor,
    hx: Tensor | None,
    weights: tuple[Tensor, ...],
    batch_sizes: Tensor | None,
    lengths: Any,
    resets: Any,
) -> Any:
    """The results of a call that the kernels take as it is, else None.

    The bindings check every tensor anyway, and doing it twice would double the cost of a step.
    """
    if not modes.is_plain_eager() or type(input) not in native.PLAIN_TYPES:
        return None
    if lengths is not None:
        lengths = checks.as_lengths(lengths)
    if input.is_cpu:
        kernels = native.cpu
    elif input.is_cuda and cuda.takes_as_is(input, lengths):
        kernels = cuda.kernels
    else:
        return None
    if resets is not None:
        resets = checks.as_tensor(resets, "resets")
        if resets.dtype != torch.bool:
            given, resets = resets, resets.bool()
            if given.is_cpu and not given.equal(resets):
                return None
    try:
        if routes.needs_gradient(input, hx, weights):
            return autograd.forward((form, input, weights, batch_sizes, lengths, resets, None), hx)
        return kernels.forward(
            form, input, weights, batch_sizes, lengths, resets, None, hx, None, None, None
        )
    except (ValueError, AttributeError):
        return None


class Batch(NamedTuple):
    """A call's data, batched and time-major."""

    input: Tensor
    hx: Tensor | None
    batch_sizes: Tensor | None
    lengths: Tensor | None
    resets: Tensor | None


class Routed(NamedTuple):
    """The arguments of layers.run, and the reason for the route."""

    route: str
    reason: str
    input: Tensor
    hx: Tensor
    batch_sizes: Tensor | None
    lengths: Tensor | None
    resets: Tensor | None


def _cells(weights: list[Tensor], options: Options) -> int:
    return len(weights) // len(cell_names(options.bias, options.norm))


def _zero_state(input: Tensor, weights: list[Tensor], options: Options, count: int) -> Tensor:
    size = [_cells(weights, options), count, weights[1].size(-1)]
    return torch.zeros(size, dtype=input.dtype, device=input.device)


def _moved(tensor: Tensor, input: Tensor) -> Tensor:
    """To the input's device, without waiting for a GPU."""
    if tensor.is_cpu and input.is_cuda:
        # Pinned memory is read later, when the caller may have refilled it. A clone is unpinned.
        return tensor.clone().to(input.device, non_blocking=True)
    return tensor.to(input.device)


def routed(batch: Batch, weights: list[Tensor], options: Options, cell: bool = False) -> Routed:
    """Checks a call, and chooses its route."""
    input, hx, batch_sizes, lengths, resets = batch
    if hx is None:
        hx = _zero_state(input, weights, options, input.size(1))
    # A trace would warn that it cannot record the checks.
    checking = torch.jit.is_scripting() or not torch.jit.is_tracing()
    if checking:
        cells = _cells(weights, options)
        checks.check_shapes(input, hx, weights, cells, batch_sizes, lengths, resets)
    if torch.jit.is_scripting():
        standard = torch_can_run(options) and lengths is None and resets is None
        route, reason = "torch" if standard else "reference", "TorchScript"
    else:
        if batch_sizes is not None:
            batch_sizes = checks.checked_batch_sizes(batch_sizes, input.size(0))
        checks.check_values(lengths, resets, input.size(0))
        irregularity = checks.irregularity(input, hx, weights, options) if checking else None
        cast = cuda.autocast(input, hx, cell) if input.is_cuda else (input, hx)
        route, reason = routes.choose(*cast, weights, options, lengths, resets, irregularity)
        if route not in (routes.TORCH, routes.ONNX):
            input, hx = cast
    if lengths is not None:
        lengths = _moved(lengths, input)
    if resets is not None:
        resets = _moved(resets.to(torch.bool), input)
    return Routed(route, reason, input, hx, batch_sizes, lengths, resets)


def _by_shortcut(batch: Batch, weights: list[Tensor], options: Options) -> Result | None:
    form = direct_form(options, False)
    if form is None:
        return None
    input, hx, batch_sizes, lengths, resets = batch
    return shortcut(form, input, hx, tuple(weights), batch_sizes, lengths, resets)


def _run(batch: Batch, weights: list[Tensor], options: Options) -> Result:
    if not torch.jit.is_scripting():
        results = _by_shortcut(batch, weights, options)
        if results is not None:
            return results
    route, _, input, hx, batch_sizes, lengths, resets = routed(batch, weights, options)
    return layers.run(route, input, hx, weights, options, batch_sizes, lengths, resets)


def dense_batch(
    input: Tensor,
    hx: Tensor | None,
    weights: list[Tensor],
    options: Options,
    lengths: Tensor | None,
    resets: Tensor | None,
) -> Batch:
    rank = input.dim()
    if rank not in (2, 3):
        raise ValueError(f"GRU: Expected input to be 2D or 3D, got {rank}D instead")
    if hx is not None and hx.dim() != rank:
        kind = "batched" if rank == 3 else "unbatched"
        raise RuntimeError(
            f"For {kind} {rank}-D input, hx should also be {rank}-D but got {hx.dim()}-D tensor"
        )
    if not torch.jit.is_scripting():
        checks.check_input_dtype(input, weights[0])
        lengths = None if lengths is None else checks.as_lengths(lengths)
        resets = None if resets is None else checks.as_tensor(resets, "resets")
    if resets is not None and resets.dim() != rank - 1:
        raise ValueError(f"resets must be {rank - 1}-D for {rank}-D input, got {resets.dim()}-D")
    if rank == 2:
        input = input.unsqueeze(1)
        hx = None if hx is None else hx.unsqueeze(1)
        lengths = None if lengths is None else lengths.reshape(-1)
        resets = None if resets is None else resets.unsqueeze(1)
    elif options.batch_first:
        input = input.transpose(0, 1)
        resets = None if resets is None else resets.t()
    return Batch(input, hx, None, lengths, resets)


@modes.never_a_graph
def dense(
    input: Tensor,
    hx: Tensor | None,
    weights: list[Tensor],
    options: Options,
    lengths: Tensor | None,
    resets: Tensor | None,
) -> Result:
    output, h_n = _run(dense_batch(input, hx, weights, options, lengths, resets), weights, options)
    if input.dim() == 2:
        return output.squeeze(1), h_n.squeeze(1)
    return output.transpose(0, 1) if options.batch_first else output, h_n


def packed_batch(
    input: PackedSequence,
    hx: Tensor | None,
    weights: list[Tensor],
    options: Options,
    lengths: Tensor | None,
    resets: Tensor | None,
) -> Batch:
    if lengths is not None or resets is not None:
        raise ValueError("a PackedSequence takes neither lengths nor resets")
    data, batch_sizes, order, _ = input
    if hx is None:
        if torch.jit.is_scripting():
            count = int(batch_sizes[0])
        elif order is not None and modes.is_captured():
            count = order.size(0)
        else:
            # As a tensor, so that a trace sees where it is from.
            count = batch_sizes[0]  # type: ignore[assignment]
        hx = _zero_state(data, weights, options, count)
    elif order is not None:
        hx = hx.index_select(1, order)
    if not torch.jit.is_scripting():
        checks.check_input_dtype(data, weights[0])
    return Batch(data, hx, batch_sizes, None, None)


@modes.never_a_graph
def packed(
    input: PackedSequence,
    hx: Tensor | None,
    weights: list[Tensor],
    options: Options,
    lengths: Tensor | None,
    resets: Tensor | None,
) -> tuple[PackedSequence, Tensor]:
    output, h_n = _run(packed_batch(input, hx, weights, options, lengths, resets), weights, options)
    _, batch_sizes, order, inverse = input
    if inverse is not None:
        h_n = h_n.index_select(1, inverse)
    return PackedSequence(output, batch_sizes, order, inverse), h_n


def step_batch(input: Tensor, hx: Tensor | None, weights: list[Tensor]) -> Batch:
    if input.dim() not in (1, 2):
        raise ValueError(f"GRUCell: Expected input to be 1D or 2D, got {input.dim()}D instead")
    if hx is not None and hx.dim() not in (1, 2):
        raise ValueError(f"GRUCell: Expected hidden to be 1D or 2D, got {hx.dim()}D instead")
    if input.dim() == 1:
        input = input.unsqueeze(0)
        hx = None if hx is None else hx.unsqueeze(0)
    if torch.jit.is_scripting() or not torch.jit.is_tracing():
        checks.check_cell_shapes(input, hx, weights[0].size(-1), weights[1].size(-1))
    return Batch(input.unsqueeze(0), None if hx is None else hx.unsqueeze(0), None, None, None)


@modes.never_a_graph
def step(input: Tensor, hx: Tensor | None, weights: list[Tensor], options: Options) -> Tensor:
    """A GRUCell's call."""
    call = routed(step_batch(input, hx, weights), weights, options, True)
    if call.route != "torch":
        output, _ = layers.run(call.route, call.input, call.hx, weights, options, None, None, None)
        state = output[0].clone()  # detach_() refuses a view
    else:
        bias_ih, bias_hh = (
            weights[2] if options.bias else None,
            weights[3] if options.bias else None,
        )
        state = torch.gru_cell(call.input[0], call.hx[0], weights[0], weights[1], bias_ih, bias_hh)
    return state.squeeze(0) if input.dim() == 1 else state
