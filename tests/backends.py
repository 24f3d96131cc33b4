"""The backends that the kernel tests run on."""

import os
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from fused_gru import _cpu, _kernels

BUILD = Path(os.environ.get("FUSED_GRU_BUILD", Path(__file__).parents[1] / "build"))
sys.path.append(str(BUILD / "test_modules"))

CAPABILITY = torch.backends.cpu.get_cpu_capability()
CPU_BACKENDS = [
    "baseline",
    *(["avx2"] if CAPABILITY in ("AVX2", "AVX512") else []),
    *(["avx512"] if CAPABILITY == "AVX512" else []),
    "wide",
]


def load_test_module(name):
    """Imports a module of tests/native from the build tree."""
    return pytest.importorskip(name, reason=f"{name} is not built; `make test` builds it")


def cpu_module(name):
    if name == "wide":
        return load_test_module("_cpu_wide")
    return getattr(_cpu, name)


class Counted:
    """A backend that counts the passes that it completes, to prove that no fallback ran."""

    def __init__(self, module, device="cpu"):
        self.module = module
        self.device = device
        self.passes = Counter()

    def __getattr__(self, name):
        return getattr(self.module, name)

    def forward(self, *arguments):
        results = self.module.forward(*arguments)
        self.passes["forward"] += 1
        return results

    def backward(self, *arguments):
        self.module.backward(*arguments)
        self.passes["backward"] += 1


def install(module, monkeypatch):
    """Makes `module` the backend of CPU tensors."""
    counted = Counted(module)
    monkeypatch.setattr(_kernels, "cpu", counted)
    return counted
