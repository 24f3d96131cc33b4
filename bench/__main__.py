"""Benchmarks fused_gru beside its peers, and writes tables, JSON and a chart."""

import argparse
import contextlib
import importlib.util
import json
import re
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from . import report
from .suites import FLOAT_PEERS, NARROW_PEERS, Row, against_peers, rows_of
from .timing import Contenders

TIMED = (
    "training",
    "inference",
    "ways",
    "enabled",
    "narrow",
    "variants",
    "sweep",
    "frozen",
    "frozen-sweep",
    "c",
)
SUITES = (*TIMED, "memory", "micro")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help=f"of {', '.join(SUITES)} (default: training inference)")
    add("--only", default="", help="only rows whose name or way matches this pattern")
    add("--shape", type=int, nargs=4, metavar=("T", "B", "I", "H"), help="time this shape instead")
    add("--without", nargs="+", default=[], choices=(*FLOAT_PEERS, *NARROW_PEERS))
    add("--peer", nargs="+", default=[], type=Path, help="for the suite c: see bench/c_library.cpp")
    add("--threads", type=int, help="default: torch's")
    add("--rounds", type=int, default=5, help="turns for each contender on each row")
    add("--seconds", type=float, default=0.1, help="of timing in each turn")
    add("--count", type=int, default=200, help="shapes in the sweep")
    add("--seed", type=int, default=0, help="of the sweep")
    add("--output", type=Path, default=Path("results"), help="folder for JSON and the chart")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    arguments.suites = arguments.suites or TIMED[:2]
    return arguments


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _rows(suite: str, arguments: argparse.Namespace) -> list[Row]:
    rows = rows_of(suite, arguments.count, arguments.seed)
    if arguments.shape and suite in TIMED[:2]:
        rows = [against_peers(Row("custom", *arguments.shape), suite == "training")]
    external = [str(path.resolve()) for path in arguments.peer if suite == "c"]
    return [
        replace(
            row, contenders=(*(c for c in row.contenders if c not in arguments.without), *external)
        )
        for row in rows
        if re.search(arguments.only, f"{row.name} {row.way}")
    ]


def main() -> None:
    # Not at the top: each contender's process imports this module, and most must not load torch.
    import torch

    import fused_gru

    from . import memory, micro

    arguments = _parse()
    threads = arguments.threads or torch.get_num_threads()
    peak = micro.peak(threads)
    machine = (
        f"{fused_gru._kernels.cpu.instruction_set}, {threads} threads, torch {torch.__version__}, "
        f"FMA peak {peak / 1e9:.0f} GFLOP/s"
    )
    print(f"{machine}. Times in microseconds.")
    record: dict[str, Any] = {"machine": machine}
    charted = {}
    with contextlib.closing(Contenders(threads, _progress)) as contenders:
        for suite in arguments.suites:
            if suite not in TIMED:
                _progress(suite)
                record[suite] = (memory if suite == "memory" else micro).measure()
                print(
                    "\n"
                    + report.markdown([suite.capitalize(), "Measured"], [*record[suite].items()], 2)
                )
                continue
            rows, results = _rows(suite, arguments), []
            for i, row in enumerate(rows):
                _progress(f"{suite} {i + 1}/{len(rows)}: {row.name} ({row.shape}), {row.way}")
                seconds = contenders.time(row, arguments.rounds, arguments.seconds)
                results.append(report.Result(row, seconds, peak))
            for training in (True, False):
                if group := [result for result in results if result.row.training == training]:
                    print("\n" + report.table(group), flush=True)
            record[suite] = [asdict(result) | result.ratios() for result in results]
            if results and suite in TIMED[:2]:
                charted[suite] = results
        record["missing"] = contenders.missing

    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "bench.json").write_text(json.dumps(record, indent=1))
    if charted and importlib.util.find_spec("matplotlib"):
        report.chart(charted, machine, arguments.output / "bench.png")
    elif charted:
        _progress("no chart: matplotlib is missing")
    _progress(f"results are in {arguments.output}/")


if __name__ == "__main__":
    main()
