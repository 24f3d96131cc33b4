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

from . import _gpu_check
from ._call import Call
from ._torch_internals import constant_in_graphs

NOT_BUILT = "this build has no CUDA kernels"


def allows_tf32(call: Call) -> bool:
    """nn.GRU follows cuDNN's flag. nn.GRUCell follows matmul's, and one step may be a cell's."""
    input, backends = call.input, torch.backends
    if input.dtype != torch.float32 or backends.cudnn.rnn.fp32_precision != "tf32":  # type: ignore[attr-defined]
        return False
    steps = input.shape[call.batch_first and input.dim() == 3]
    if call.cell or (call.batch_sizes is None and steps == 1) or not backends.cudnn.enabled:
        return bool(backends.cuda.matmul.fp32_precision == "tf32")
    return True


@dataclass
class Kernels:
    """The extension module as a backend of _kernels.py.

    Each pass runs on its input's device and with torch's settings, so a descriptor here is the
    module's own together with its call.
    """

    module: Any
    # For the self-check, the tests and tuning.
    family: str = ""  # "step", "block" or "grid", wherever that fits
    processors: int = 0  # plan for no more multiprocessors than these
    tf32: bool | None = None  # in place of torch's flags

    def read(self, call: Call) -> Any:
        found = self.module.read(call)
        return found if isinstance(found, str) else (call, found)

    def read_backward(self, call: Call, *arguments: Any) -> Any:
        found = self.module.read_backward(call, *arguments)
        return found if isinstance(found, str) else (call, found)

    def empty_like_each(self, *arguments: Any) -> Any:
        return self.module.empty_like_each(*arguments)

    def forward(self, descriptor: Any, *arguments: Any) -> Any:
        return self._run(self.module.forward, *descriptor, *arguments)

    def backward(self, descriptor: Any) -> None:
        self._run(self.module.backward, *descriptor)

    def explain(self, descriptor: Any, training: bool) -> str:
        return str(self._run(self.module.explain, *descriptor, training))

    def _run(self, function: Callable[..., Any], call: Call, *arguments: Any) -> Any:
        tf32 = allows_tf32(call) if self.tf32 is None else self.tf32
        index = call.input.get_device()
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


@constant_in_graphs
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
        _gpu_check.run(loaded, device, dtype)
        _verdicts[key] = None
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        _verdicts[key] = f"the kernels failed their self-check on {device} in {dtype}: {error}"
        _warn_once(str(device), f"{_verdicts[key]}. Such calls go to torch's own GRU.")
    return _verdicts[key]


def refusal(input: Tensor) -> str | None:
    """Why the kernels cannot take this CUDA input, or None if they can."""
    return _verdict(input.device, input.dtype)


def kernels_for(input: Tensor) -> Any:
    """The kernels, if they can take an input that is not on the CPU; else None."""
    return kernels if input.is_cuda and refusal(input) is None else None
