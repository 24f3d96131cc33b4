"""The first-use self-check: each CUDA kernel family against _reference.py, on tiny problems."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import nan
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _reference
from ._call import DIFFERENTIABLE, TENSORS, Call, Results, differentiable, gradients, weight_names

STEPS, INPUTS = 10, 5


class Problem(NamedTuple):
    family: str
    batch: int
    hidden: int
    options: Mapping[str, Any] = {}
    scaled: bool = False
    processors: int = 0


# Where rounding moves a value across a kink, a right gradient looks wrong. So none has ReLU, and
# batch norm has enough sequences to stay clear of its variance floor.
PROBLEMS = [
    Problem("step", 3, 24),
    Problem("step", 3, 40, {"reset_after": False, "norm": "layer"}),
    Problem("step", 70, 40, {"norm": "batch", "training": True}),
    Problem("step", 3, 24, {"coupled_gates": True, "zoneout": 0.25}, scaled=True),
    *(Problem("block", 2, hidden) for hidden in (24, 40, 72)),  # one for each compiled width
    Problem("grid", 3, 40),
    Problem("grid", 20, 24, processors=2),  # several tiles to a block
]
# Of the relative error. They tell a wrong kernel from a right one; the tests judge accuracy.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def run(kernels: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Raises RuntimeError if a kernel fails or gives a wrong result."""

    def check_all() -> None:
        for problem in PROBLEMS:
            _check(kernels, problem, device, dtype)

    # A new thread is free of the caller's modes: no_grad, autocast, hooks, fake tensors.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(check_all).result()


def _drawn(problem: Problem, dtype: torch.dtype) -> tuple[Call, list[Tensor]]:
    """A call and the gradients of its results, in float64 with values that `dtype` holds."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1.0, shift: float = 0.0) -> Tensor:
        values = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
        return ((2 * values - 1) * scale + shift).to(dtype).double()

    batch, hidden = problem.batch, problem.hidden
    call = Call(random(STEPS, batch, INPUTS), random(2, batch, hidden), [], **problem.options)
    rows = (2 if call.coupled_gates else 3) * hidden
    columns = {"weight_ih": (INPUTS,), "weight_hh": (hidden,)}
    for name in 2 * weight_names(True, call.norm):
        shift = float(name == "running_var_hh")
        call.weights.append(random(rows, *columns.get(name, ()), scale=0.3, shift=shift))
    call = call._replace(
        bidirectional=True,
        lengths=STEPS - 3 * torch.arange(batch, device="cpu") % STEPS,
        resets=random(STEPS, batch) > 0.7,
        masks=2 * (random(2, batch, hidden) > 0).double(),
    )
    if problem.scaled:
        call = call._replace(
            update_scale=random(STEPS, batch, 1, scale=0.5, shift=0.5),
            state_scale=random(STEPS, batch, hidden, scale=0.5, shift=0.5),
            zoneout_seeds=torch.tensor([3**39, 5**26], device="cpu"),
        )
    return call, [random(STEPS, batch, 2 * hidden), random(2, batch, hidden)]


def _check(kernels: Any, problem: Problem, device: torch.device, dtype: torch.dtype) -> None:
    def moved(tensor: Any) -> Any:
        kind = dtype if tensor is not None and tensor.is_floating_point() else None
        return None if tensor is None else tensor.detach().to(device, kind)

    def blank(like: Any, dtype: torch.dtype = dtype) -> Any:
        return like if like is None else torch.full_like(like, nan, dtype=dtype, device=device)

    call, incoming = _drawn(problem, dtype)
    names = (*DIFFERENTIABLE, *2 * weight_names(True, call.norm))
    pairs = zip((*differentiable(call), *call.weights), names, strict=True)
    sources = [None if name.startswith("running") else tensor for tensor, name in pairs]
    leaves = [source.requires_grad_() for source in sources if source is not None]
    output, h_n, statistics = _reference.run(call)
    expected = [output, h_n, statistics, *torch.autograd.grad((output, h_n), leaves, incoming)]

    tensors = {name: moved(getattr(call, name)) for name in TENSORS}
    call = call._replace(weights=[*map(moved, call.weights)], **tensors)
    sizes, wide = (problem.hidden, 1, True, call.norm), torch.promote_types(dtype, torch.float)
    per_step = problem.batch * kernels.module.saved_per_row(*sizes)
    per_step += kernels.module.saved_per_step(*sizes)
    for tf32 in (False, True)[: 1 + (dtype == torch.float32)]:
        forced = replace(kernels, family=problem.family, processors=problem.processors, tf32=tf32)
        saved = call.input.new_empty(STEPS * per_step, dtype=wide)
        results = Results(blank(output), blank(h_n), blank(statistics, wide), saved)
        grads = [*map(blank, sources)]
        forced.forward(forced.read(call), True, results)
        forced.backward(
            forced.read_backward(call, saved, gradients([*map(moved, incoming)], grads))
        )
        found: list[Any] = [*results[:3], *(grad for grad in grads if grad is not None)]
        for ours, exact in zip(found, expected, strict=True):
            if exact is None:
                continue
            error = ((ours.cpu().double() - exact).norm() / exact.norm()).item()
            if not error <= TOLERANCES[torch.float16 if tf32 else dtype]:
                raise RuntimeError(
                    f"the {problem.family} family has a relative error of {error:.2g}"
                )
