"""Loads the kernels, and calls them."""

import importlib
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from . import cuda
from .options import Form

# What both passes read, in the order that the bindings take it:
# form, input, weights, batch_sizes, lengths, resets, masks. See csrc/arguments.h.
Call = tuple[
    Form, Tensor, tuple[Tensor, ...], Tensor | None, Tensor | None, Tensor | None, Tensor | None
]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _load_cpu_kernels() -> Any:
    capability = torch.backends.cpu.get_cpu_capability()
    name = {"AVX512": "avx512", "AVX2": "avx2"}.get(capability, "baseline")
    try:
        return importlib.import_module(f"._cpu_{name}", __package__)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"fused_gru's kernels are not built in {__file__.rpartition('/')[0]}. In the checkout, "
            "run `pip install -e .` or `make build`. After a plain `pip install .`, import it from "
            "another directory."
        ) from error


cpu = _load_cpu_kernels()


def kernels(input: Tensor) -> Any:
    """The backend for a tensor. Its passes raise ValueError for a call that they cannot take."""
    return cuda.kernels if input.is_cuda else cpu


def forward(call: Call, hx: Tensor | None, saved: Tensor | Literal[True] | None = None) -> Any:
    """The output and h_n; and if `saved` is True, a new tensor of what backward needs.

    A 2-D input that is not packed is a cell's step, which has no h_n.
    """
    return kernels(call[1]).forward(*call, hx, None, None, saved)


def new_gradients(sources: Sequence[Tensor | None], needs: Sequence[bool]) -> list[Tensor | None]:
    pairs = zip(sources, needs, strict=True)
    return [torch.empty_like(source) if need else None for source, need in pairs]  # type: ignore[arg-type]


def backward(
    call: Call,
    hx: Tensor | None,
    saved: Tensor,
    grad_output: Tensor | None,
    grad_h_n: Tensor | None,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of the input, hx and each weight, where `needs` asks for them."""
    grads = new_gradients((call[1], hx, *call[2]), needs)
    kernels(call[1]).backward(*call, saved, grad_output, grad_h_n, *grads[:2], tuple(grads[2:]))
    return grads
