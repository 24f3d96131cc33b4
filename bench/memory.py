"""Peak memory beyond the input, in floats for each step, sequence and hidden unit."""

import itertools
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import fused_gru

# T, B, I, H and threads. In the second, copies of the weights for each thread would show.
SHAPES = {"long": (20_000, 32, 16, 128, 2), "wide": (10, 256, 1024, 1024, 16)}
SHAPES["states only"] = SHAPES["long"]  # as on a machine whose memory is short


def _resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def _floats(shape: str, fused: bool, training: bool) -> float:
    steps, batch, inputs, hidden, threads = SHAPES[shape]
    torch.set_num_threads(threads)
    fused_gru._kernels.cpu.limit_saved_bytes(0 if shape == "states only" else -1)
    kind = fused_gru.GRU if fused else torch.nn.GRU

    def run(layer: torch.nn.Module, input: torch.Tensor) -> None:
        with torch.set_grad_enabled(training):
            output = layer(input)[0]
            if training:
                output.sum().backward()

    run(kind(16, 128), torch.randn(2, 32, 16))  # loads the libraries
    layer, input = kind(inputs, hidden), torch.randn(steps, batch, inputs, requires_grad=training)
    before = _resident("VmRSS")
    run(layer, input)
    return (_resident("VmHWM") - before) / (4 * steps * batch * hidden)


def measure() -> dict[str, str]:
    """Each in a fresh process, by its resident size."""
    found = {}
    for shape, training, fused in itertools.product(SHAPES, (True, False), (True, False)):
        if shape == "states only" and not (training and fused):
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            floats = pool.submit(_floats, shape, fused, training).result()
        names = shape, "fused_gru" if fused else "nn.GRU", "training" if training else "inference"
        found[", ".join(names)] = f"{floats:.2f} floats"
    return found
