"""Tables and the chart."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .suites import FLOAT_PEERS, NARROW_PEERS, Row

NAMES = {
    "fused": "fused_gru",
    "fused-plain": "plain GRU",
    "loop": "torch loop",
    "torch": "nn.GRU",
    "enabled": "nn.GRU, enabled",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "onednn": "oneDNN",
    "openvino-bfloat16": "OpenVINO bfloat16",
    "torch-int8": "torch int8",
}
CALL_OVERHEAD = 3e-6  # of any call through nn.Module, which a peer called from C++ does not pay


@dataclass
class Result:
    row: Row
    seconds: dict[str, float]
    peak: float  # FLOP/s

    @property
    def fastest_peer(self) -> float:
        return min(seconds for name, seconds in self.seconds.items() if name != "fused")

    def ratios(self) -> dict[str, float]:
        if self.row.way in ("frozen", "c"):
            return self._frozen_ratios()
        ours = self.seconds["fused"]
        if "loop" in self.seconds:
            return {
                "time / plain": ours / self.seconds["fused-plain"],
                "vs loop": self.seconds["loop"] / ours,
            }
        found = {"vs nn.GRU": self.seconds["torch"] / ours}
        if "enabled" in self.seconds:
            found["enabled vs nn.GRU"] = self.seconds["torch"] / self.seconds["enabled"]
        if "fused-plain" in self.seconds:
            found["vs float32"] = self.seconds["fused-plain"] / ours
        if self.row.way == "plain":
            # Twice the fastest peer or 90% of the peak, and never slower than that peer.
            limit = self.row.flops / self.peak
            target = min(max(self.fastest_peer / 2, limit / 0.9), self.fastest_peer)
            found["vs fastest"] = (self.fastest_peer + CALL_OVERHEAD) / ours
            found["of peak"] = limit / ours
            found["time / target"] = ours / (target + CALL_OVERHEAD)
        return found

    def _frozen_ratios(self) -> dict[str, float]:
        """Those with a peer that is missing, or that declined the row, are left out."""
        ours = {
            name.partition("-")[2]: s
            for name, s in self.seconds.items()
            if name.startswith(self.row.way)
        }
        external = [name for name in self.seconds if "/" in name]
        comparisons = {
            "float32 vs fastest": ("float32", ["torch", *FLOAT_PEERS]),
            "float16 vs float32": ("float16", [f"{self.row.way}-float32"]),
            "int8 vs fastest": ("int8", ["torch", *FLOAT_PEERS]),
            "int8 vs narrow": ("int8", NARROW_PEERS),
            "vs external": ("float32" if self.row.density == 1 else "int8", external),
        }
        return {
            title: min(times) / ours[dtype]
            for title, (dtype, peers) in comparisons.items()
            if (times := [self.seconds[name] for name in peers if name in self.seconds])
        }


def markdown(header: Sequence[str], lines: Sequence[Sequence[str]], left: int) -> str:
    """A table whose first `left` columns are text, and the rest numbers."""
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    rule = ["-" * (width - 1) + ("-" if i < left else ":") for i, width in enumerate(widths)]

    def formatted(line: Sequence[str]) -> str:
        cells = enumerate(zip(line, widths, strict=True))
        return (
            "| " + " | ".join(c.ljust(w) if i < left else c.rjust(w) for i, (c, w) in cells) + " |"
        )

    return "\n".join(map(formatted, [header, rule, *lines]))


def _microseconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 1e-5:
        return f"{seconds * 1e6:.2f}"
    return f"{seconds * 1e6:.1f}" if seconds < 1e-4 else f"{seconds * 1e6:,.0f}"


def table(results: Sequence[Result]) -> str:
    """For rows with the same contenders. Times are in microseconds."""
    first = results[0].row
    ratios = [result.ratios() for result in results]
    header = ["Training" if first.training else "Inference", "T, B, I, H"]
    titles = dict.fromkeys(title for found in ratios for title in found)
    header += [*(NAMES.get(name, Path(name).stem) for name in first.contenders), *titles]
    means = {t: statistics.geometric_mean(f[t] for f in ratios if t in f) for t in titles}

    def figures(found: dict[str, float]) -> list[str]:
        return [
            format(found[t], ".0%" if t == "of peak" else ".2f") if t in found else ""
            for t in titles
        ]

    lines = [
        [
            result.row.name
            + ("" if result.row.way in ("plain", "frozen", "c") else f", {result.row.way}"),
            result.row.shape,
            *(_microseconds(result.seconds.get(name)) for name in first.contenders),
            *figures(found),
        ]
        for result, found in zip(results, ratios, strict=True)
    ]
    lines.append(["geometric mean", "", *[""] * len(first.contenders), *figures(means)])
    return markdown(header, lines, left=2)


def chart(suites: dict[str, list[Result]], title: str, path: Path) -> None:
    """Each contender's speed as a multiple of nn.GRU's."""
    from matplotlib.figure import Figure

    colours = {
        "fused": "#d9480f",
        "onednn": "#1971c2",
        "openvino": "#74c0fc",
        "onnxruntime": "#adb5bd",
    }
    figure = Figure(figsize=(10, 3.2 * len(suites)), layout="constrained")
    panels = figure.subplots(len(suites), squeeze=False)[:, 0]
    for axes, (suite, results) in zip(panels, suites.items(), strict=True):
        present = [name for name in colours if name in results[0].seconds]
        width = 0.8 / len(present)
        for i, name in enumerate(present):
            speeds = [result.seconds["torch"] / result.seconds[name] for result in results]
            places = [k + (i + 0.5) * width - 0.4 for k in range(len(results))]
            heights = [speed - 1 for speed in speeds]
            bars = axes.bar(places, heights, width, 1, label=NAMES[name], color=colours[name])
            if name == "fused":
                axes.bar_label(bars, [f"{speed:.1f}" for speed in speeds], fontsize=8)
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_xticks(range(len(results)), [result.row.name for result in results], fontsize=8)
        axes.set(title=suite.capitalize(), ylabel="speed / nn.GRU's")
        axes.margins(y=0.1)
        axes.legend(frameon=False, fontsize=8)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)
