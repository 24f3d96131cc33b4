"""Stream. csrc/python/stream.cpp checks its arguments and runs it."""

import operator
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version

from . import _frozen_calls, _kernels
from ._call import Call
from ._torch_internals import never_a_graph


class Stream:
    """Sequences on their way through a frozen layer, with their state. `layer.stream()` makes one.

    It keeps the weights that the layer had then. One thread at a time may use it. How a signal is
    cut into chunks changes no bit of the output.
    """

    __slots__ = "_arguments", "_native", "_process", "batch"

    def __init__(self, layer: Any, batch: int = 1, threads: int = 1) -> None:
        for name, value in ("batch", batch), ("threads", threads):
            if isinstance(value, bool) or not hasattr(value, "__index__"):
                raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
            if not 1 <= value < 2**31:
                raise ValueError(f"{name} must be positive and below 2**31, got {value}")
        self.batch = operator.index(batch)
        self._open(layer._fused_gru_call(None), layer._fused_gru_scales(), operator.index(threads))

    def _open(self, call: Call, scales: list[Tensor], threads: int) -> None:
        if call.bidirectional:
            raise ValueError("a bidirectional layer cannot stream: it needs the whole sequence")
        self._arguments = call, scales, threads
        weights, most = _frozen_calls.packed(call, scales), torch.get_num_threads()
        self._native = _kernels.cpu.open_stream(call, weights, self.batch, min(threads, most))
        self._process = self._native.process

    @never_a_graph
    def __call__(self, input: Any, out: Any = None) -> Any:
        """Takes the next steps, and returns the last layer's output at each.

        Args:
            input: a tensor or a numpy array: one step as (B, I), or a chunk in the layer's layout.
                A stream of one sequence also takes a step as (I,).
            out: where to write the output. By default it is new, and of the input's kind.
        """
        if getattr(input, "requires_grad", False) and is_grad_enabled():
            raise RuntimeError(_frozen_calls.NO_GRADIENTS)
        if out is not None and isinstance(out, Tensor):
            if out.requires_grad and is_grad_enabled():
                raise RuntimeError("out must not need a gradient")
            out.data_ptr()  # gives a copy-on-write tensor memory of its own
            increment_version(out)
        return self._process(input, out)

    @property
    def state(self) -> Tensor:
        """A copy of the state, as (L, B, H). Assign to this to set it."""
        return self._native.state()

    @state.setter
    def state(self, value: Any) -> None:
        self._native.set_state(value)

    def reset(self, mask: Any = None) -> None:
        """Zeroes the state of all sequences, or of those where `mask`, of shape (B,), is true."""
        if mask is None:
            return self._native.reset([True] * self.batch)
        flags = torch.as_tensor(mask, device="cpu")
        if flags.shape != (self.batch,):
            raise ValueError(f"mask must have shape ({self.batch},), got {tuple(flags.shape)}")
        if flags.dtype != torch.bool and not ((flags == 0) | (flags == 1)).all():
            raise ValueError("mask must hold booleans, or only 0 and 1")
        self._native.reset(flags.bool().tolist())

    def __getstate__(self) -> tuple[Any, ...]:
        call, scales, threads = self._arguments
        return call._asdict(), scales, threads, self.state

    def __setstate__(self, stored: tuple[Any, ...]) -> None:
        fields, scales, threads, state = stored
        self.batch = state.size(1)
        self._open(Call(**fields), scales, threads)
        self.state = state
