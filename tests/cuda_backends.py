"""The CUDA backend as the tests drive it: on the host executor, and on a GPU where there is one."""

import contextlib
from unittest import mock

import backends
import pytest
import torch

from fused_gru import cuda, native, routes

FAMILIES = ["step", "block", "grid"]
# The architecture of the compiled code, multiprocessors, and shared memory for a block.
MACHINES = {"H100": (80, 132, 232448), "T4": (75, 40, 65536)}
SCHEDULES = ["forward", "reverse", "random"]
NAMES = ["executor", "gpu"]


class PoisonedAllocations(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result.fill_(torch.nan) if function.__name__.startswith("new_empty") else result


class Simulated(cuda.Kernels):
    """The CUDA route on CPU tensors. Results start as NaN, so an unwritten one shows."""

    def forward(self, *arguments):
        self._poison(filter(torch.is_tensor, arguments[8:]))
        with PoisonedAllocations():
            return super().forward(*arguments)

    def backward(self, *arguments):
        self._poison((*arguments[10:12], *arguments[12]))
        super().backward(*arguments)

    def _poison(self, results):
        for result in results:
            if result is not None:
                result.data.fill_(torch.nan)

    def _call(self, function, arguments):
        with mock.patch.object(torch.cuda, "current_blas_handle", lambda: 1):
            return super()._call(function, arguments)


class Backend(backends.Counted):
    """Counts passes, and shows which family ran them."""

    def __init__(self, kernels, device):
        super().__init__(kernels, device)
        self.kernels = kernels
        self.saved_per_row = kernels.module.saved_per_row

    @contextlib.contextmanager
    def only(self, family):
        """Prefers a family, and fails unless that one alone runs."""
        before = [self._loops(name) for name in FAMILIES]
        with mock.patch.object(self.kernels, "family", family):
            yield self
        ran = [n for n, count in zip(FAMILIES, before, strict=True) if self._loops(n) > count]
        assert ran == [family]

    def _loops(self, family):
        return self.kernels.module.loops_run(family)


def simulated(machine="H100", schedule="random", resident_blocks=None):
    module = backends.load_test_module("_cuda_simulated")
    limits = MACHINES[machine]
    module.simulate(*limits, resident_blocks or limits[1], SCHEDULES.index(schedule))
    return Simulated(module)


def install_simulated(monkeypatch, **machine):
    """Makes the executor the backend of CPU tensors, in strict float32."""
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    backend = Backend(simulated(**machine), "cpu")
    monkeypatch.setattr(native, "cpu", backend)
    return backend


def require_gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    if cuda.kernels is None:
        pytest.skip(cuda.NOT_BUILT)


def install_gpu(monkeypatch):
    """Counts the passes on the GPU, in strict float32."""
    require_gpu()
    for index in range(min(torch.cuda.device_count(), 2)):
        for dtype in routes.KERNEL_DTYPES:
            assert cuda.refusal(torch.empty(0, dtype=dtype, device=f"cuda:{index}")) is None
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    backend = Backend(cuda.Kernels(cuda.kernels.module), "cuda")
    monkeypatch.setattr(cuda, "kernels", backend)
    return backend


def install(name, monkeypatch):
    return (install_gpu if name == "gpu" else install_simulated)(monkeypatch)
