"""The FMA peak, and microbenchmarks: caches, tiles, activations and the overhead of a call."""

import ctypes
import functools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import fused_gru

from . import native
from .runtimes import Run, repeating
from .timing import samples

# (kind, rows, k, columns). A gradient product is that of a weight.
PRODUCTS = [
    ("", 48, 64, 192),
    ("", 16, 256, 768),
    ("", 1, 32, 96),
    ("", 1, 256, 384),
    ("", 64, 1024, 1536),
    ("gradient ", 256, 256, 256),
    ("gradient ", 32, 128, 32),
    ("gradient ", 512, 256, 1024),
    ("int8 ", 16, 512, 32),
    ("int8 ", 1, 384, 64),
]


@functools.cache
def _library() -> ctypes.CDLL:
    """Built for the instruction set that the kernels use."""
    flags = {
        "AVX2": "-mavx2 -mf16c -mfma",
        "AVX-512": "-mavx512f -mavx512vl -mavx512bw -mavx512dq -mavx512bf16 -mfma",
    }
    csrc = native.HERE.parent / "csrc"
    sources = [native.HERE / "micro.cpp", csrc / "core/platform.cpp", csrc / "cpu/simd/rows.cpp"]
    sources += [
        csrc / f"cpu/gemm/{name}.cpp" for name in ("native", "in_place", "bfloat16", "int8")
    ]
    target = flags.get(fused_gru._kernels.cpu.instruction_set, "").split()
    target += [f"-I{csrc}", "-DFUSED_GRU_ISA=micro", "-fvisibility-inlines-hidden"]
    library = native.load(*sources, *target)
    library.peak.restype = ctypes.c_double
    return library


def peak(threads: int) -> float:
    """FLOP/s with all threads at work: the best of a few tries."""
    library, rates = _library(), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(8):
            start = time.perf_counter()
            flops = sum(pool.map(library.peak, [3000] * threads))
            rates.append(flops / (time.perf_counter() - start))
    return max(rates)


class _Allocating(torch.nn.Module):
    def forward(self, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.empty_like(like), torch.empty_like(like)


def _seconds(run: Run) -> float:
    return statistics.median(samples(run, 0.2))


def measure() -> dict[str, str]:
    """All on one thread."""
    library, limit = _library(), peak(1)
    found = {"FMA peak of one core": f"{limit / 1e9:.0f} GFLOP/s"}
    for size in (384, 1536):  # KB: a core's share of the weights in `single` and in `stream-256`
        seconds = _seconds(lambda calls, size=size: library.run_reads(calls, size * 256))  # type: ignore[misc]
        found[f"reading {size} KB again and again"] = f"{size * 1024 / seconds / 1e9:.0f} GB/s"
    for kind, rows, k, columns in PRODUCTS:
        library.prepare_product(rows, k, columns, kind == "gradient ", kind == "int8 ")
        rate = 2 * rows * k * columns / _seconds(library.run_product)
        name = f"{kind}product, {rows} x {k} by {k} x {columns}"
        found[name] = f"{rate / 1e9:.0f} GFLOP/s, {rate / limit:.0%} of peak"
    for tanh, name in enumerate(("sigmoid", "tanh")):
        seconds = _seconds(lambda calls, tanh=tanh: library.run_activation(calls, tanh))  # type: ignore[misc]
        found[name] = f"{seconds / 2048 * 1e9:.2f} ns a value"

    input, hx = torch.zeros(1, 1, 1), torch.zeros(1, 1, 1)
    with torch.no_grad():
        calls = {
            "nn.Identity": repeating(torch.nn.Identity(), input),
            "a module that only allocates two results": repeating(_Allocating(), hx),
            "GRU(1, 1)": repeating(fused_gru.GRU(1, 1), input, hx),
            "GRUCell(1, 1)": repeating(fused_gru.GRUCell(1, 1), input[0], hx[0]),
        }
        found |= {f"call of {name}": f"{_seconds(run) * 1e6:.2f} us" for name, run in calls.items()}
    return found
