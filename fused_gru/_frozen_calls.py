"""Runs a frozen layer's call: on the kernels, or as one operator where something must see it.

`scales` has those of each int8 matrix among the call's weights, in order.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn.utils.rnn import PackedSequence

from . import _autocast, _checks, _dispatch, _kernels, _operators
from ._call import DIFFERENTIABLE, TENSORS, Call, has_extras
from ._dispatch import NATIVE, OPERATOR, Route
from ._torch_internals import PLAIN_TYPES, flop_formula, is_plain_eager, never_a_graph, versions

NO_GRADIENTS = (
    "a frozen layer has no gradients, and this input needs one: "
    "call it under torch.no_grad(), or detach the input"
)


class _Packed(NamedTuple):
    weights: Any  # the kernels' own copy of the matrices
    key: tuple[Any, ...]
    references: list[Any]  # to each tensor, whose end removes this entry


_packed: dict[int, _Packed] = {}  # by the id of the first weight


def packed(call: Call, scales: list[Tensor]) -> Any:
    """The call's matrices as the kernels read them. An edit that autograd sees packs them anew."""
    tensors = (*call.weights, *scales)
    key = _kernels.cpu, call.bidirectional, *map(id, tensors), *versions(tensors)
    first, entries = id(tensors[0]), _packed  # at exit, a callback may outlive this module's names
    entry = entries.get(first)
    if entry is None or entry.key != key:
        _check_device(*tensors)
        weights = _kernels.cpu.prepack(call._replace(**_NO_TENSORS), scales)
        references = [weakref.ref(t, lambda _: entries.pop(first, None)) for t in tensors]
        entry = entries[first] = _Packed(weights, key, references)
    return entry.weights


_NO_TENSORS: dict[str, Any] = dict.fromkeys(TENSORS)


@never_a_graph
def run(call: Call, scales: list[Tensor]) -> tuple[Any, Any]:
    """The output and h_n of a call as the user made it."""
    input: Any = call.input
    _, call, descriptor = choose(call, scales)
    if descriptor is not None:
        output, h_n, _, _ = _kernels.cpu.forward(descriptor, False, None)
    else:
        output, h_n, _, _ = frozen_gru(scales, *call)
    packs = isinstance(input, PackedSequence)
    return _dispatch.repacked(input, output, h_n) if packs else (output, h_n)


def choose(call: Call, scales: list[Tensor]) -> tuple[Route, Call, Any]:
    """As `_dispatch.choose`."""
    call = _dispatch.cleaned(call)
    if _needs_gradient(call):
        raise RuntimeError(NO_GRADIENTS)
    reason = "a compiler, a tracer or a tensor subclass must see the call"
    if type(call.input) in PLAIN_TYPES and is_plain_eager():
        found = _kernels.cpu.read_frozen(call, packed(call, scales))
        if type(found) is not str:
            return NATIVE, call, found
        reason = found
    _check(call)
    return Route(OPERATOR, reason), call, None


def _inputs(call: Call) -> list[Tensor]:
    return [tensor for name in DIFFERENTIABLE if (tensor := getattr(call, name)) is not None]


def _needs_gradient(call: Call) -> bool:
    if not torch.is_grad_enabled():
        return False
    if has_extras(call):
        return any(tensor.requires_grad for tensor in _inputs(call))
    return call.input.requires_grad or (call.hx is not None and call.hx.requires_grad)


def _check(call: Call) -> None:
    input, matrix = call.input, call.weights[0]
    _check_device(matrix, *_inputs(call))
    wanted = (torch.float64,) if matrix.dtype == torch.float64 else _autocast.NARROW
    for name, tensor in ("input", input), ("hx", call.hx):
        if tensor is not None and tensor.dtype not in wanted:
            raise ValueError(f"this frozen layer takes {wanted[0]}, and {name} is {tensor.dtype}")
    like = torch.empty(matrix.shape, dtype=input.dtype, device="meta")
    _checks.check(call._replace(weights=[like, *call.weights[1:]]))


def _check_device(*tensors: Tensor) -> None:
    for tensor in tensors:
        if not tensor.is_cpu:
            raise RuntimeError(
                f"a frozen layer runs on the CPU, and a tensor is on {tensor.device}"
            )


@never_a_graph
def _forward(scales: list[Tensor] | None, *fields: Any) -> list[Tensor]:
    """AOTInductor passes None for an empty list."""
    call = Call(*fields)
    _check_device(*_inputs(call))
    call = _operators.readable(call)
    descriptor = _kernels.accepted(_kernels.cpu.read_frozen(call, packed(call, scales or [])))
    return _operators.listed(_kernels.cpu.forward(descriptor, False, None))


@never_a_graph
def _without_gradients(keys: Any, scales: list[Tensor], *fields: Any) -> list[Tensor]:
    """The autograd kernel, for stored programs, which never pass through `choose`."""
    call = Call(*fields)
    if _needs_gradient(call) or any(unpack_dual(t).tangent is not None for t in _inputs(call)):
        raise RuntimeError(NO_GRADIENTS)
    return frozen_gru.redispatch(keys.remove(keys.highestPriorityTypeId()), scales, *fields)


_library = torch.library.Library("fused_gru", "FRAGMENT")
_library.define(
    f"frozen_gru(Tensor[]? scales, {_operators.CALL}) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag
)
frozen_gru = torch.ops.fused_gru.frozen_gru.default
_library.impl("frozen_gru", _forward, "CompositeExplicitAutograd")
_library.impl("frozen_gru", _without_gradients, "Autograd", with_keyset=True)
torch.library.register_fake(
    "fused_gru::frozen_gru", lambda _, *fields: _operators.forward_shapes(*fields), lib=_library
)
flop_formula(torch.ops.fused_gru.frozen_gru)(
    lambda _, *fields, **__: _operators.flops(Call(*fields), Call(*fields).weights)
)
