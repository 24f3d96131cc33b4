"""Extreme values and sizes, and running out of memory."""

import gc
import sys

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence
from twins import STACK, assert_same, assert_twins_agree, outcome, pack, randn, twins

import fused_gru

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30, -1e30])
@pytest.mark.parametrize("where", ["input", "hx", "weight_hh_l0", "bias_ih_l1"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_extreme_values_spread_as_in_torch(backend, value, where, dtype):
    data = {"input": torch.randn(4, 3, 3, dtype=dtype), "hx": torch.randn(4, 3, 5, dtype=dtype)}
    found = []
    for layer, device in zip(twins(dtype=dtype, **STACK), (backend.device, "cpu"), strict=True):
        given = {name: tensor.to(device, copy=True) for name, tensor in data.items()}
        (given | layer.to(device).state_dict())[where].view(-1)[11] = value
        results = layer(*(tensor.requires_grad_() for tensor in given.values()))
        total = sum(t.sum() for t in results)
        found.append((results, torch.autograd.grad(total, [*given.values(), *layer.parameters()])))
    torch.testing.assert_close(*found, equal_nan=True, check_device=False)
    assert backend.passes["backward"] == 1


def test_vanishing_gradients_flush_inside_the_kernels_only(kernels):
    ours, theirs = twins(dtype=torch.float32)
    input = torch.randn(600, 2, 3, requires_grad=True)
    found, exact = (torch.autograd.grad(m(input)[1].sum(), input)[0] for m in (ours, theirs))
    tiny = torch.finfo(torch.float32).tiny

    def denormals(tensor):
        return ((tensor != 0) & (tensor.abs() < tiny)).sum()

    assert denormals(found) == 0 < denormals(exact)
    torch.testing.assert_close(found, exact)
    assert kernels.passes["backward"] == 1


def megabytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024


@linux_only
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layers", [1, 2], ids=["results", "scratch"])
def test_running_out_of_memory_raises_and_the_next_call_works(kernels, training, layers):
    import resource

    pair = twins(hidden=64, num_layers=layers, bidirectional=True)
    assert_twins_agree(pair, randn(4, 2, 3))
    # The output takes 2 GB. With two layers it fits, but the first layer's does not.
    huge, limits = randn(1, 1, 3).expand(2048, 1024, 3), resource.getrlimit(resource.RLIMIT_AS)
    room = int(megabytes("VmSize") + (1024 if layers == 1 else 3072)) << 20
    resource.setrlimit(resource.RLIMIT_AS, (room, limits[1]))
    try:
        with torch.set_grad_enabled(training), pytest.raises(RuntimeError, match="memory"):
            pair[0](huge)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert_twins_agree(pair, randn(4, 2, 3))
    assert kernels.passes == {"forward": 2, "backward": 2}


@linux_only
def test_memory_is_steady_over_thousands_of_changing_calls(kernels):
    layer, data = fused_gru.GRU(8, 24, **STACK), torch.randn(24, 12, 8)

    def calls(count):
        for i in range(count):
            input = data[: 1 + i % 23, : 1 + i % 11]
            if i % 3 == 0:
                input = pack(input, [len(input)] * input.shape[1])
            with torch.set_grad_enabled(i % 4 > 0):
                _, h_n = layer(input)
            if i % 4 > 1:
                h_n.sum().backward()
        cycles = gc.collect()  # which also empties Python's free lists
        return megabytes("VmRSS"), sys.getallocatedblocks(), cycles

    while gc.collect():  # finalizers can release more of what earlier tests left
        pass
    gc.disable()  # a cycle through a graph would hold its activations until some later collection
    try:
        before, after = calls(600), calls(3000)
    finally:
        gc.enable()
    assert after[0] - before[0] < 8 and after[1] - before[1] < 500 and after[2] == 0
    assert kernels.passes == {"forward": 3600, "backward": 1800}


@pytest.mark.parametrize("packed", [False, True])
def test_a_million_steps(kernels, packed):
    """The state forgets, so nn.GRU on the last steps alone is the oracle."""
    ours, theirs = twins(inputs=2, hidden=4)
    input = randn(1_000_000, 2, grad=True)
    given = PackedSequence(input, torch.ones(len(input), dtype=torch.int64)) if packed else input
    (h_n,), grads = outcome(ours, given, call=lambda x: ours(x)[1].flatten())
    expected = outcome(theirs, input, call=lambda x: theirs(x[-300:])[1].flatten())
    assert_same(([h_n], grads), expected)
    assert kernels.passes == {"forward": 1, "backward": 1}


def needs_gigabytes(count):
    with open("/proc/meminfo") as info:
        free = next(int(line.split()[1]) for line in info if line.startswith("MemAvailable"))
    if free < count << 20:
        pytest.skip(f"needs {count} GB of free memory")


@pytest.mark.slow
@linux_only
def test_input_and_output_past_2_to_the_31_elements(kernels):
    needs_gigabytes(10)
    layer = fused_gru.GRU(16, 16, dtype=torch.bfloat16)
    few = torch.randn(2**10 + 1, 8, 16, dtype=torch.bfloat16)
    with torch.no_grad():
        output, _ = layer(few.repeat(1, 2**14, 1))
        expected, _ = layer(few)
    assert output.numel() > 2**31
    # Another plan may round the other way.
    for found in output[:, :8], output[:, -8:]:
        torch.testing.assert_close(found, expected)
    assert kernels.passes["forward"] == 2


@pytest.mark.slow
@linux_only
def test_saved_activations_past_2_to_the_31_elements(kernels):
    needs_gigabytes(12)
    (ours, theirs), copies = twins(inputs=1, hidden=16, dtype=torch.float32), 2**13
    few = torch.randn(420, 8, 1, requires_grad=True)
    many = few.detach().repeat(1, copies, 1).requires_grad_()
    kernels.limit_saved_bytes(2**62)
    output, _ = ours(many)
    assert output.grad_fn.saved_tensors[-1].numel() > 2**31
    output.sum().backward()
    theirs(few)[0].sum().backward()
    torch.testing.assert_close(many.grad[:, -8:], few.grad)
    for big, small in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert (big.grad / copies - small.grad).norm() < 1e-3 * small.grad.norm()
    assert kernels.passes == {"forward": 1, "backward": 1}
