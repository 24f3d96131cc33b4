"""Released CPU buffers are used again, within a bound, and never while something owns them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fused_gru

MB = 1 << 20


def saved_of(output):
    return output.grad_fn.saved_tensors[-1]


@pytest.fixture
def layer(kernels):
    fused_gru.empty_cache()
    return fused_gru.GRU(4, 32)


def test_a_released_buffer_is_used_again_and_an_owned_one_is_not(layer):
    input = torch.randn(100, 16, 4)
    first, second = layer(input)[0], layer(input)[0]
    address = saved_of(first).data_ptr()
    assert saved_of(second).data_ptr() != address
    first.sum().backward()
    assert saved_of(layer(input)[0]).data_ptr() == address


def test_a_view_keeps_its_buffer_through_later_calls_and_empty_cache(layer):
    view = saved_of(layer(torch.randn(100, 16, 4))[0])[5:]
    before = view.clone()
    layer(torch.randn(100, 16, 4))[0].sum().backward()
    fused_gru.empty_cache()
    layer(torch.randn(100, 16, 4))
    assert torch.equal(view, before)


def test_empty_cache_frees_all(layer):
    layer(torch.randn(100, 16, 4))
    assert fused_gru.empty_cache() >= 100 * 16 * 32 * 5 * 4
    assert fused_gru.empty_cache() == 0


def test_no_more_than_the_bound_is_kept(layer):
    input = torch.zeros(1000, 100, 4)  # each call saves 61 MB
    outputs = [layer(input)[0] for _ in range(5)]
    del outputs
    assert 200 * MB < fused_gru.empty_cache() <= 256 * MB


def test_growing_lengths_leave_no_trail(layer):
    for steps in range(100, 1001, 100):
        layer(torch.zeros(steps, 16, 4))
    assert fused_gru.empty_cache() < 1.1 * 1000 * 16 * 32 * 5 * 4


def test_frozen_weights_take_nothing_from_the_cache(layer):
    layer(torch.zeros(50, 16, 4))  # saves 500 KB
    waiting = fused_gru.empty_cache()
    layer(torch.zeros(50, 16, 4))
    frozen = fused_gru.freeze(fused_gru.GRU(100, 128))  # packs 350 KB
    with torch.no_grad():
        frozen(torch.zeros(1, 1, 100))
    assert fused_gru.empty_cache() == waiting


def test_results_can_be_resized(layer):
    input = torch.randn(1000, 16, 4, requires_grad=True)
    output = layer(input)[0]
    grads = torch.autograd.grad(output.sum(), [input, *layer.parameters()])
    assert all(tensor.untyped_storage().resizable() for tensor in (output, *grads))


def test_threads_never_share_a_buffer(layer):
    def gradient(input):
        return torch.autograd.grad(layer(input)[0].square().sum(), layer.weight_hh_l0)[0]

    inputs = [torch.randn(30 + i % 5, 16, 4) for i in range(40)]
    with ThreadPoolExecutor(4) as pool:
        together = [*pool.map(gradient, inputs)]
    assert all(map(torch.equal, together, map(gradient, inputs)))


LOOP = """
import resource, torch, fused_gru
layer, input = fused_gru.GRU(64, 64, 2, bidirectional=True), torch.randn(200, 40, 64)
faults = []
for _ in range(16):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.autograd.grad(layer(input)[0].sum(), [*layer.parameters()])
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print(sorted(faults)[len(faults) // 2])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's page faults")
def test_a_steady_training_loop_has_no_page_faults():
    """A step saves 45 MB, which malloc would map anew each time."""
    assert int(subprocess.check_output([sys.executable, "-c", LOOP])) < 5
