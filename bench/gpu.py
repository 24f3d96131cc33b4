"""Times fused_gru.GRU beside nn.GRU on cuDNN, with CUDA events. I = H in every row."""

import argparse
import contextlib
import copy
import functools
import itertools
import json
import math
import random
import re
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

import fused_gru
from fused_gru import _gpu

# The table is every combination of these.
TABLE: dict[str, list[Any]] = {
    "mode": ["training", "inference"],
    "dtype": ["float32", "float16", "bfloat16"],
    "layout": ["dense", "packed"],
    "hidden": [32, 64, 128, 256, 512, 1024],
    "batch": [1, 16, 64, 256, 1024],
    "steps": [1, 32, 256, 1024],
}
# Each of these is timed on a few shapes (hidden, batch, steps), in float32 on dense input.
FEATURES = ("3 layers", "2 directions", "batch_first", "autocast", "cell")
FEATURE_SHAPES = [(64, 256, 100), (256, 32, 200), (512, 64, 50)]
TURN_MICROSECONDS = 2000


class Row(NamedTuple):
    mode: str
    dtype: str
    layout: str
    hidden: int
    batch: int
    steps: int
    feature: str = ""


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    for name, values in TABLE.items():
        choices = values if isinstance(values[0], str) else None
        add(f"--{name}", type=type(values[0]), nargs="+", choices=choices, default=values)
    add("--sweep", type=int, default=0, metavar="ROWS", help="random shapes in place of the table")
    add("--seed", type=int, default=0, help="of the sweep")
    add("--strict", action="store_true", help="no TF32, for both contenders")
    add("--families", action="store_true", help="also time each family that fits")
    add("--rounds", type=int, default=3, help="turns for each contender on each row")
    add("--seconds", type=float, default=600, help="start no row after this long")
    add("--output", type=Path, default=Path("results"), help="folder for gpu.json")
    return parser.parse_args()


def _rows(flags: argparse.Namespace) -> list[Row]:
    """Shuffled, so that a run that is cut short is still a fair sample."""
    draw = random.Random(flags.seed)

    def size(least: int, most: int) -> int:
        return round(least * math.pow(most / least, draw.random()))

    def drawn() -> Row:
        mode, dtype, layout = map(draw.choice, (flags.mode, flags.dtype, flags.layout))
        return Row(mode, dtype, layout, size(8, 1200), size(1, 2000), size(2, 500))

    if flags.sweep:
        return [drawn() for _ in range(flags.sweep)]
    rows = [Row(*values) for values in itertools.product(*(getattr(flags, n) for n in TABLE))]
    for mode, feature, shape in itertools.product(flags.mode, FEATURES, FEATURE_SHAPES):
        hidden, batch, steps = shape
        steps = 1 if feature == "cell" else steps
        rows.append(Row(mode, "float32", "dense", hidden, batch, steps, feature))
    draw.shuffle(rows)
    return rows


@functools.cache
def _layers(hidden: int, dtype: str, feature: str) -> tuple[Any, Any]:
    """torch's and ours, with the same weights."""
    options: dict[str, Any] = {"device": "cuda", "dtype": getattr(torch, dtype)}
    if feature == "cell":
        theirs: Any = torch.nn.GRUCell(hidden, hidden, **options)
    else:
        options["num_layers"] = 3 if feature == "3 layers" else 1
        options["bidirectional"] = feature == "2 directions"
        theirs = torch.nn.GRU(hidden, hidden, batch_first=feature == "batch_first", **options)
    # Like any layer that is moved to the GPU, it then has its weights in one buffer.
    return theirs, fused_gru.convert(copy.deepcopy(theirs)).cuda()


