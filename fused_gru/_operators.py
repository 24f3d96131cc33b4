"""The kernels as registered operators: one node each, to compilers and dispatch modes.

Their arguments are the fields of Call, so the schemas follow the record.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _autograd, _gpu, _kernels, _layouts
from ._call import (
    DIFFERENTIABLE,
    TENSORS,
    Call,
    Results,
    cell_count,
    differentiable,
    directions,
    gradients,
    weights_per_cell,
)
from ._torch_internals import PLAIN_TYPES, flop_formula, is_plain_eager, never_a_graph

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    bool: "bool",
    float: "float",
    str: "str",
    str | None: "str?",
}
CALL = ", ".join(
    f"{_SCHEMA_TYPES[kind]} {name}"
    + (f"={Call._field_defaults[name]!r}" if name in Call._field_defaults else "")
    for name, kind in Call.__annotations__.items()
)
_library = torch.library.Library("fused_gru", "DEF")
# Returns the fields of Results, with an empty tensor for None. Only autograd sets `save`.
_library.define(f"gru({CALL}, *, bool save=False) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
# Returns those gradients of the differentiable tensors and the weights that `needs` marks.
_library.define(
    f"gru_backward(Tensor saved, Tensor? grad_output, Tensor? grad_h_n, bool[] needs, {CALL})"
    " -> Tensor[]",
    tags=torch.Tag.pt2_compliant_tag,
)
gru = torch.ops.fused_gru.gru.default
gru_backward = torch.ops.fused_gru.gru_backward.default


def run(call: Call) -> tuple[Tensor, Any, Any]:
    """The output, h_n and statistics of a call that needs no lowering."""
    return _unlisted(call, gru(*call))[:3]


def _plain(tensor: Any) -> Any:
    """The dispatcher resolves negated and zero tensors; this resolves the rest."""
    if tensor is None:
        return None
    if type(tensor) not in PLAIN_TYPES:
        tensor = tensor.as_subclass(Tensor)
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def readable(call: Call) -> Call:
    # A stored program comes here without ever having chosen a route.
    if call.input.is_cuda and (reason := _gpu.refusal(call.input)):
        raise RuntimeError(f"fused_gru's operator cannot run: {reason}")
    tensors = {name: _plain(getattr(call, name)) for name in TENSORS}
    return call._replace(weights=[*map(_plain, call.weights)], **tensors)


def listed(results: Any) -> list[Tensor]:
    return [results[0].new_empty(0) if tensor is None else tensor for tensor in results]


def _unlisted(call: Call, results: list[Tensor]) -> tuple[Tensor, Any, Any, Tensor]:
    output, h_n, statistics, saved = results
    return output, None if call.cell else h_n, statistics if call.norm == "batch" else None, saved


@never_a_graph
def _forward(*fields: Any, save: bool = False) -> list[Tensor]:
    call = readable(Call(*fields))
    kernels, room = _kernels.backend(call.input), None
    descriptor = _kernels.accepted(kernels.read(call))
    # Padding and norms leave gaps in what is saved. Nothing reads them, but they must repeat.
    if save and torch.are_deterministic_algorithms_enabled():
        room = new_results(call, save)
        room.saved.zero_()  # type: ignore[union-attr]
    return listed(kernels.forward(descriptor, save, room))


def new_results(call: Call, save: bool) -> Results:
    """Tensors like those that csrc/python/bindings.cpp allocates."""
    input, hidden = call.input, call.weights[1].shape[1]
    like, width = input if call.hx is None else call.hx, directions(call) * hidden
    shape = *input.shape[:-1], width
    if call.batch_first and input.dim() == 3:
        output = like.new_empty_strided(shape, (width, shape[0] * width, 1))
    else:
        output = like.new_empty(shape)
    batch = [_layouts.batch_size(call)] if _layouts.is_batched(call) else []
    h_n = None if call.cell else like.new_empty([cell_count(call), *batch, hidden])
    dtype, statistics = torch.promote_types(input.dtype, torch.float32), None
    if call.norm == "batch":
        statistics = like.new_empty(cell_count(call), 2, call.weights[1].shape[0], dtype=dtype)
    if not save:
        return Results(output, h_n, statistics)
    sizes = int(hidden), cell_count(call) // directions(call), call.bidirectional, call.norm
    size = math.prod(shape[:-1]) * _kernels.cpu.saved_per_row(*sizes)
    size += _layouts.step_count(call) * _kernels.cpu.saved_per_step(*sizes)
    return Results(output, h_n, statistics, like.new_empty(size, dtype=dtype))


@never_a_graph
def _recorded(keys: Any, *fields: Any, save: bool = False) -> list[Tensor]:
    """The operator's autograd kernel. It saves what the direct route saves, by the same code."""
    call, below = Call(*fields), keys.remove(keys.highestPriorityTypeId())

    if not _autograd.is_needed(call):
        return gru.redispatch(below, *call, save=save)
    if save:
        raise RuntimeError("fused_gru::gru takes `save` only where no gradient is needed")

    def forward(*_: Any) -> Any:
        return _unlisted(call, gru.redispatch(below, *call, save=True))

    return listed(Results(*_autograd.record(call, forward, None)))


