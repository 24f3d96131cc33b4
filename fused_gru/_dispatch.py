"""The router: decides what computes a call, once and before anything runs, and then runs it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.utils.rnn import PackedSequence

from . import (
    _autocast,
    _autograd,
    _batch_norm,
    _checks,
    _cudnn,
    _export,
    _extras,
    _gpu,
    _kernels,
    _layouts,
    _lowering,
    _onnx,
    _operators,
    _reference,
    _torch_gru,
    _transforms,
)
from ._call import DIFFERENTIABLE, SCALES, Call, has_extras, is_standard
from ._torch_internals import (
    PLAIN_TYPES,
    has_only_grad_and_vmap,
    is_any_autocast_enabled,
    is_captured,
    is_exporting,
    is_placeholder,
    is_plain_eager,
    is_tracing,
    is_transformed,
    never_a_graph,
)


class Route(NamedTuple):
    name: str
    reason: str


NATIVE = Route("native", "no gradient is needed")  # the kernels
AUTOGRAD = Route("autograd", "a gradient is needed")  # the same inside an autograd Function
STATES_ONLY = Route("autograd", "memory is short, so backward forms the gates again")
OPERATOR = "operator"  # the same as a registered operator
TRANSFORMS = "transforms"  # the same under torch.func: _transforms.py
CUDNN = "cudnn"  # _cudnn.py
ONNX = "onnx"  # standard GRU nodes
REFERENCE = "reference"  # _reference.py
TORCH = "torch"  # torch's own GRU
INDIRECT = "indirect"  # not yet decided; the reason is the kernels' refusal, if they were asked


@never_a_graph
def run(call: Call) -> tuple[Any, Any]:
    """The output and h_n of a call as the user made it. Its input may be a PackedSequence."""
    input: Any = call.input
    route, call, descriptor = choose(call)
    output: Any
    statistics = None
    if descriptor is not None and not _lowering.is_needed(call):
        output, h_n, statistics = _run_kernels(route, call, descriptor)
    elif route.name == TORCH:
        output, h_n = _torch_gru.run(call)
    elif route.name == REFERENCE:
        output, h_n, statistics = _reference.run(_batch_norm.with_own_statistics(call))
    else:
        own = _batch_norm.with_own_statistics(call)
        output, h_n, statistics = _lowering.run(own, lambda part: _run_fused(route, part))
    if isinstance(input, PackedSequence):
        output, h_n = repacked(input, output, h_n)
    if statistics is not None:
        _batch_norm.commit(call, statistics)  # last, so that a call that fails changes nothing
    return output, h_n


def run_if_direct(call: Call) -> tuple[Tensor, Any] | None:
    """The output and h_n of a call to one of torch's operators, or None to leave it to torch."""
    route, call, descriptor = _direct_route(call)
    if descriptor is None:
        return None
    if _lowering.is_needed(call):
        return _lowering.run(call, lambda part: _run_fused(route, part))[:2]
    return _run_kernels(route, call, descriptor)[:2]


def _run_fused(route: Route, call: Call) -> tuple[Tensor, Any, Any]:
    """Runs a call that needs no lowering."""
    if route.name == OPERATOR:
        return _export.run(call) if is_exporting() else _operators.run(call)
    if route.name == TRANSFORMS:
        return _transforms.run(call)
    if route.name == CUDNN:
        if _autograd.is_needed(call):
            return _autograd.record(call, _cudnn.forward, call)
        return _cudnn.forward(call, False, None)[:3]
    if route.name == ONNX:
        return _onnx.emit(call)
    return _run_kernels(route, call, _kernels.accepted(_kernels.backend(call.input).read(call)))


def _run_kernels(route: Route, call: Call, descriptor: Any) -> tuple[Tensor, Any, Any]:
    kernels = _kernels.cpu if call.input.is_cpu else _gpu.kernels
    if route is NATIVE:
        return kernels.forward(descriptor, False, None)[:3]
    if route is STATES_ONLY:
        return _autograd.record(call, lambda *own: kernels.forward(*own, True), descriptor, True)
    return _autograd.record(call, kernels.forward, descriptor)


def choose(call: Call) -> tuple[Route, Call, Any]:
    """The route, the call as that route takes it, and the kernels' descriptor if they have one.

    Raises for a call that no route can take.
    """
    call = cleaned(call)
    route, cast, descriptor = _direct_route(call)
    if descriptor is not None:
        return route, cast, descriptor
    if route.name == INDIRECT:
        _checks.check(call)
        route = _indirect_route(cast, route.reason)
    # torch's own GRU follows autocast by itself, and an ONNX graph has none.
    return route, call if route.name in (TORCH, ONNX) else cast, None


def _direct_route(call: Call) -> tuple[Route, Call, Any]:
    """The first half of `choose`, for plain tensors that nothing is watching. It checks nothing."""
    cast = _autocast.prepared(call) if is_any_autocast_enabled() else call
    input = cast.input
    if type(input) not in PLAIN_TYPES or not is_plain_eager():
        return Route(INDIRECT, ""), cast, None
    kernels = _kernels.cpu if input.is_cpu else _gpu.kernels_for(input)
    found = kernels and kernels.read(cast)
    if found is None or type(found) is str:
        return Route(INDIRECT, found or ""), cast, None
    route = AUTOGRAD if _autograd.is_needed(cast) else NATIVE
    # Only a GPU's descriptors are tuples, and only there can torch's own GRU be faster.
    if type(found) is tuple:
        if reason := kernels.why_not(found, route is AUTOGRAD):
            return Route(TORCH if call.cell else CUDNN, reason), cast, None
    elif route is AUTOGRAD and kernels.lacks_memory(found):
        route = STATES_ONLY
    return route, cast, found


