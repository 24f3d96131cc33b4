"""The native entry points work or raise, whatever Python passes. CI repeats this under ASan."""

import random
from collections import Counter

import pytest
import torch
from native_calls import PLANS, SHARED, random_call, random_plan
from parity import assert_accurate
from torch._subclasses import FakeTensorMode

from fused_gru._call import Gradients, Results

OWN = {
    "forward": ["hx", "output", "h_n", "statistics", "saved"],
    "backward": ["saved", "grad_output", "grad_h_n", "grad_input", "grad_hx", "grad_weights"],
    "explain": ["training"],
}
EXTREMES = [-(2**63), -(2**31), -1, 0, 1, 2, 255, 2**15 - 1, 2**16 - 1, 2**31 - 1, 2**63 - 1, 2**64]
JUNK = [None, 0, 1.5, "text", [], (), (None,) * 7, object(), torch.Tensor]
MARK = 7  # fills the results beforehand


class Subclass(torch.Tensor):
    pass


def small_call(rng):
    return random_call(rng, *(rng.randint(1, limit) for limit in (5, 11, 20)), rng.randint(3, 37))


def arguments(call, backend):
    """The arguments of all entry points by name, with room for the results."""
    named = dict.fromkeys(SHARED) | call.tensors | {"training": True}
    input, h0, options = named["input"], named["hx"], call.options
    sources = {"output": named["grad_output"], "h_n": h0}
    sources |= {f"grad_{name}": named[name] for name in call.sources()}
    if options["norm"] == "batch":
        sources["statistics"] = h0.new_empty(len(h0), 2, len(named["weights0"]))
    named |= {name: torch.full_like(source, MARK) for name, source in sources.items()}
    sizes = h0.size(2), call.layers, options["bidirectional"], options["norm"]
    size = input.shape[:-1].numel() * backend.saved_per_row(*sizes)
    size += len(named["batch_sizes"] if input.dim() == 2 else input) * backend.saved_per_step(
        *sizes
    )
    dtype = torch.promote_types(input.dtype, torch.float32)
    named["saved"] = torch.full((size,), MARK, dtype=dtype)
    return named, [*sources]


def invoke(backend, entry, call, named):
    """Reads and runs a call. Raises ValueError if the kernels refuse it."""
    record = call.record(named)
    try:
        if entry == "backward":
            grads = {name: named.get(f"grad_{name}") for name in Gradients._fields}
            if "grad_weights" not in named:
                grads["weights"] = [named.get(f"grad_{name}") for name in call.weights]
            descriptor = backend.read_backward(record, named["saved"], Gradients(**grads))
        else:
            descriptor = backend.read(record)
        if isinstance(descriptor, str):
            raise ValueError(descriptor)
        if entry == "forward":
            backend.forward(descriptor, True, Results(*map(named.get, Results._fields)))
        elif entry == "backward":
            backend.backward(descriptor)
        else:
            backend.explain(descriptor, named["training"])
    except RuntimeError as error:
        assert "larger than its storage" in str(error)
        raise ValueError(error) from error


def scattered(tensor, rng):
    """The same values with other strides or alignment, ending where their memory ends."""
    order = rng.sample(range(tensor.dim()), tensor.dim())
    strides, span = [0] * tensor.dim(), rng.choice([1, 1, 2])
    for axis in order if rng.random() < 0.5 else sorted(order, reverse=True):
        strides[axis] = span
        span = span * tensor.size(axis) + rng.choice([0, 0, 3])
    count = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, strides, strict=True))
    offset = rng.choice([0, 0, 1, tensor.itemsize])
    memory = torch.empty(offset + count * tensor.itemsize, dtype=torch.uint8).numpy()
    flat = torch.frombuffer(memory, dtype=tensor.dtype, offset=offset)
    moved = flat.as_strided(tensor.shape, strides)
    moved.unsqueeze(-1).view(torch.uint8).copy_(tensor.unsqueeze(-1).view(torch.uint8))
    return moved


def resized(tensor, rng):
    shape = [*tensor.shape]
    shape[rng.randrange(len(shape))] += rng.choice([-1, 1, 100])
    return tensor.new_ones(shape)


def huge(tensor, rng):
    shape = [*tensor.shape]
    shape[rng.randrange(len(shape))] = 2 ** rng.choice([24, 31, 32, 50])
    return tensor.new_ones(()).expand(shape)


def freed(tensor, rng):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def freed_view(tensor, rng):
    tensor = torch.stack([tensor, tensor])[1]
    tensor.untyped_storage().resize_(0)
    return tensor


def shrunk(tensor, rng):
    tensor = torch.stack([tensor, tensor])[rng.randrange(2)]
    end = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize
    tensor.untyped_storage().resize_(end - 1)
    return tensor


def extreme(tensor, rng):
    values = [torch.nan, torch.inf, -6e4, 0] if tensor.is_floating_point() else EXTREMES[:-1]
    tensor = tensor.clone()
    tensor.view(-1)[rng.randrange(tensor.numel())] = rng.choice(values)
    return tensor


