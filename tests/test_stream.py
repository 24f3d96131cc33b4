"""Streams of frozen layers."""

import copy
import pickle
import threading

import numpy as np
import pytest
import torch
from frozen_cases import FORMATS, frozen_cases, prune_blocks
from hypothesis import given, settings
from hypothesis import strategies as st
from native_calls import plans
from parity import error
from torch import nn
from torch.testing import assert_close

from fused_gru import freeze


@pytest.fixture
def frozen():
    return freeze(nn.GRU(5, 7, 2))


@settings(max_examples=60)
@given(
    frozen_cases(largest=(45, 19, 150, 120)),
    st.sampled_from(FORMATS),
    st.none() | plans,
    st.lists(st.integers(0, 45), max_size=4),
    st.sampled_from([1, 0.3]),
)
def test_chunks_change_no_bit(cpu_backend, case, weights, plan, cuts, density):
    case.options["bidirectional"] = False
    layer = freeze(prune_blocks(case.layer(), density), weights)
    axis, hx = int(layer.batch_first), torch.randn(layer.num_layers, case.batch, case.hidden)
    input = torch.randn(case.steps, case.batch, case.inputs).movedim(0, axis)
    cpu_backend.force_plan(**plan) if plan else cpu_backend.release_plan()
    stream, found = layer.stream(case.batch, threads=2), []
    for way in (
        lambda: stream(input),
        lambda: torch.cat([stream(part) for part in input.tensor_split(sorted(cuts), axis)], axis),
        lambda: torch.stack([stream(frame) for frame in input.unbind(axis)], axis),
    ):
        stream.state = hx
        found.append((way(), stream.state))
        assert_close(found[-1], found[0], rtol=0, atol=0)
    # Another order of sums moves int8's values across levels. A norm amplifies either kind.
    limit = (2e-6 if weights != torch.int8 else 3e-3) * (10 if layer.norm else 1)
    for value, expected in zip(found[0], layer(input, hx), strict=True):
        assert error(value, expected.double()) < limit


@pytest.mark.parametrize("weights", FORMATS, ids=str)
@pytest.mark.parametrize("batch", [1, pytest.param(40, marks=pytest.mark.slow)])  # under qemu
def test_threads_change_no_bit_between_short_and_long_calls(weights, batch):
    layer, input = freeze(nn.GRU(128, 256, 4), weights), torch.randn(300, batch, 128)
    stream = layer.stream(batch, threads=2)
    whole = stream(input)
    stream.reset()
    assert torch.equal(torch.stack([stream(frame) for frame in input]), whole)
    assert error(whole, layer(input)[0].double()) < (3e-3 if weights == torch.int8 else 2e-6)


def test_a_cell_streams():
    cell, input = nn.GRUCell(5, 7), torch.randn(2, 5)
    stream = freeze(cell).stream()
    assert_close(stream(input[0]), cell(input[0]))
    assert_close(stream(input[1:]), cell(input[1:], cell(input[:1])))
    assert stream.state.shape == (1, 1, 7)


def test_reset_and_state(frozen):
    stream, input = frozen.stream(3), torch.randn(4, 3, 5)
    assert not stream.state.any()
    stream(input)
    state = stream.state
    for mask in [True, False, True], torch.tensor([1, 0, 1]), np.array([1.0, 0, 1]):
        stream.state = state.numpy()
        stream.reset(mask)
        assert torch.equal(stream.state, state * torch.tensor([0, 1, 0]).view(3, 1))
    stream.state = torch.full_like(state, torch.nan)
    stream.reset()
    assert_close(stream(input), frozen(input)[0])


def test_numpy_arrays_and_out(frozen):
    stream, input = frozen.stream(3), torch.randn(4, 3, 5)
    expected, array = stream(input), input.numpy()
    read_only = np.frombuffer(b"\0" + array.tobytes(), np.float32, offset=1).reshape(array.shape)
    for given_input in (
        array,
        np.asfortranarray(array),
        array[::-1].copy()[::-1],
        read_only,
        memoryview(array),
    ):
        stream.reset()
        output = stream(given_input)
        assert type(output) is np.ndarray and np.array_equal(output, expected)
    for out in torch.empty(7, 3, 8)[..., ::2].permute(2, 1, 0), np.empty((4, 3, 7), np.float32):
        stream.reset()
        assert stream(input, out=out) is out and np.array_equal(out, expected)


