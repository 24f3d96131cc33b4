"""Which route and kernel a call takes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from . import _dispatch, _frozen_calls, _kernels, _lowering
from ._call import weight_names
from .frozen import FrozenGRU, FrozenGRUCell
from .interception import is_enabled
from .modules import GRU, GRUCell


def _as_ours(module: nn.Module) -> Any:
    """One of our layers with the settings and the present weights of one of torch's."""
    layer = object.__new__(GRU if isinstance(module, nn.GRU) else GRUCell)
    names = getattr(module, "_flat_weights_names", weight_names(True, None))
    vars(layer).update(vars(module) | {name: getattr(module, name) for name in names})
    return layer


def explain(module: nn.Module, input: Tensor | PackedSequence, *args: Any, **kwargs: Any) -> str:
    """One line on the route and kernel that module(input, ...) would take, and why. Runs nothing.

    It starts with the route's name. The plans are those of the first layer.
    """
    if isinstance(module, (FrozenGRU, FrozenGRUCell)):
        call = module._fused_gru_call(input, *args, **kwargs)
        route, _, descriptor = _frozen_calls.choose(call, module._fused_gru_scales())
        kernel = "" if descriptor is None else f": {_kernels.cpu.explain(descriptor, False)}"
        return f"{route.name} route ({route.reason}){kernel}"
    if not isinstance(module, (nn.GRU, nn.GRUCell)):
        kind = f"{type(module).__module__}.{type(module).__name__}"
        raise TypeError(f"explain takes a GRU or a GRUCell, ours or torch's, got {kind}")
    ours = isinstance(module, (GRU, GRUCell))
    layer: Any = module if ours else _as_ours(module)
    route, call, descriptor = _dispatch.choose(layer._fused_gru_call(input, *args, **kwargs))
    if not (ours or is_enabled()):
        return "torch route (the layer is torch's own: see fused_gru.enable and fused_gru.convert)"
    if not ours and descriptor is None:
        return f"torch route ({route.reason})"
    line = f"{route.name} route ({route.reason})"
    if descriptor is None:
        return line
    kernels = _kernels.backend(call.input)
    with torch.no_grad():
        descriptor = _kernels.accepted(kernels.read(_lowering.with_kernel_weights(call)))
    return f"{line}: {kernels.explain(descriptor, route is not _dispatch.NATIVE)}"