def _new_gradients(call: Call, needs: list[bool]) -> list[Tensor | None]:
    pairs = zip((*differentiable(call), *call.weights), needs, strict=True)
    return [torch.empty_like(source) if need else None for source, need in pairs]


@never_a_graph
def _backward(saved: Tensor, *arguments: Any) -> list[Tensor]:
    grad_output, grad_h_n, needs, *fields = arguments
    call, incoming = readable(Call(*fields)), (_plain(grad_output), _plain(grad_h_n))
    kernels, grads = _kernels.backend(call.input), _new_gradients(call, needs)
    descriptor = kernels.read_backward(call, _plain(saved).contiguous(), gradients(incoming, grads))
    kernels.backward(_kernels.accepted(descriptor))
    return [grad for grad in grads if grad is not None]


def gradients_of(call: Call, incoming: Sequence[Tensor | None], needs: list[bool]) -> list[Tensor]:
    """Both passes, for a caller that has saved nothing."""
    if is_plain_eager():
        kernels = _kernels.backend(call.input)
        descriptor = kernels.read(call)
        if not isinstance(descriptor, str):
            saved, grads = kernels.forward(descriptor, True, None)[3], _new_gradients(call, needs)
            descriptor = kernels.read_backward(call, saved, gradients(incoming, grads))
            if not isinstance(descriptor, str):
                kernels.backward(descriptor)
                return [grad for grad in grads if grad is not None]
    return [*gru_backward(gru(*call, save=True)[3], *incoming, needs, *call)]


def forward_shapes(*fields: Any, save: bool = False) -> list[Tensor]:
    return listed(new_results(Call(*fields), save))


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    _, _, _, needs, *fields = arguments
    return [grad for grad in _new_gradients(Call(*fields), needs) if grad is not None]


def flops(call: Call, weights: list[Tensor]) -> int:
    """Those of one product with each matrix. As in torch's counts, nothing else counts."""
    return 2 * math.prod(call.input.shape[:-1]) * sum(w.numel() for w in weights if w.dim() == 2)


@flop_formula(torch.ops.fused_gru.gru)
def _forward_flops(*fields: Any, **_: Any) -> int:
    call = Call(*fields)
    return flops(call, call.weights)


@flop_formula(torch.ops.fused_gru.gru_backward)
def _backward_flops(*arguments: Any, **_: Any) -> int:
    """One product with each matrix, and one more for its own gradient."""
    needs, call = arguments[3], Call(*arguments[4:])
    applied, each = [*call.weights], weights_per_cell(call)
    if not needs[DIFFERENTIABLE.index("input")]:
        del applied[: directions(call) * each : each]  # the first layer's weight_ih
    pairs = zip(call.weights, needs[len(DIFFERENTIABLE) :], strict=True)
    return flops(call, applied + [weight for weight, need in pairs if need])


_library.impl("gru", _forward, "CompositeExplicitAutograd")
_library.impl("gru", _recorded, "Autograd", with_keyset=True)
_library.impl("gru_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("fused_gru::gru", forward_shapes, lib=_library)
torch.library.register_fake("fused_gru::gru_backward", _backward_shapes, lib=_library)
