"""Times the time loop of every CUDA plan that fits a shape, beside the planner's estimate.

The times are the kernels' own, from torch's profiler. csrc/cuda/estimates.cpp is fitted to them.
"""

import argparse
import itertools
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import fused_gru
from fused_gru import _gpu

DTYPES = {"tf32": torch.float32, "float32": torch.float32, "float16": torch.float16}
PASSES = ("forward", "backward")
REPEATS = 3


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_plans", description=__doc__)
    add = parser.add_argument
    add("--precision", nargs="+", choices=DTYPES, default=[*DTYPES])
    add("--hidden", type=int, nargs="+", default=[32, 64, 100, 128, 192, 256, 384, 512, 768, 1024])
    add("--batch", type=int, nargs="+", default=[1, 16, 64, 128, 256, 512, 1024, 2048])
    add("--steps", type=int, nargs="+", default=[8, 72])
    add("--output", type=Path, default=Path("results"), help="folder for gpu_plans.json")
    return parser.parse_args()


def _plans(precision: str, hidden: int, batch: int, steps: int) -> Iterator[dict[str, Any]]:
    """Those that fit both passes, with their estimates. The step family launches too much."""
    module = _gpu.kernels.module
    shapes = [(family, shape) for shape, (family, _, _) in enumerate(module.tile_shapes)]
    for family, shape in [("block", -1), *shapes]:
        choices = module.Choices(family=family, shape=shape)
        found = [module.plan(steps, batch, hidden, False, precision, b, choices) for b in (0, 1)]
        if all(plan["family"] == family for plan in found):
            estimates = {
                name: plan["microseconds"] for name, plan in zip(PASSES, found, strict=True)
            }
            yield {"family": family, "shape": shape, "estimated": estimates}


def measure(precision: str, hidden: int, batches: list[int], lengths: list[int]) -> list[Any]:
    kernels, rows = _gpu.kernels, []
    kernels.tf32 = precision == "tf32"
    layer = fused_gru.GRU(8, hidden, device="cuda", dtype=DTYPES[precision])
    layer(layer.weight_ih_l0.new_zeros(2, 1, 8))  # the self-check
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for batch, steps in itertools.product(batches, lengths):
            input = torch.randn(steps, batch, 8, device="cuda", dtype=DTYPES[precision])
            grad = torch.randn(steps, batch, hidden, device="cuda", dtype=DTYPES[precision])
            sizes = {"precision": precision, "hidden": hidden, "batch": batch, "steps": steps}
            for plan in _plans(precision, hidden, batch, steps):
                kernels.family, kernels.shape = plan["family"], plan["shape"]
                rows.append(sizes | plan)
                for _ in range(REPEATS):
                    torch.cuda._sleep(1)  # marks the start of a call among the kernels
                    torch.autograd.grad(layer(input)[0], layer.weight_hh_l0, grad)
        torch.cuda.synchronize()
    calls: list[dict[str, float]] = []
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        if "spin_kernel" in event.name():
            calls.append(dict.fromkeys(PASSES, 0.0))
        for name in PASSES:
            if f"_{name}<" in event.name():
                calls[-1][name] += event.duration_ns() / 1000
    for row, repeats in zip(rows, itertools.batched(calls, REPEATS), strict=True):
        row["measured"] = {name: min(call[name] for call in repeats) for name in PASSES}
    return rows


def summary(rows: list[dict[str, Any]]) -> Iterator[str]:
    for family, name in itertools.product(_gpu.kernels.module.families, PASSES):
        own = [row for row in rows if row["family"] == family]
        if ratios := [row["measured"][name] / row["estimated"][name] for row in own]:
            low, *_, high = statistics.quantiles(ratios, n=20)
            yield f"{family} {name}: 90% of times are {low:.2f} to {high:.2f} of their estimates"


def main() -> None:
    flags = _parse()
    rows = []
    for precision, hidden in itertools.product(flags.precision, flags.hidden):
        rows += measure(precision, hidden, flags.batch, flags.steps)
    flags.output.mkdir(parents=True, exist_ok=True)
    found = {"machine": torch.cuda.get_device_name(), "rows": rows}
    (flags.output / "gpu_plans.json").write_text(json.dumps(found))
    print(found["machine"], *summary(rows), sep="\n")


if __name__ == "__main__":
    main()
