import backends
import cuda_backends
import pytest
import torch
from hypothesis import HealthCheck, settings
from parity import by_reference

from fused_gru import _kernels

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def pytest_collectstart():
    # Before each module, since importing torch's test helpers loads a profile of theirs.
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def kernels(monkeypatch):
    """The CPU backend that users get, counting its passes."""
    counted = backends.install(_kernels.cpu, monkeypatch)
    yield counted
    counted.limit_saved_bytes(-1)


@pytest.fixture(params=["kernels", "reference"])
def route(request, kernels):
    """Runs a test on the kernels, and on _reference.py, which is their oracle elsewhere."""
    if request.param == "reference":
        with by_reference():
            yield
    else:
        yield
    assert bool(kernels.passes) == (request.param == "kernels")


@pytest.fixture(params=backends.CPU_BACKENDS)
def cpu_backend(request, monkeypatch):
    """Each instruction set in turn."""
    module = backends.cpu_module(request.param)
    yield backends.install(module, monkeypatch)
    module.release_plan()
    module.limit_saved_bytes(-1)


@pytest.fixture(params=cuda_backends.NAMES)
def cuda_backend(request, monkeypatch):
    """The CUDA kernels on the host executor, and on a GPU."""
    return cuda_backends.install(request.param, monkeypatch)


@pytest.fixture(params=[*backends.CPU_BACKENDS, *cuda_backends.NAMES])
def backend(request, monkeypatch):
    """Each backend in turn. Tensors for it go on `backend.device`."""
    if request.param in cuda_backends.NAMES:
        return cuda_backends.install(request.param, monkeypatch)
    return backends.install(backends.cpu_module(request.param), monkeypatch)
