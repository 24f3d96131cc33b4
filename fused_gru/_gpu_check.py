"""The first-use self-check: each CUDA kernel family against _reference.py, on tiny problems."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _reference
from ._call import Call, Gradients, Results

STEPS, INPUTS = 10, 5


class Problem(NamedTuple):
    family: str
    batch: int
    hidden: int
    plain: bool = True  # else with the reset before and layer norm
    processors: int = 0


PROBLEMS = [
    Problem("step", 3, 24),
    Problem("step", 3, 40, plain=False),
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


def _check(kernels: Any, problem: Problem, device: torch.device, dtype: torch.dtype) -> None:
    family, batch, hidden, plain, processors = problem
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1.0) -> Tensor:
        values = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
        return ((2 * values - 1) * scale).to(dtype).double()

    gates, state = 3 * hidden, (2, batch, hidden)
    shapes = [(gates, INPUTS), (gates, hidden), *[(gates,)] * (2 if plain else 3)] * 2
    sources = [random(STEPS, batch, INPUTS), random(*state)]
    sources += [random(*shape, scale=0.3) for shape in shapes]
    incoming = random(STEPS, batch, 2 * hidden), random(*state)
    lengths = STEPS - 3 * torch.arange(batch, device="cpu") % STEPS
    resets, masks = random(STEPS, batch) > 0.7, 2 * (random(*state) > 0).double()

    input, hx, *weights = leaves = [source.clone().requires_grad_() for source in sources]
    call = Call(input, hx, weights, lengths, resets, bidirectional=True, masks=masks)
    call = call if plain else call._replace(reset_after=False, norm="layer")
    results = _reference.run(call)[:2]
    loss = (results[0] * incoming[0]).sum() + (results[1] * incoming[1]).sum()
    expected = [*results, *torch.autograd.grad(loss, leaves)]

    input, hx, *weights, masks, grad_output, grad_h_n = (
        tensor.to(device, dtype) for tensor in (*sources, masks, *incoming)
    )
    call = call._replace(input=input, hx=hx, weights=weights, masks=masks)
    call = call._replace(lengths=lengths.to(device), resets=resets.to(device))
    size = STEPS * batch * kernels.module.saved_per_row(hidden, 1, True, call.norm)
    for tf32 in (False, True)[: 1 + (dtype == torch.float32)]:
        forced = replace(kernels, family=family, processors=processors, tf32=tf32)
        found = [input.new_full(tensor.shape, torch.nan) for tensor in expected]
        saved = input.new_empty(size, dtype=torch.promote_types(dtype, torch.float))
        output, h_n, grad_input, grad_hx, *grad_weights = found
        forced.forward(forced.read(call), True, Results(output, h_n, saved=saved))
        gradients = Gradients(grad_output, grad_h_n, grad_weights, grad_input, grad_hx, None, None)
        forced.backward(forced.read_backward(call, saved, gradients))
        for ours, exact in zip(found, expected, strict=True):
            error = ((ours.cpu().double() - exact).norm() / exact.norm()).item()
            if not error <= TOLERANCES[torch.float16 if tf32 else dtype]:
                raise RuntimeError(f"the {family} family has a relative error of {error:.2g}")
