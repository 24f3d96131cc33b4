"""The CUDA backend as the tests drive it: on the host executor, and on a GPU where there is one."""

import contextlib
import threading
from unittest import mock

import backends
import pytest
import torch

from fused_gru import _gpu, _kernels
from fused_gru._call import differentiable
from fused_gru._operators import new_results

FAMILIES = ["step", "block", "tile", "cluster", "grid"]
# The compiled code's architecture, multiprocessors, a block's shared memory, the largest cluster.
MACHINES = {"H100": (90, 132, 232448, 16), "4090": (80, 128, 101376, 0), "T4": (75, 40, 65536, 0)}
TILE_SHAPES = 10
SCHEDULES = ["forward", "reverse", "random"]
_PATCHING = threading.Lock()
NAMES = ["executor", "gpu"]


class Simulated(_gpu.Kernels):
    """The CUDA route on CPU tensors. Results start as NaN, so an unwritten one shows."""

    def forward(self, descriptor, save, results):
        results = results or new_results(descriptor[0], save)
        self._poison(results)
        return super().forward(descriptor, save, results)

    def read_backward(self, call, saved, gradients):
        self._poison((*differentiable(gradients), *gradients.weights))
        return super().read_backward(call, saved, gradients)

    def _poison(self, results):
        for result in results:
            if result is not None:
                result.data.fill_(torch.nan)

    def _run(self, *arguments):
        with _PATCHING, mock.patch.object(torch.cuda, "current_blas_handle", lambda: 1):
            return super()._run(*arguments)


class Backend(backends.Counted):
    """Counts passes, and shows which family ran them."""

    def __init__(self, kernels, device):
        super().__init__(kernels, device)
        self.kernels = kernels
        self.saved_per_row = kernels.module.saved_per_row
        self.saved_per_step = kernels.module.saved_per_step

    @contextlib.contextmanager
    def only(self, family):
        """Prefers a family, and fails unless that one alone runs."""
        if (
            family == "cluster"
            and self.device == "cuda"
            and torch.cuda.get_device_capability()[0] < 9
        ):
            pytest.skip("clusters need sm_90")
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
    return Simulated(module, takes_all=True)


def install_simulated(monkeypatch, **machine):
    """Makes the executor the backend of CPU tensors, in strict float32."""
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    backend = Backend(simulated(**machine), "cpu")
    monkeypatch.setattr(_kernels, "cpu", backend)
    return backend


def require_gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    if _gpu.kernels is None:
        pytest.skip(_gpu.NOT_BUILT)


def install_gpu(monkeypatch):
    """Counts the passes on the GPU, in strict float32.

    There is no self-check, whose failure would hide what each test has to say.
    """
    require_gpu()
    failed = {}
    for index in range(torch.cuda.device_count()):
        failed |= {(torch.device("cuda", index), dtype): {} for dtype in _kernels.DTYPES}
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    backend = Backend(_gpu.Kernels(_gpu.kernels.module, failed, takes_all=True), "cuda")
    monkeypatch.setattr(_gpu, "kernels", backend)
    return backend


def install(name, monkeypatch):
    return (install_gpu if name == "gpu" else install_simulated)(monkeypatch)