def _indirect_route(call: Call, refusal: str) -> Route:
    """For a checked call that the kernels have refused, or that must not go straight to them."""
    input, unfused = call.input, TORCH if is_standard(call) else REFERENCE
    if is_tracing():
        return Route(unfused, "torch.jit.trace cannot see into the kernels")
    if (opaque := _opaque_subclass(call)) is not None:
        return Route(unfused, f"{opaque} implements only torch's own operators")
    if (irregularity := _checks.irregularity(call)) is not None:
        if unfused != TORCH:
            raise RuntimeError(irregularity)
        return Route(TORCH, irregularity)
    if is_transformed():
        fused = call.norm != "batch" and has_only_grad_and_vmap() and _transforms.pays(call)
        if fused and not (_lack(call) or _device_lack(input)):
            return Route(TRANSFORMS, "torch.func's grad or vmap is active")
        return Route(REFERENCE, "forward AD or a torch.func transform is active")
    if lack := _lack(call):
        return Route(unfused, lack)
    if is_captured() and torch.onnx.is_in_onnx_export():
        if call.cell and unfused == TORCH:
            return Route(TORCH, "ONNX Runtime can quantise a cell's products, and no GRU node")
        if _onnx.can_express(call):
            return Route(ONNX, "the model is being exported")
        return Route(REFERENCE, "ONNX's GRU cannot express this call")
    if lack := _device_lack(input):
        return Route(unfused, lack)
    if is_captured():
        return Route(OPERATOR, "a compiler or a dispatch mode is active")
    # torch's dispatcher turns negated views, lazy zeros and the like into plain tensors.
    return Route(OPERATOR, refusal or f"{type(input).__name__} is a tensor subclass")


def _lack(call: Call) -> str | None:
    """Why no device has kernels for a call."""
    input = call.input
    if input.dtype not in _kernels.DTYPES or input.layout != torch.strided:
        return f"there are no kernels for {input.layout} {input.dtype}"
    return "there are no inputs or no units" if call.weights[0].numel() == 0 else None


def _device_lack(input: Tensor) -> str | None:
    if input.is_cpu:
        return None
    return _gpu.refusal(input) if input.is_cuda else f"there are no kernels for {input.device}"


def _opaque_subclass(call: Call) -> str | None:
    """The name of a tensor subclass in the call that would not know what to do with our operator.

    Those are the wrappers, which implement each operator themselves, and weights that intercept
    torch's functions, as those for per-sample gradients do.
    """
    for i, tensor in enumerate((*[getattr(call, n) for n in DIFFERENTIABLE], *call.weights)):
        kind: Any = type(tensor)
        if tensor is None or kind in PLAIN_TYPES or is_placeholder(tensor):
            continue
        hooks = (
            ["__torch_dispatch__"]
            if i < len(DIFFERENTIABLE)
            else ["__torch_dispatch__", "__torch_function__"]
        )
        own = [
            base for base in kind.__mro__ if issubclass(base, Tensor) and base not in PLAIN_TYPES
        ]
        if any(hook in vars(base) for base in own for hook in hooks):
            return str(kind.__name__)
    return None


def cleaned(call: Call) -> Call:
    """The call with tensors in place of a PackedSequence, lists and the like."""
    if isinstance(call.input, PackedSequence):
        call = _unpacked(call, call.input)
    return _extras.cleaned(call) if has_extras(call) else call


def repacked(input: PackedSequence, output: Tensor, h_n: Tensor) -> tuple[PackedSequence, Tensor]:
    """The results for a packed sequence, from those for its data."""
    _, batch_sizes, order, inverse = input
    h_n = h_n if inverse is None else h_n.index_select(1, inverse)
    return PackedSequence(output, batch_sizes, order, inverse), h_n


def _unpacked(call: Call, packed: PackedSequence) -> Call:
    """The call on a packed sequence's data, with hx in the order of its sorted sequences."""
    if call.lengths is not None or call.resets is not None:
        raise ValueError("a PackedSequence takes neither lengths nor resets")
    data, batch_sizes, order, _ = packed
    hx = call.hx if call.hx is None or order is None else call.hx.index_select(1, order)
    scales = {name: _extras.packed_scale(getattr(call, name), packed, name) for name in SCALES}
    call = call._replace(**scales, input=data, hx=hx, batch_sizes=batch_sizes, batch_first=False)
    if hx is not None or not (is_tracing() or is_compiling() or is_placeholder(batch_sizes)):
        return call
    # A graph needs the batch as a size, and a trace as a tensor, to see where it comes from.
    batch: Any = order.size(0) if order is not None and is_captured() else batch_sizes[0]
    return call._replace(hx=_layouts.zero_state(call, batch))
