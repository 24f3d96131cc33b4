"""The first-use self-check: each CUDA kernel family against _reference.py, on small problems."""

from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import nan
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

from . import _reference
from ._call import DIFFERENTIABLE, TENSORS, Call, Results, differentiable, gradients, weight_names

INPUTS = 5
NARROW = (torch.float32, torch.float16, torch.bfloat16)
# Of the relative error. They tell a wrong kernel from a right one; the tests judge accuracy.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


class Problem(NamedTuple):
    family: str
    steps: int
    batch: int
    hidden: int
    options: Mapping[str, Any] = {}
    scaled: bool = False
    directions: int = 2
    packed: bool = False  # else it has lengths, resets and masks
    shape: int = -1  # see Kernels
    sequences: int = 0
    dtype: torch.dtype | None = None  # of the weights and the state, if not the input's

    def __str__(self) -> str:
        layout = "packed" if self.packed else "padded"
        return f"T={self.steps}, B={self.batch}, H={self.hidden}, {layout}"


def problems(tile_shapes: list[tuple[str, int, int]], value_bytes: int) -> Iterator[Problem]:
    # Where rounding moves a value across a kink, a right gradient looks wrong. So none has ReLU,
    # and batch norm has enough sequences to stay clear of its variance floor.
    yield Problem("step", 10, 3, 24, packed=True)
    yield Problem("step", 10, 3, 40, {"reset_after": False, "norm": "layer"})
    yield Problem("step", 10, 100, 40, {"norm": "batch", "training": True})
    yield Problem("step", 10, 3, 24, {"coupled_gates": True, "zoneout": 0.25}, scaled=True)
    # Each compiled kernel meets both layouts. Weights and states take each dtype in turn.
    for hidden in 24, 41, 72:
        for i, dtype in enumerate(NARROW):
            yield Problem("block", 10, 3, hidden, packed=i == 1, dtype=dtype)
    for shape, (family, units, sequences) in enumerate(tile_shapes):
        sizes = [units - 3, units // 2 + 1] if family == "tile" else [units + 9, 140]
        if family != "tile":
            # Just too many for the registers, or for half of the largest cluster.
            beyond = 32768 // (units * value_bytes) + 10
            sizes.append(beyond if family == "grid" else min(beyond, 270))
        for i, hidden in enumerate(sizes):
            batch, dtype = sequences + 1 if i == 0 else 2, NARROW[(shape + i) % 3]
            problem = Problem(family, 6 if i < 2 else 2, batch, hidden, packed=i == 1, dtype=dtype)
            problem = problem._replace(shape=shape, sequences=sequences if i == 0 else batch)
            yield problem._replace(directions=2 if i < 2 else 1)


def run(
    kernels: Any, device: torch.device, dtype: torch.dtype, families: Collection[str]
) -> dict[str, str]:
    """Those of the families that fail, each with what went wrong on each of its problems."""
    failures: dict[str, list[str]] = {}

    def check_all() -> None:
        for problem in problems(kernels.module.tile_shapes, dtype.itemsize):
            if problem.family not in families:
                continue
            try:
                faults = [*_faults(kernels, problem, device, dtype)]
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                faults = [str(error)]
            if faults:
                failures.setdefault(problem.family, []).append(f"{', '.join(faults)} ({problem})")

    # A new thread is free of the caller's modes: no_grad, autocast, hooks, fake tensors.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(check_all).result()
    return {family: "; ".join(found) for family, found in failures.items()}


def _drawn(problem: Problem) -> tuple[Call, list[Tensor]]:
    """A call and the gradients of its results, in float64 with values that every dtype holds."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1.0, shift: float = 0.0) -> Tensor:
        values = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
        return ((2 * values - 1) * scale + shift).half().bfloat16().double()

    steps, batch, hidden, count = problem.steps, problem.batch, problem.hidden, problem.directions
    call = Call(random(steps, batch, INPUTS), random(count, batch, hidden), [], **problem.options)
    rows = (2 if call.coupled_gates else 3) * hidden
    columns = {"weight_ih": (INPUTS,), "weight_hh": (hidden,)}
    for name in count * weight_names(True, call.norm):
        shift = float(name == "running_var_hh")
        call.weights.append(random(rows, *columns.get(name, ()), scale=0.3, shift=shift))
    call = call._replace(bidirectional=count == 2)
    lengths = steps - 3 * torch.arange(batch, device="cpu") % steps
    if problem.packed:
        packed = pack_padded_sequence(call.input, lengths.sort(descending=True).values)
        call = call._replace(input=packed.data, batch_sizes=packed.batch_sizes)
    else:
        masks = 2 * (random(count, batch, hidden) > 0).double()
        call = call._replace(lengths=lengths, resets=random(steps, batch) > 0.7, masks=masks)
    if problem.scaled:
        call = call._replace(
            update_scale=random(steps, batch, 1, scale=0.5, shift=0.5),
            state_scale=random(steps, batch, hidden, scale=0.5, shift=0.5),
            zoneout_seeds=torch.tensor([3**39, 5**26], device="cpu"),
        )
    return call, [random(*call.input.shape[:-1], count * hidden), random(count, batch, hidden)]


def _sources(call: Call) -> dict[str, Tensor | None]:
    """The call's tensors in the order of their gradients, with None for those that have none."""
    names = weight_names(True, call.norm)
    names = [*DIFFERENTIABLE, *names, *(f"{name}_reverse" for name in names * call.bidirectional)]
    pairs = zip(names, (*differentiable(call), *call.weights), strict=True)
    return {name: None if name.startswith("running") else tensor for name, tensor in pairs}


def _expected(call: Call, incoming: list[Tensor]) -> dict[str, Tensor]:
    leaves = {name: t.requires_grad_() for name, t in _sources(call).items() if t is not None}
    output, h_n, statistics = _reference.run(call)
    grads = torch.autograd.grad((output, h_n), [*leaves.values()], incoming)
    found = {"output": output, "h_n": h_n, "statistics": statistics, "inference output": output}
    found |= {f"{name}'s gradient": grad for name, grad in zip(leaves, grads, strict=True)}
    return {name: tensor.detach() for name, tensor in found.items() if tensor is not None}


def _computed(kernels: Any, call: Call, incoming: list[Tensor], steps: int) -> dict[str, Any]:
    def blank(like: Any) -> Any:
        return like if like is None else torch.full_like(like, nan)

    wide, hidden = torch.promote_types(call.input.dtype, torch.float), incoming[1].shape[2]
    sizes = hidden, 1, call.bidirectional, call.norm
    size = call.input.shape[:-1].numel() * kernels.module.saved_per_row(*sizes)
    saved = call.input.new_empty(size + steps * kernels.module.saved_per_step(*sizes), dtype=wide)
    statistics = saved.new_full((2, 2, 3 * hidden), nan) if call.norm == "batch" else None
    results = Results(*map(blank, incoming), statistics, saved)  # type: ignore[call-arg]
    inference = Results(*map(blank, results[:3]))
    grads = {f"{name}'s gradient": blank(source) for name, source in _sources(call).items()}
    kernels.forward(kernels.read(call), False, inference)
    kernels.forward(kernels.read(call), True, results)
    kernels.backward(kernels.read_backward(call, saved, gradients(incoming, [*grads.values()])))
    return {**results._asdict(), "inference output": inference.output, **grads}


def _faults(
    kernels: Any, problem: Problem, device: torch.device, dtype: torch.dtype
) -> Iterator[str]:
    """Nothing if the family is right, or if this device cannot run it in this dtype."""
    other = problem.dtype if problem.dtype and dtype in NARROW else dtype

    def moved(tensor: Any, dtype: torch.dtype = other) -> Any:
        if tensor is None or tensor is drawn.batch_sizes:
            return tensor
        return tensor.detach().to(device, dtype if tensor.is_floating_point() else None)

    drawn, incoming = _drawn(problem)
    tensors = {name: moved(getattr(drawn, name)) for name in TENSORS}
    tensors |= {"input": moved(drawn.input, dtype), "weights": [*map(moved, drawn.weights)]}
    call, expected = drawn._replace(mixed_dtypes=True, **tensors), None
    choices = {name: getattr(problem, name) for name in ("family", "shape", "sequences")}
    for tf32 in (False, True)[: 1 + (dtype == torch.float32)]:
        forced = replace(kernels, tf32=tf32, failed={}, **choices)
        if forced.families(forced.read(call)) != {problem.family}:
            continue
        expected = expected or _expected(drawn, incoming)
        before = kernels.module.loops_refused()
        found = _computed(forced, call, [*map(moved, incoming)], problem.steps)
        if kernels.module.loops_refused() > before:
            yield "the device refused its launch"
        for name, exact in expected.items():
            error = ((found[name].cpu().double() - exact).norm() / exact.norm()).item()
            kinds = torch.float16 if tf32 else dtype, found[name].dtype
            if not error <= max(map(TOLERANCES.__getitem__, kinds)):
                yield f"{name} is off by {error:.2g}{' in TF32' * tf32}"
