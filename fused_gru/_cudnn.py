"""A standard call on cuDNN, for the shapes on which the CUDA kernels would not clearly be faster.

torch's own layer there has no backward in eval mode and no second derivative, and its output must
not be edited. So its graph is hidden inside our autograd Function, which keeps those promises.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from . import _torch_gru
from ._call import Call
from ._torch_internals import keeps_graph

# Our layers promise to need no flatten_parameters(), and these calls are long beside the copy.
warnings.filterwarnings("ignore", "RNN module weights are not part", module=_torch_gru.__name__)


class Graph:
    """What stands for the kernels' saved tensor."""

    def __init__(self, leaves: list[Tensor], results: Sequence[Tensor]) -> None:
        self.leaves, self.results = leaves, [*map(get_gradient_edge, results)]

    def backward(self, incoming: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """The gradients of the call's tensors that need one."""
        used: list[Any] = [p for p in zip(self.results, incoming, strict=True) if p[1] is not None]
        results, grads = zip(*used, strict=True)
        leaves, keep = self.leaves, keeps_graph()
        if not keep:
            self.leaves = []  # they hold the input's memory
        return torch.autograd.grad(results, leaves, grads, retain_graph=keep)


def forward(call: Call, save: bool, _: None) -> tuple[Tensor, Tensor, None, Graph | None]:
    """As a backend's `forward`, for a call that needs no lowering."""
    call = call._replace(training=save, dropout=0.0)
    if not save:
        return *_torch_gru.run_layer(call), None, None
    given: list[Any] = [call.input, call.hx, *call.weights]
    own: list[Any] = [t if t is None else t.detach().requires_grad_(t.requires_grad) for t in given]
    with torch.enable_grad():
        output, h_n = _torch_gru.run_layer(call._replace(input=own[0], hx=own[1], weights=own[2:]))
        graph = Graph([t for t in own if t is not None and t.requires_grad], (output, h_n))
    return output.detach().clone(), h_n.detach().clone(), None, graph
