"""A standard call on cuDNN, for the shapes on which the CUDA kernels would not clearly be faster.

torch's own layer there has no backward in eval mode and no second derivative, and its output must
not be edited. So its graph is hidden inside our autograd Function, which keeps those promises.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from . import _torch_gru
from ._call import Call
from ._torch_internals import keeps_graph

# Our layers promise to need no flatten_parameters(), and these calls are long beside the copy.
warnings.filterwarnings("ignore", "RNN module weights are not part", module=_torch_gru.__name__)


class Graph:
    """What stands for the kernels' saved tensor.

    The outer Function saves the graph's tensors. Else a checkpoint would compute them twice more.
    """

    def __init__(self, call: Call) -> None:
        given: list[Any] = [call.input, call.hx, *call.weights]
        own: list[Any] = [
            t if t is None else t.detach().requires_grad_(t.requires_grad) for t in given
        ]
        tensors: list[Tensor] = []

        def pack(tensor: Tensor) -> int:
            tensors.append(tensor.detach())
            return len(tensors) - 1

        with torch.enable_grad(), saved_tensors_hooks(pack, tensors.__getitem__):
            self._results = _run(call._replace(input=own[0], hx=own[1], weights=own[2:]), True)
            self._edges = [*map(get_gradient_edge, self._results)]
        self._leaves = [t for t in own if t is not None and t.requires_grad]
        self._tensors = tensors

    def take_results(self) -> list[Tensor]:
        copies = [result.detach().clone() for result in self._results]
        del self._results
        return copies

    def take_tensors(self) -> list[Tensor]:
        taken = self._tensors.copy()
        self._tensors.clear()
        return taken

    def backward(self, tensors: Sequence[Tensor], incoming: Sequence[Any]) -> Sequence[Tensor]:
        """The gradients of the call's tensors that need one."""
        used = [pair for pair in zip(self._edges, incoming, strict=True) if pair[1] is not None]
        edges, grads = zip(*used, strict=True)
        leaves, keep = self._leaves, keeps_graph()
        if not keep:
            self._leaves, self._edges = [], []  # they hold the input's memory
        self._tensors[:] = tensors
        try:
            return torch.autograd.grad(edges, leaves, grads, retain_graph=keep)
        finally:
            self._tensors.clear()


def _run(call: Call, for_backward: bool) -> tuple[Tensor, Tensor]:
    hx, weights = call.hx, [weight.contiguous() for weight in call.weights]
    if not call.bias:
        # cuDNN always reads biases, from behind the matrices. If these are one layer of a flat
        # stack, the next layer lies there. A copy makes torch build a buffer with zeros.
        weights[0] = weights[0].clone()
    hx = None if hx is None else hx.contiguous()
    return _torch_gru.run_layer(
        call._replace(hx=hx, weights=weights, training=for_backward, dropout=0.0)
    )


def forward(call: Call, save: bool, _: None) -> tuple[Any, ...]:
    """As a backend's `forward`, for a call that needs no lowering."""
    if not save:
        return *_run(call, False), None, None
    graph = Graph(call)
    return *graph.take_results(), None, graph