def _input(row: Row) -> tuple[Any, torch.Tensor]:
    """The argument of the layers, and its tensor. Packed lengths fall evenly from T to T / 2."""
    leading: tuple[int, ...] = (row.steps, row.batch)
    if row.layout == "packed":
        lengths = torch.linspace(row.steps, max(row.steps // 2, 1), row.batch).long()
        batch_sizes = row.batch - lengths.bincount().cumsum(0)[:-1]
        leading = (int(lengths.sum()),)
    leading = {"batch_first": leading[::-1], "cell": leading[1:]}.get(row.feature, leading)
    data = torch.randn(*leading, row.hidden, device="cuda", dtype=getattr(torch, row.dtype))
    data.requires_grad_(row.mode == "training")
    return PackedSequence(data, batch_sizes) if row.layout == "packed" else data, data


def _microseconds(call: Callable[[], Any], count: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / count


def measure(row: Row, rounds: int, families: bool) -> dict[str, Any]:
    theirs, ours = _layers(row.hidden, row.dtype, row.feature)
    input, data = _input(row)
    training = row.mode == "training"

    def output_of(layer: Any) -> Any:
        output = layer(input) if row.feature == "cell" else layer(input)[0]
        return output.data if row.layout == "packed" else output

    def caller(layer: torch.nn.Module, family: str = "") -> Callable[[], Any]:
        sources = [data, *layer.parameters()]

        def call() -> Any:
            _gpu.kernels.family = family
            output = output_of(layer)
            return torch.autograd.grad(output, sources, grad)[0] if training else output

        return call

    def plans(family: str) -> list[str]:
        """The families of the passes, or else the route."""
        _gpu.kernels.family = family
        line = fused_gru.explain(ours, input)
        return re.findall(r"(?:for|back)ward: (\w+)", line) or line.split()[:1]

    mixed = torch.autocast("cuda") if row.feature == "autocast" else contextlib.nullcontext()
    with torch.set_grad_enabled(training), mixed:
        grad = torch.randn_like(output_of(theirs)) if training else data
        calls = {"cudnn": caller(theirs), "ours": caller(ours)}
        forced = _gpu.kernels.module.families if families else []
        calls |= {name: caller(ours, name) for name in forced if name in plans(name)}
        found: dict[str, Any] = {**row._asdict(), "plans": plans("")}
        expected = calls["cudnn"]().float()
        differences = [torch.dist(call(), expected) for call in [*calls.values()][1:]]
        found["difference"] = (torch.stack(differences).max() / expected.norm()).item()
        del expected
        counts = {n: int(TURN_MICROSECONDS / _microseconds(c, 1)) + 1 for n, c in calls.items()}
        turns = [
            {name: _microseconds(call, counts[name]) for name, call in calls.items()}
            for _ in range(rounds)
        ]
    found["microseconds"] = {name: min(turn[name] for turn in turns) for name in calls}
    found["speedup"] = found["microseconds"]["cudnn"] / found["microseconds"]["ours"]
    return found


def describe(found: dict[str, Any]) -> str:
    shape = "{mode:9} {dtype:8} {layout:6} H {hidden:4} B {batch:4} T {steps:4}".format(**found)
    times = "  ".join(f"{name} {value:7.0f} us" for name, value in found["microseconds"].items())
    notes = ["/".join(found["plans"]), f"differs {found['difference']:.0e}", found["feature"]]
    if found["dtype"] == "bfloat16":
        notes += ["(cuDNN repacks its weights)"]
    return f"{shape}  {times}  {found['speedup']:5.2f}x  {'  '.join(notes)}"


def summary(rows: list[dict[str, Any]]) -> list[str]:
    groups: dict[str, tuple[Callable[[dict[str, Any]], bool], int]] = {
        "all": (lambda row: True, 1),
        "float32": (lambda row: row["dtype"] == "float32", 1),
        "float16": (lambda row: row["dtype"] == "float16", 1),
        "bfloat16": (lambda row: row["dtype"] == "bfloat16", 1),
        "one step": (lambda row: row["steps"] == 1, 1),
        "more steps": (lambda row: row["steps"] > 1, 1),
        "H from 129 to 512": (lambda row: 129 <= row["hidden"] <= 512, 2),
        "packed": (lambda row: row["layout"] == "packed", 2),
        "features": (lambda row: bool(row["feature"]), 1),
    }
    lines = []
    for mode, (name, (belongs, target)) in itertools.product(TABLE["mode"], groups.items()):
        if ratios := [row["speedup"] for row in rows if row["mode"] == mode and belongs(row)]:
            lines.append(
                f"{mode}, {name}: geometric mean {statistics.geometric_mean(ratios):.2f}x, "
                f"least {min(ratios):.2f}x, {sum(ratio < target for ratio in ratios)} of "
                f"{len(ratios)} rows below {target}x"
            )
    if any(row["dtype"] == "bfloat16" for row in rows):
        lines.append("In bfloat16 torch does not flatten nn.GRU's weights: each call repacks them.")
    return lines


def main() -> None:
    flags = _parse()
    if not torch.cuda.is_available() or _gpu.kernels is None:
        raise SystemExit("this needs a GPU and a build with CUDA")
    if flags.strict:
        torch.backends.cudnn.rnn.fp32_precision = "ieee"  # type: ignore[attr-defined]
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
    rows, deadline = _rows(flags), time.monotonic() + flags.seconds
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN "
    machine += f"{torch.backends.cudnn.version()}, TF32 {'off' if flags.strict else 'on'}"
    timed, failures = {}, []
    for row in itertools.takewhile(lambda _: time.monotonic() < deadline, rows):
        try:
            timed[row] = measure(row, flags.rounds, flags.families)
        except RuntimeError as error:
            failures.append(f"{row} failed: {str(error).splitlines()[0]}")
    found = [timed[row] for row in sorted(timed)]
    failures += [f"wrong: {describe(row)}" for row in found if not row["difference"] < 0.1]
    flags.output.mkdir(parents=True, exist_ok=True)
    (flags.output / "gpu.json").write_text(json.dumps({"machine": machine, "rows": found}))
    print(*map(describe, found), machine, f"{len(found)} of {len(rows)} rows timed", sep="\n")
    print(*summary(found), sep="\n")
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
