"""Writes the cases that tests/native/driver.cpp runs: `python tests/driver_cases.py FILE [COUNT]`.

The file starts with the number of cases. A case is a line of options, a line with its
plan and its number of tensors, and the tensors. Each has a line (name, dtype, rank, sizes, error
limit) and then bytes: an argument's own, with a limit of 0, or a result's right values in float64.
"""

import random
import sys

import torch
from native_calls import random_call, random_plan
from parity import error_limit

# In the order of Dtype and Norm in csrc/core.
NORMS = [None, "layer", "batch"]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64, torch.bool]
# Steps, batch, inputs and hidden that need blocking, or that have kernels of their own.
SHAPES = [(2, 40, 150, 70), (150, 1, 5, 32), (20, 70, 3, 4), (1, 1, 300, 100), (1, 3, 64, 64)]


def write_case(file, call, plan, forced):
    def line(*fields):
        words = (str(int(field) if isinstance(field, bool) else field) for field in fields)
        file.write(f"{' '.join(words)}\n".encode())

    def array(name, dtype, limit, values):
        line(name, DTYPES.index(dtype), values.dim(), *values.shape, limit)
        file.write(values.contiguous().view(torch.uint8).numpy().tobytes())

    options, input = call.options, call.tensors["input"]
    oracle, exact = call.results(input.dtype), call.results(torch.float64)
    flags = (options[name] for name in ("bias", "bidirectional", "reset_after", "coupled_gates"))
    line(
        *flags, NORMS.index(options["norm"]), options["nonlinearity"] == "relu", options["zoneout"]
    )
    line(forced, *plan.values(), len(call.tensors) + len(exact))
    for name, tensor in call.tensors.items():
        array(name, tensor.dtype, 0, tensor)
    for name, values in exact.items():
        array(name, input.dtype, error_limit(oracle[name], values), values)


def write(path, count=150):
    rng = random.Random(0)
    with open(path, "wb") as file:
        file.write(f"{count}\n".encode())
        for index in range(count):
            shape = rng.randint(1, 6), rng.randint(1, 19), rng.randint(1, 36), rng.randint(3, 52)
            forced = rng.random() < 0.7
            if index < 2 * len(SHAPES):
                shape, forced = SHAPES[index // 2], False
            write_case(file, random_call(rng, *shape), random_plan(rng), forced)


if __name__ == "__main__":
    write(sys.argv[1], *map(int, sys.argv[2:]))
