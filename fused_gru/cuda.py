"""The CUDA backend: loads it on first use, and decides whether a device may run it.

`kernels` is a Kernels, or None in a build without CUDA.
"""

import importlib
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_cudnn_enabled, _get_fp32_precision_getter

from . import cuda_check
from .options import Form

NOT_BUILT = "this build has no CUDA kernels"
# Older versions hand cuDNN float16, whatever the autocast dtype is.
GRU_TAKES_AUTOCAST_DTYPE = torch.__version__ >= "2.16.0.dev"


def allows_tf32(form: Form, input: Tensor, batch_sizes: Tensor | None) -> bool:
    """nn.GRU follows cuDNN's flag. nn.GRUCell follows matmul's, and one step may be a cell's."""
    if input.dtype != torch.float32 or _get_fp32_precision_getter("cuda", "rnn") != "tf32":
        return False
    one_step = batch_sizes is None if input.dim() == 2 else input.shape[form.batch_first] == 1
    if one_step or not _get_cudnn_enabled():
        return _get_fp32_precision_getter("cuda", "matmul") == "tf32"
    return True


@dataclass
class Kernels:
    """The extension module's passes, each on its input's device and with torch's settings."""

    module: Any
    # For the self-check, the tests and tuning.
    family: str = ""  # "step", "block" or "grid", wherever that fits
    processors: int = 0  # plan for no more multiprocessors than these
    tf32: bool | None = None  # in place of torch's flags

    def forward(self, *arguments: Any) -> Any:
        return self._call(self.module.forward, arguments)

    def backward(self, *arguments: Any) -> None:
        self._call(self.module.backward, arguments)

    def explain(self, *arguments: Any) -> str:
        return str(self._call(self.module.explain, arguments))

    def _call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        form, input, _, batch_sizes = arguments[:4]
        tf32 = allows_tf32(form, input, batch_sizes) if self.tf32 is None else self.tf32
        index = input.get_device()
        with torch.cuda.device(index):
            self.module.attach(index)
            handle = torch.cuda.current_blas_handle()
            self.module.configure(handle, tf32, self.family, self.processors)
            try:
                return function(*arguments)
            except RuntimeError as error:
                # DLPack passes the allocator's message on, but not its type.
                if str(error).startswith("CUDA out of memory"):
                    raise torch.OutOfMemoryError(*error.args) from None
                raise


kernels: Any
# Why a device cannot run the kernels on a dtype, or None if it has shown that it can.
_verdicts: dict[tuple[torch.device, torch.dtype], str | None] = {}
_warned: set[str] = set()


def __getattr__(name: str) -> Any:
    if name != "kernels":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    global kernels
    try:
        kernels = Kernels(importlib.import_module("._cuda", __package__))
    except ModuleNotFoundError:
        kernels = None
    return kernels


def _warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(f"fused_gru: {message}", stacklevel=2)


def _sees_gpu() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_available()  # ROCm says "cuda" too


def _verdict(device: torch.device, dtype: torch.dtype) -> str | None:
    key = device, dtype
    if key in _verdicts:
        return _verdicts[key]
    loaded = sys.modules[__name__].kernels
    if loaded is None:
        _warn_once(
            NOT_BUILT,
            f"{NOT_BUILT}, so CUDA tensors go to torch's own GRU. To get them, install a CUDA "
            "toolkit and run `FUSED_GRU_CUDA=1 pip install .` in the checkout.",
        )
        return NOT_BUILT
    if not _sees_gpu():
        return "torch sees no NVIDIA GPU"
    if torch.cuda.is_current_stream_capturing():
        return None  # the check would wait for the device; a later call makes it
    try:
        cuda_check.run(loaded, device, dtype)
        _verdicts[key] = None
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        _verdicts[key] = f"the kernels failed their self-check on {device} in {dtype}: {error}"
        _warn_once(str(device), f"{_verdicts[key]}. Such calls go to torch's own GRU.")
    return _verdicts[key]


# What torch.compiler.assume_constant_result does, without a second's import of the compiler.
_verdict._dynamo_marked_constant = True  # type: ignore[attr-defined]


def refusal(input: Tensor) -> str | None:
    """Why the kernels cannot take this CUDA input, or None if they can."""
    return _verdict(input.device, input.dtype)


def takes_as_is(input: Tensor, lengths: Any) -> bool:
    """Whether a call may go to the kernels without the checks and casts of the full route."""
    return (
        lengths is None  # the kernels clamp them, and only the full route can raise
        and _verdicts.get((input.device, input.dtype), "unchecked") is None
        and not torch.is_autocast_enabled("cuda")
    )


def autocast(input: Tensor, hx: Tensor, cell: bool) -> tuple[Tensor, Tensor]:
    """The input and hx as CUDA autocast hands them to torch's own layer.

    The kernels cast the weights themselves.
    """
    if not torch.is_autocast_enabled("cuda"):
        return input, hx
    dtype = torch.get_autocast_dtype("cuda") if cell or GRU_TAKES_AUTOCAST_DTYPE else torch.float16
    input, hx = (
        t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t
        for t in (input, hx)
    )
    return input, hx
