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

# (rows, k, columns, whether it is a weight's gradient)
PRODUCTS = [
    (48, 64, 192, False),
    (16, 256, 768, False),
    (1, 32, 96, False),
    (1, 256, 384, False),
    (64, 1024, 1536, False),
    (256, 256, 256, True),
    (32, 128, 32, True),
    (512, 256, 1024, True),
]


@functools.cache
def _library() -> ctypes.CDLL:
    """Built for the instruction set that the kernels use."""
    flags = {
        "AVX2": "-mavx2 -mf16c -mfma",
        "AVX-512": "-mavx512f -mavx512vl -mavx512bw -mavx512dq -mavx512bf16 -mfma",
    }
    csrc = native.HERE.parent / "csrc"
    kernels = "gemm/native.cpp", "gemm/in_place.cpp", "gemm/bfloat16.cpp", "simd/rows.cpp"
    sources = native.HERE / "micro.cpp", *(csrc / "cpu" / name for name in kernels)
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
    for rows, k, columns, gradient in PRODUCTS:
        library.prepare_product(rows, k, columns, gradient)
        rate = 2 * rows * k * columns / _seconds(library.run_product)
        name = f"{'gradient ' * gradient}product, {rows} x {k} by {k} x {columns}"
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
