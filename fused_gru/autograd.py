"""Gradients: the autograd Function around the kernels, and the same rule for the operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import modes, native, ops, reference, routes
from .native import Call
from .options import Form


def _by_reference(call: Call, hx: Tensor | None) -> tuple[Tensor, Tensor]:
    """What native.forward computes, differentiable to any order."""
    form, input, weights, batch_sizes, lengths, resets, masks = call
    one_step = batch_sizes is None and input.dim() == 2
    if one_step:
        input, hx = input.unsqueeze(0), None if hx is None else hx.unsqueeze(0)
    elif form.batch_first:
        input, resets = input.transpose(0, 1), None if resets is None else resets.t()
    if hx is None:
        cells = len(weights) // (2 + 2 * form.bias + form.layer_norm)
        hx = input.new_zeros(cells, input.shape[1], weights[1].shape[1])
    norm = "layer" if form.layer_norm else None
    shape = form.bias, form.bidirectional, form.reset_after, norm
    output, h_n = reference.stack(
        input, hx, [*weights], *shape, batch_sizes, lengths, resets, masks
    )
    if one_step:
        return output.squeeze(0), h_n
    return output.transpose(0, 1) if form.batch_first else output, h_n


def _recomputed_gradients(
    call: Call, hx: Tensor | None, incoming: Sequence[Tensor | None], needs: Sequence[bool]
) -> Sequence[Tensor]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(call[1].device.type, enabled=False):
        # Fresh views, or a weight that also went into the input would be counted twice.
        sources: list[Any] = [t if t is None else t.view_as(t) for t in (call[1], hx, *call[2])]
        results = _by_reference((call[0], sources[0], tuple(sources[2:]), *call[3:]), sources[1])
    used = [pair for pair in zip(results, incoming, strict=True) if pair[1] is not None]
    return torch.autograd.grad(
        [result for result, _ in used],
        [source for source, need in zip(sources, needs, strict=True) if need],
        [grad for _, grad in used],
        create_graph=create_graph,
    )


def _save(context: Any, call: Call, hx: Tensor | None, saved: Tensor) -> None:
    # Never the output, which the caller may change in place.
    context.form = call[0]
    context.save_for_backward(saved, hx, call[1], *call[3:], *call[2])
    context.set_materialize_grads(False)


def _gradients(
    context: Any, incoming: tuple[Tensor | None, Tensor | None], needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    """The gradients of the input, hx and each weight."""
    if incoming[0] is None and incoming[1] is None:
        return [None] * len(needs)
    tensors = context.saved_tensors
    saved, hx = tensors[:2]
    call: Any = context.form, tensors[2], tensors[7:], *tensors[3:7]
    route = routes.choose_backward(incoming)
    if route == routes.NATIVE:
        try:
            return native.backward(call, hx, saved, *incoming, needs)
        except ValueError:
            pass  # the operator resolves tensors that the kernels cannot read as they are
    zeros = call[2][1].new_zeros(call[2][1].shape[0])  # for a cell's missing biases
    call = *call[:2], tuple(zeros if weight is None else weight for weight in call[2]), *call[3:]
    if route == routes.REFERENCE:
        found = iter(_recomputed_gradients(call, hx, incoming, needs))
    else:
        found = iter(ops.backward(*call, hx, saved, *incoming, needs))
    return [next(found) if need else None for need in needs]


class FusedStack(torch.autograd.Function):
    """native.forward with a fused backward. `fixed` holds what has no gradient."""

    @staticmethod
    def forward(
        context: Any, fixed: tuple[Any, ...], input: Tensor, hx: Tensor | None, *weights: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        form, batch_sizes, lengths, resets, masks = fixed
        call = form, input, weights, batch_sizes, lengths, resets, masks
        output, h_n, saved = native.forward(call, hx, True)
        _save(context, call, hx, saved)
        return output, h_n

    @staticmethod
    @modes.never_a_graph
    def backward(context: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        return None, *_gradients(context, incoming, context.needs_input_grad[1:])


# Function.apply only adds preparations for torch.func, whose calls never come here.
_apply = super(torch.autograd.Function, FusedStack).apply


def forward(call: Call, hx: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The output and h_n of native.forward, recorded for autograd."""
    form, input, weights, batch_sizes, lengths, resets, masks = call
    cast = form.mixed and torch.is_autocast_enabled("cpu")
    # Here nn.GRU saves a copy of its input or nothing, so programs go on to `x += gru(x)[0]`.
    if input.is_cpu and (
        not weights[0].requires_grad
        or (input.ndim == 3 and (form.batch_first or not input.is_contiguous()))
        or cast
    ):
        input = input.clone()
    # Nor does it save hx for frozen or cast weights, so a state may be updated with copy_().
    if hx is not None and hx.is_cpu and (cast or not weights[1].requires_grad):
        hx = hx.clone()
    return _apply((form, batch_sizes, lengths, resets, masks), input, hx, *weights)


def _save_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(output[2])
    _save(ctx, (Form(*inputs[0]), *inputs[1:7]), inputs[7], output[2])  # type: ignore[arg-type]


def _operator_backward(context: Any, *incoming: Any) -> tuple[Any, ...]:
    needs = context.needs_input_grad
    input, hx, *weights = _gradients(context, incoming[:2], (needs[1], needs[7], *needs[2]))
    return None, input, weights, None, None, None, None, hx, None


torch.library.register_autograd(
    "fused_gru::forward", _operator_backward, setup_context=_save_operator
)