def test_out_may_share_memory():
    stream, signal = freeze(nn.GRU(6, 6)).stream(), torch.randn(201, 1, 6)
    expected = stream(signal[:-1])
    for start in 0, 1:
        own = signal.clone()
        stream.reset()
        assert torch.equal(stream(own[:-1], out=own[start : start + 200]), expected)
    lazy = torch._lazy_clone(expected)
    before = expected.clone()
    stream(signal[:-1], out=lazy)
    assert torch.equal(expected, before) and not torch.equal(lazy, before)
    loss = (lazy * torch.ones(1, requires_grad=True)).sum()
    stream(signal[:-1], out=lazy)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_it_outlives_its_layer_and_can_be_stored(frozen):
    stream, input = frozen.stream(2), torch.randn(6, 2, 5)
    expected = frozen(input)[0][3:]
    stream(input[:3])
    frozen.load_state_dict(nn.GRU(5, 7, 2).state_dict())
    for own in copy.copy(stream), copy.deepcopy(stream), pickle.loads(pickle.dumps(stream)), stream:
        assert_close(own(input[3:]), expected)


@pytest.mark.parametrize(
    ("misuse", "kind", "words"),
    [
        (lambda s: s(torch.ones(3, 5)), ValueError, r"\(2, 5\) or \(steps, 2, 5\), got \(3, 5\)"),
        (lambda s: s(torch.ones(5)), ValueError, "input must have shape"),
        (lambda s: s(torch.ones(())), ValueError, "input must have shape"),
        (lambda s: s(torch.ones(1, 2, 6)), ValueError, "input must have shape"),
        (lambda s: s(torch.ones(1, 1, 2, 5)), TypeError, "3 dimensions"),
        (lambda s: s(np.ones((2, 5))), TypeError, "convert it to float32"),
        (lambda s: s(np.ones((2, 5), ">f4")), TypeError, "byte order"),
        (lambda s: s(torch.ones(2, 5).long()), TypeError, "convert it to float32"),
        (lambda s: s([[1.0] * 5] * 2), TypeError, "input must be a tensor or a numpy array"),
        (lambda s: s(None), TypeError, "input must be a tensor or a numpy array"),
        (lambda s: s(torch.ones(2, 5, device="meta")), RuntimeError, "CPU"),
        (lambda s: s(torch.ones(2, 5, requires_grad=True)), RuntimeError, "no gradients"),
        (lambda s: s(torch.ones(2, 5), out=torch.ones(2, 8)), ValueError, "out must have shape"),
        (lambda s: s(torch.ones(2, 5), torch.ones(7).expand(2, 7)), ValueError, "expanded"),
        (lambda s: s(torch.ones(2, 5), np.broadcast_to(np.float32(1), (2, 7))), ValueError, "read"),
        (lambda s: s.reset([True]), ValueError, "mask must have shape"),
        (lambda s: s.reset([0, 2]), ValueError, "booleans"),
        (lambda s: setattr(s, "state", torch.ones(2, 7)), ValueError, "state must have shape"),
    ],
)
def test_a_bad_call_changes_nothing(frozen, misuse, kind, words):
    stream = frozen.stream(2)
    stream(torch.randn(2, 5))
    before = stream.state
    with pytest.raises(kind, match=words):
        misuse(stream)
    assert torch.equal(stream.state, before)


def test_bad_streams(frozen):
    with pytest.raises(ValueError, match="bidirectional"):
        freeze(nn.GRU(2, 3, bidirectional=True)).stream()
    with pytest.raises(ValueError, match="batch must be positive"):
        frozen.stream(0)
    with pytest.raises(TypeError, match="threads must be an integer"):
        frozen.stream(threads=1.5)


def test_a_second_thread_is_refused():
    stream, errors = freeze(nn.GRU(8, 128)).stream(), []

    def feed():
        try:
            for _ in range(200):
                if not errors:
                    stream(torch.zeros(20_000, 1, 8))
        except RuntimeError as problem:
            errors.append(str(problem))

    threads = [threading.Thread(target=feed) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert "another thread is using this stream" in errors[0]
