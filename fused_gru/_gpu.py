"""The CUDA backend: loads it on first use, and decides whether a device may run it.

`kernels` is a Kernels, or None in a build without CUDA.
"""

import importlib
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from . import _gpu_check
from ._call import Call, is_standard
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


Verdict = dict[str, str]  # the families that have failed the self-check, and how


@cache
def _choices(module: Any, *arguments: Any) -> Any:
    return module.Choices(*arguments)


@dataclass
class Kernels:
    """The extension module as a backend of _kernels.py.

    Each pass runs on its input's device and with torch's settings, so a descriptor here is the
    module's own together with its call.
    """

    module: Any
    # For each device and dtype that has had its self-check.
    failed: dict[tuple[torch.device, torch.dtype], Verdict] = field(default_factory=dict)
    # For the self-check, the tests and tuning.
    family: str = ""  # one of module.families, wherever that fits
    processors: int = 0  # the most multiprocessors that a grid may take
    shape: int = -1  # the only one of module.tile_shapes
    sequences: int = 0  # of a team of blocks
    tf32: bool | None = None  # in place of torch's flags
    takes_all: bool = False  # whether no call goes to cuDNN, as with a `family`

    def read(self, call: Call) -> Any:
        found = self.module.read(call)
        if isinstance(found, str):
            return found
        # The planner avoids the other failed families, but some calls have only this one. If all
        # have failed, perhaps the runtime could not even start.
        failed = self._failed(call)
        if "step" in failed and (
            set(failed) >= set(self.module.default_families)
            or "step" in self.families((call, found))
        ):
            return "the step family failed its self-check"
        return call, found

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

    def why_not(self, descriptor: Any, training: bool) -> str | None:
        """Why a call that the kernels take should go to torch's own GRU, if it should."""
        call, found = descriptor
        if self.family or self.takes_all or not is_standard(call):
            return None
        if call.cell:
            reason = "torch's own cell takes as few launches, from C++"
        else:
            reason = self.module.why_cudnn(found, training, *self._settings(call))
        if not reason or not torch.backends.cudnn.enabled:
            return None
        # Only our kernels promise to repeat bit for bit.
        return None if torch.are_deterministic_algorithms_enabled() else reason

    def families(self, descriptor: Any) -> set[str]:
        """Those that the two passes would run."""
        return set(re.findall(r"ward: (\w+)", self.explain(descriptor, True)))

    def _failed(self, call: Call) -> Verdict:
        return self.failed.get((call.input.device, call.input.dtype), {})

    def _settings(self, call: Call) -> tuple[bool, Any]:
        forced = self.family, self.processors, self.shape, self.sequences
        choices = _choices(self.module, (*self._failed(call),), *forced)
        return allows_tf32(call) if self.tf32 is None else self.tf32, choices

    def _run(self, function: Callable[..., Any], call: Call, *arguments: Any) -> Any:
        index = call.input.get_device()
        if index >= 0 and index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self._run(function, call, *arguments)
        self.module.attach(index)
        self.module.configure(torch.cuda.current_blas_handle(), *self._settings(call))
        try:
            return function(*arguments)
        except RuntimeError as error:
            # DLPack passes the allocator's message on, but not its type.
            if str(error).startswith("CUDA out of memory"):
                raise torch.OutOfMemoryError(*error.args) from None
            raise


kernels: Any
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


def _checked(loaded: Kernels, device: torch.device, dtype: torch.dtype) -> Verdict:
    """Runs the self-check on first use."""
    verdict = loaded.failed.get((device, dtype))
    if verdict is not None:
        return verdict
    if torch.cuda.is_current_stream_capturing():
        return {}  # the check would wait for the device; a later call makes it
    verdict = _gpu_check.run(loaded, device, dtype, loaded.module.default_families)
    loaded.failed[device, dtype] = verdict
    for family, faults in verdict.items():
        _warn_once(
            f"{family} on {device}",
            f"the {family} family failed its self-check on {device} in {dtype}, and is turned off "
            f"there: {faults}",
        )
    return verdict


@constant_in_graphs
def _refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    loaded = sys.modules[__name__].kernels
    if loaded is None:
        _warn_once(
            NOT_BUILT,
            f"{NOT_BUILT}, so CUDA tensors go to torch's own GRU. To get them, install a CUDA "
            "toolkit and run `FUSED_GRU_CUDA=1 pip install .` in the checkout.",
        )
        return NOT_BUILT
    if (device, dtype) not in loaded.failed and not _sees_gpu():
        return "torch sees no NVIDIA GPU"
    if "step" in _checked(loaded, device, dtype):
        return f"the step family failed its self-check on {device} in {dtype}"
    return None


def refusal(input: Tensor) -> str | None:
    """Why the kernels cannot take every call on this CUDA input, or None if they can."""
    return _refusal(input.device, input.dtype)


def kernels_for(input: Tensor) -> Any:
    """The kernels, if they can take some calls on an input that is not on the CPU; else None."""
    if not input.is_cuda or input.dtype not in _gpu_check.TOLERANCES:
        return None
    usable = refusal(input) is None or (kernels and (input.device, input.dtype) in kernels.failed)
    return kernels if usable else None
