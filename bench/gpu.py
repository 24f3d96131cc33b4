"""Times fused_gru.GRU beside nn.GRU on cuDNN, with CUDA events. One layer, and I = H."""

import argparse
import copy
import itertools
import json
import random
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pack_padded_sequence

import fused_gru
from fused_gru import _gpu

FAMILIES = ("step", "block", "grid")


class Row(NamedTuple):
    mode: str
    dtype: str
    layout: str
    hidden: int
    batch: int
    steps: int


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    add("--mode", nargs="+", choices=(modes := ["training", "inference"]), default=modes)
    add("--dtype", nargs="+", choices=(types := ["float32", "float16", "bfloat16"]), default=types)
    add("--layout", nargs="+", choices=(layouts := ["dense", "packed"]), default=layouts)
    add("--hidden", type=int, nargs="+", default=[32, 64, 128, 256, 512, 1024])
    add("--batch", type=int, nargs="+", default=[1, 16, 64, 256])
    add("--steps", type=int, nargs="+", default=[32, 256, 1024])
    add("--strict", action="store_true", help="no TF32, for both contenders")
    add("--families", action="store_true", help="also time each family that fits")
    add("--rounds", type=int, default=3, help="turns for each contender on each row")
    add("--seconds", type=float, default=600, help="start no row after this long")
    add("--output", type=Path, default=Path("results"), help="folder for gpu.json")
    return parser.parse_args()


def _microseconds(call: Callable[[], Any], count: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / count


def measure(row: Row, rounds: int, families: bool) -> dict[str, Any]:
    like: dict[str, Any] = {"device": "cuda", "dtype": getattr(torch, row.dtype)}
    theirs = torch.nn.GRU(row.hidden, row.hidden, **like)
    ours: Any = fused_gru.convert(copy.deepcopy(theirs))
    input: Any = torch.randn(row.steps, row.batch, row.hidden, **like)
    packed, training = row.layout == "packed", row.mode == "training"
    if packed:
        lengths = torch.linspace(row.steps, max(row.steps // 2, 1), row.batch).long()
        input = pack_padded_sequence(input, lengths)
    data = (input.data if packed else input).requires_grad_(training)
    grad = torch.randn_like(data)

    def caller(layer: torch.nn.Module, family: str = "") -> Callable[[], Any]:
        sources = [data, *layer.parameters()]

        def call() -> Any:
            _gpu.kernels.family = family
            output = layer(input)[0].data if packed else layer(input)[0]
            return torch.autograd.grad(output, sources, grad)[0] if training else output

        return call

    def plans(family: str) -> list[str]:
        _gpu.kernels.family = family
        line = fused_gru.explain(ours, input)
        if "kernels; forward" not in line:
            raise SystemExit(f"the kernels would not run: {line}")
        return re.findall(r"ward: (\w+)", line)

    with torch.set_grad_enabled(training):
        calls = {"cudnn": caller(theirs), "ours": caller(ours)}
        calls |= {name: caller(ours, name) for name in FAMILIES if families and name in plans(name)}
        found: dict[str, Any] = {**row._asdict(), "plans": plans("")}
        expected, *results = (call().float() for call in calls.values())
        found["difference"] = max(((r - expected).norm() / expected.norm()).item() for r in results)
        counts = {name: max(1, int(3000 / _microseconds(call, 1))) for name, call in calls.items()}
        turns = [
            {name: _microseconds(call, counts[name]) for name, call in calls.items()}
            for _ in range(rounds)
        ]
    found["microseconds"] = {name: statistics.median(t[name] for t in turns) for name in calls}
    found["speedup"] = found["microseconds"]["cudnn"] / found["microseconds"]["ours"]
    return found


def describe(found: dict[str, Any]) -> str:
    times = "  ".join(f"{name} {value:8.0f} us" for name, value in found["microseconds"].items())
    shape = "{mode:9} {dtype:8} {layout:6} H {hidden:4} B {batch:3} T {steps:4}".format(**found)
    plans = "/".join(found["plans"])
    return (
        f"{shape}  {times}  {found['speedup']:5.2f}x  {plans:11}  differs {found['difference']:.0e}"
    )


def summary(rows: list[dict[str, Any]]) -> list[str]:
    lines = []
    for mode in sorted({row["mode"] for row in rows}, reverse=True):
        own = [row for row in rows if row["mode"] == mode]
        groups = {
            "all": (own, 1),
            "H from 129 to 512": ([row for row in own if 129 <= row["hidden"] <= 512], 2),
            "packed": ([row for row in own if row["layout"] == "packed"], 2),
        }
        for name, (group, target) in groups.items():
            if ratios := [row["speedup"] for row in group]:
                lines.append(
                    f"{mode}, {name}: geometric mean {statistics.geometric_mean(ratios):.2f}x, "
                    f"least {min(ratios):.2f}x, {sum(ratio < target for ratio in ratios)} of "
                    f"{len(ratios)} rows below {target}x"
                )
    return lines


def main() -> None:
    flags = _parse()
    if not torch.cuda.is_available() or _gpu.kernels is None:
        raise SystemExit("this needs a GPU and a build with CUDA")
    if flags.strict:
        torch.backends.cudnn.rnn.fp32_precision = "ieee"  # type: ignore[attr-defined]
    rows = [Row(*values) for values in itertools.product(*map(vars(flags).get, Row._fields))]  # type: ignore[arg-type]
    # Shuffled, so that a run that is cut short is still a fair sample.
    random.Random(0).shuffle(rows)
    deadline = time.monotonic() + flags.seconds
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN "
    machine += f"{torch.backends.cudnn.version()}, TF32 {'off' if flags.strict else 'on'}"
    flags.output.mkdir(parents=True, exist_ok=True)
    timed, found = {}, []
    for row in itertools.takewhile(lambda _: time.monotonic() < deadline, rows):
        timed[row] = measure(row, flags.rounds, flags.families)
        # After every row, so that a failing one loses no others.
        found = [timed[row] for row in sorted(timed)]
        (flags.output / "gpu.json").write_text(json.dumps({"machine": machine, "rows": found}))
    print(*map(describe, found), machine, f"{len(found)} of {len(rows)} rows timed", sep="\n")
    print(*summary(found), sep="\n")
    if not all(row["difference"] < 0.1 for row in found):
        raise SystemExit("some results differ from cuDNN's by more than rounding can explain")


if __name__ == "__main__":
    main()
