"""Runs a checked, time-major call on its route.

The options that need no kernel of their own are built here: dropout, residual links, coupled gates
and batch norm in eval mode. All of it compiles under TorchScript, for the routes that it has.
"""

import torch
from torch import Tensor

from . import autograd, native, norms, onnx_node, ops, reference, routes
from .options import Form, Options, cell_names, directions, has_norm, is_bfloat16_autocast


def _fold_batch_norm(weights: list[Tensor], bias: bool) -> list[Tensor]:
    """Weights with biases and no norm that compute what batch norm does in eval mode."""
    folded: list[Tensor] = []
    for cell in reference.cells_of([reference.widened(w) for w in weights], bias, "batch"):
        gain, mean, var = cell.gain, cell.running_mean, cell.running_var
        assert gain is not None and mean is not None and var is not None
        bias_ih, bias_hh = cell.bias_ih, cell.bias_hh
        scale = gain * norms.scale_of(var)
        shift = scale * mean
        folded += [cell.weight_ih, scale.unsqueeze(1) * cell.weight_hh]
        folded.append(torch.zeros_like(shift) if bias_ih is None else bias_ih)
        folded.append(-shift if bias_hh is None else bias_hh - shift)
    return folded


def _uncouple(weights: list[Tensor], names: list[str]) -> list[Tensor]:
    """Rows f, n as rows r, z, n: z = 1 - f is the sigmoid of the negated sum."""
    expanded: list[Tensor] = []
    for i, weight in enumerate(weights):
        gate, candidate = weight.chunk(2)
        unsigned = names[i % len(names)] in ["gain_hh", "running_var_hh"]
        expanded.append(torch.cat([gate, gate if unsigned else -gate, candidate]))
    return expanded


def _recouple_statistics(weights: list[Tensor], expanded: list[Tensor], names: list[str]) -> None:
    for i, weight in enumerate(weights):
        if "running" in names[i % len(names)]:
            gate, _, candidate = expanded[i].chunk(3)
            weight.copy_(torch.cat([gate, candidate]))


def kernel_weights(
    weights: list[Tensor], options: Options
) -> tuple[list[Tensor], bool, str | None]:
    """The weights with three gates and with batch norm folded in; and their `bias` and `norm`."""
    bias, norm = options.bias, options.norm
    if has_norm(options, "batch") and not options.training:
        weights, bias, norm = _fold_batch_norm(weights, bias), True, None
    if options.coupled_gates:
        weights = _uncouple(weights, cell_names(bias, norm))
    return weights, bias, norm


def kernel_form(options: Options, bias: bool, norm: str | None) -> Form:
    # The checks are behind us, and masks and folded weights are wider than 16-bit inputs.
    both, after = options.bidirectional, options.reset_after
    # An exported program may go on to run outside autocast.
    rounded = is_bfloat16_autocast() and not torch.compiler.is_exporting()
    return Form(both, False, bias, after, norm is not None, True, rounded)


@torch.jit.unused
def _fused(
    route: str,
    input: Tensor,
    hx: Tensor,
    weights: list[Tensor],
    options: Options,
    bias: bool,
    norm: str | None,
    batch_sizes: Tensor | None,
    lengths: Tensor | None,
    resets: Tensor | None,
    masks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    form = kernel_form(options, bias, norm)
    call = form, input, tuple(weights), batch_sizes, lengths, resets, masks
    if route == routes.ONNX:
        return onnx_node.emit(call, hx)
    if route != routes.OPERATOR:
        run = autograd.forward if route == routes.AUTOGRAD else native.forward
        try:
            return run(call, hx)  # type: ignore[return-value]
        except ValueError:
            pass  # the operator resolves tensors that the kernels cannot read as they are
    # An exported program is mostly for inference. To torch 2.11's Dynamo, every graph is an export.
    exporting = not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting()
    save = routes.needs_gradient(input, hx, weights) and not exporting
    output, h_n, _ = ops.forward(*call, hx, save)
    return output, h_n


def _by_torch(
    input: Tensor, hx: Tensor, weights: list[Tensor], options: Options, batch_sizes: Tensor | None
) -> tuple[Tensor, Tensor]:
    bias, dropout, training = options.bias, options.dropout, options.training
    both = options.bidirectional
    layers = len(weights) // (4 if bias else 2) // directions(options)
    if batch_sizes is None:
        return torch.gru(input, hx, weights, bias, layers, dropout, training, both, False)
    return torch.gru(input, batch_sizes, hx, weights, bias, layers, dropout, training, both)


def run(
    route: str,
    input: Tensor,
    hx: Tensor,
    weights: list[Tensor],
    options: Options,
    batch_sizes: Tensor | None,
    lengths: Tensor | None,
    resets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if route == "torch":
        return _by_torch(input, hx, weights, options, batch_sizes)
    given = weights
    weights, bias, norm = kernel_weights(weights, options)
    names = cell_names(bias, norm)
    masks: Tensor | None = None
    if options.training and options.recurrent_dropout > 0:
        ones = reference.widened(torch.ones_like(hx, memory_format=torch.contiguous_format))
        masks = torch.dropout(ones, options.recurrent_dropout, True)

    # The whole stack is one group, unless something happens between its layers.
    cells = len(weights) // len(names)
    drops = options.training and options.dropout > 0
    group = directions(options) if drops or options.residual else cells
    output = input
    finals: list[Tensor] = []
    for first in range(0, cells, group):
        last = first + group
        below = output
        source = torch.dropout(below, options.dropout, True) if drops and first > 0 else below
        state = hx if group == cells else hx[first:last]
        own = weights[first * len(names) : last * len(names)]
        mask = None if masks is None else masks[first:last]
        if torch.jit.is_scripting() or route == "reference":
            both, after = options.bidirectional, options.reset_after
            output, final = reference.stack(
                source, state, own, bias, both, after, norm, batch_sizes, lengths, resets, mask
            )
        else:
            output, final = _fused(
                route, source, state, own, options, bias, norm, batch_sizes, lengths, resets, mask
            )
        if options.residual and first > 0:
            output = output.add_(below) if route == "native" else output + below
        finals.append(final)
    if options.coupled_gates and options.training and has_norm(options, "batch"):
        _recouple_statistics(given, weights, names)
    return output, finals[0] if group == cells else torch.cat(finals)
