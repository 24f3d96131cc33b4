"""The kernels as registered operators: one node each, to compilers and dispatch modes."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from . import cuda, modes, native
from .options import Form

_CALL = (
    "bool[] form, Tensor input, Tensor[] weights, Tensor? batch_sizes, Tensor? lengths, "
    "Tensor? resets, Tensor? masks"
)
_library = torch.library.Library("fused_gru", "DEF")
# Returns the output, h_n and what backward needs, which is empty unless `save` is set.
_library.define(
    f"forward({_CALL}, Tensor hx, bool save) -> (Tensor, Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
# Returns those gradients of the input, hx and the weights that `needs` asks for.
_library.define(
    f"backward({_CALL}, Tensor? hx, Tensor saved, Tensor? grad_output, Tensor? grad_h_n, "
    "bool[] needs) -> Tensor[]",
    tags=torch.Tag.pt2_compliant_tag,
)
forward = torch.ops.fused_gru.forward.default
backward = torch.ops.fused_gru.backward.default


def _plain(tensor: Any) -> Any:
    """The dispatcher resolves negated and zero tensors; this resolves the rest."""
    if tensor is None:
        return None
    if type(tensor) not in native.PLAIN_TYPES:
        tensor = tensor.as_subclass(Tensor)
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _readable(form: list[bool], input: Tensor, weights: list[Tensor], *rest: Any) -> Any:
    return Form(*form), _plain(input), tuple(map(_plain, weights)), *map(_plain, rest)


def _new_saved(form: Form, input: Tensor, hx: Tensor, save: bool) -> Tensor:
    dtype = torch.promote_types(input.dtype, torch.float32)
    if not save:
        return input.new_empty(0, dtype=dtype)
    layers = int(hx.shape[0]) // (1 + form.bidirectional)
    width = native.cpu.saved_per_row(int(hx.shape[2]), layers, form.bidirectional, form.layer_norm)
    return input.new_empty(math.prod(input.shape[:-1]), width, dtype=dtype)


@modes.never_a_graph
def _forward(*arguments: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    call, hx, save = _readable(*arguments[:7]), _plain(arguments[7]), arguments[8]
    # A saved program may come here without ever having chosen a route.
    if call[1].is_cuda and (reason := cuda.refusal(call[1])):
        raise RuntimeError(f"fused_gru's operator cannot run: {reason}")
    saved = _new_saved(call[0], call[1], hx, save)
    # Padding and layer norm leave gaps in it that nothing reads.
    if torch.are_deterministic_algorithms_enabled():
        saved.zero_()
    output, h_n = native.forward(call, hx, saved if save else None)
    return output, h_n, saved


def _forward_shapes(fields: list[bool], input: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    form, (hx, save) = Form(*fields), rest[-2:]
    width = (1 + form.bidirectional) * hx.shape[2]
    shape = *input.shape[:-1], width
    if form.batch_first and input.dim() == 3:
        output = hx.new_empty_strided(shape, (width, shape[0] * width, 1))
    else:
        output = hx.new_empty(shape)
    return output, hx.new_empty(hx.shape), _new_saved(form, input, hx, save)


@modes.never_a_graph
def _backward(*arguments: Any) -> list[Tensor]:
    hx, saved, grad_output, grad_h_n = map(_plain, arguments[7:11])
    if saved.dim() == 1:  # the graph was captured without gradients, and is trained after all
        saved = _forward(*arguments[:8], True)[2]
    call = _readable(*arguments[:7])
    grads = native.backward(call, hx, saved.contiguous(), grad_output, grad_h_n, arguments[11])
    return [grad for grad in grads if grad is not None]


def _backward_shapes(
    _: list[bool], input: Tensor, weights: list[Tensor], *rest: Any
) -> list[Tensor]:
    grads = native.new_gradients((input, rest[4], *weights), rest[-1])
    return [grad for grad in grads if grad is not None]


@register_flop_formula(torch.ops.fused_gru.forward, get_raw=True)
def _forward_flops(
    _: list[bool], input: Tensor, weights: list[Tensor], *rest: Any, **__: Any
) -> int:
    """Matrix products only, as torch counts them."""
    rows = input.numel() // input.shape[-1]
    return 2 * rows * sum(w.numel() for w in weights if w.dim() == 2)


@register_flop_formula(torch.ops.fused_gru.backward, get_raw=True)
def _backward_flops(
    form: list[bool], input: Tensor, weights: list[Tensor], *rest: Any, **_: Any
) -> int:
    """One product with each matrix, and one more for its own gradient."""
    needs_input, _, *needs = rest[-1]
    matrices = [w for w in weights if w.dim() == 2]
    if not needs_input:
        del matrices[: 4 if Form(*form).bidirectional else 2 : 2]  # the first layer's weight_ih
    learnt = [weight for weight, need in zip(weights, needs, strict=True) if need]
    return _forward_flops(form, input, matrices + learnt)


_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("fused_gru::forward", _forward_shapes, lib=_library)
torch.library.register_fake("fused_gru::backward", _backward_shapes, lib=_library)