# These leave a tensor that no call may take.
RUINS = [
    resized,
    huge,
    freed,
    freed_view,
    shrunk,
    lambda t, rng: t.to(rng.choice([torch.int32, torch.uint8, torch.complex64])),
    lambda t, rng: t[None, None, None],
    lambda t, rng: t.sum(),
    lambda t, rng: t.to("meta"),
    lambda t, rng: t.to_sparse(),
    lambda t, rng: t.as_subclass(Subclass),
    lambda t, rng: torch._neg_view(t),
    lambda t, rng: torch._efficientzerotensor(t.shape, dtype=t.dtype),
    lambda t, rng: torch._to_functional_tensor(t),
    lambda t, rng: torch._C._functorch._add_batch_dim(t[None], 0, 1),
    lambda t, rng: FakeTensorMode().from_tensor(t),
    lambda t, rng: t.tolist(),
]
# These may leave a valid call, though a strange one.
TWISTS = [
    extreme,
    extreme,
    lambda t, rng: None,
    lambda t, rng: t[:0],
    lambda t, rng: t[0],
    lambda t, rng: t.transpose(0, -1),
    lambda t, rng: t.flatten()[:1].clone().expand(t.shape),
    lambda t, rng: t.to(rng.choice([torch.float16, torch.float32, torch.float64, torch.int64])),
]


@pytest.mark.parametrize("seed", range(3))
def test_any_layout_gives_the_right_results(cpu_backend, seed):
    rng = random.Random(seed)
    for _ in range(25):
        call = small_call(rng)
        named, results = arguments(call, cpu_backend)
        for name in (*call.tensors, *results):
            named[name] = scattered(named[name], rng)
        named |= {name: None for name in results[1:] if rng.random() < 0.2}
        cpu_backend.force_plan(**random_plan(rng))
        for entry in OWN:
            invoke(cpu_backend, entry, call, named)
        ours = {name: named[name].clone() for name in results if named[name] is not None}
        exact = call.results(torch.float64)
        oracle = call.results(named["input"].dtype)
        assert_accurate(ours, oracle, {name: exact[name] for name in ours}, call.options)


@pytest.mark.parametrize("entry", ["forward", "backward"])
def test_a_bad_tensor_is_refused_and_nothing_is_written(cpu_backend, entry):
    rng = random.Random(entry)
    for _ in range(20):
        call = small_call(rng)
        named, results = arguments(call, cpu_backend)
        names = ["input", *call.weights, *SHARED, *OWN[entry]]
        names += [f"grad_{name}" for name in call.sources() if entry == "backward"]
        for ruin in RUINS:
            name = rng.choice([name for name in names if named.get(name) is not None])
            with pytest.raises(ValueError):
                invoke(cpu_backend, entry, call, named | {name: ruin(named[name], rng)})
        assert all((named[name] == MARK).all() for name in (*results, "saved"))


@pytest.mark.parametrize("entry", OWN)
def test_strange_calls_work_or_raise(cpu_backend, entry):
    rng, outcomes = random.Random(entry), Counter()
    for _ in range(40):
        call = small_call(rng)
        named, _ = arguments(call, cpu_backend)
        tensors = [name for name, value in named.items() if torch.is_tensor(value)]
        cpu_backend.force_plan(**random_plan(rng))
        for _ in range(15):
            # The extras are few among the tensors, but only their values steer the loops.
            extras = [name for name in SHARED if name in tensors]
            names = rng.sample(tensors, rng.randint(0, 2)) + extras[: rng.randint(0, 2)]
            changes = {name: rng.choice(TWISTS)(named[name], rng) for name in names}
            flags = {"cell": False, "batch_first": False, "mixed_dtypes": False} | call.options
            flipped = {name: not value for name, value in flags.items() if rng.random() < 0.1}
            changes["options"] = flags | flipped
            if rng.random() < 0.1:
                changes[rng.choice(["weights", *SHARED, *OWN[entry]])] = rng.choice(JUNK)
            try:
                invoke(cpu_backend, entry, call, named | changes)
                outcomes["worked"] += 1
            except (ValueError, TypeError):
                outcomes["raised"] += 1
    assert min(outcomes["worked"], outcomes["raised"]) > 50


def test_any_forced_plan_gives_the_right_results(cpu_backend):
    rng, accepted = random.Random(0), 0
    for _ in range(40):
        plan = random_plan(rng)
        plan |= {name: rng.choice(EXTREMES + JUNK[:4]) for name in rng.sample([*PLANS], 2)}
        try:
            cpu_backend.force_plan(**plan)
        except TypeError:
            continue
        accepted += 1
        call = small_call(rng)
        named, results = arguments(call, cpu_backend)
        for entry in OWN:
            invoke(cpu_backend, entry, call, named)
        oracle, exact = call.results(named["input"].dtype), call.results(torch.float64)
        assert_accurate({name: named[name] for name in results}, oracle, exact, plan)
    assert accepted > 10


def test_the_planner_takes_any_sizes(cpu_backend):
    rng, accepted = random.Random(0), 0
    for _ in range(1500):
        sizes = [rng.choice(EXTREMES[2:9] if rng.random() < 0.95 else EXTREMES) for _ in range(6)]
        flags = rng.random() < 0.5, rng.random() < 0.5
        try:
            plan = cpu_backend.plan(*sizes[:4], *flags, *sizes[4:])
        except (ValueError, TypeError):
            continue
        accepted += 1
        assert 1 <= (1 + plan["split_directions"]) * plan["parts"] * plan["slices"] <= sizes[4]
        assert 1 <= plan["sequences"] <= plan["block_rows"]
    assert accepted > 100


@pytest.mark.parametrize("norm", [None, "layer"])
def test_saved_per_row_does_not_overflow(cpu_backend, norm):
    assert cpu_backend.saved_per_row(2**31 - 1, 2**15 - 1, True, norm) > 5 * 2**46
    for sizes in ((2**31, 1), (1, 2**15), (None, 1), (1.5, 1)):
        with pytest.raises(TypeError):
            cpu_backend.saved_per_row(*sizes, True, norm)
