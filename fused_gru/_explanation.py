"""Which route and kernel a call takes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import _dispatch, _frozen_calls, _kernels, _lowering
from .frozen import FrozenGRU, FrozenGRUCell
from .modules import GRU, GRUCell


def explain(
    module: torch.nn.Module, input: Tensor | PackedSequence, *args: Any, **kwargs: Any
) -> str:
    """One line on the route and kernel that module(input, ...) would take, and why. Runs nothing.

    It starts with the route's name. The plans are those of the first layer.
    """
    if isinstance(module, (FrozenGRU, FrozenGRUCell)):
        call = module._fused_gru_call(input, *args, **kwargs)
        route, _, descriptor = _frozen_calls.choose(call, module._fused_gru_scales())
        kernel = "" if descriptor is None else f": {_kernels.cpu.explain(descriptor, False)}"
        return f"{route.name} route ({route.reason}){kernel}"
    if not isinstance(module, (GRU, GRUCell)):
        raise TypeError(
            f"explain takes a fused_gru.GRU or GRUCell, got {type(module).__module__}."
            f"{type(module).__name__}; see fused_gru.convert"
        )
    route, call, descriptor = _dispatch.choose(module._fused_gru_call(input, *args, **kwargs))
    line = f"{route.name} route ({route.reason})"
    if descriptor is None:
        return line
    kernels = _kernels.backend(call.input)
    with torch.no_grad():
        descriptor = _kernels.accepted(kernels.read(_lowering.with_kernel_weights(call)))
    return f"{line}: {kernels.explain(descriptor, route is _dispatch.AUTOGRAD)}"
