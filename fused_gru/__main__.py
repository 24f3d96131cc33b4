"""`python -m fused_gru`: describes this build, checks it against nn.GRU, and times both."""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import __version__, _gpu, _kernels, convert, explain


class Shape(NamedTuple):
    steps: int
    batch: int
    inputs: int
    hidden: int


SHAPES = [
    Shape(1, 1, 64, 64),
    Shape(500, 1, 8, 32),
    Shape(100, 32, 32, 64),
    Shape(50, 32, 128, 256),
]
SECONDS_PER_FIGURE = 0.3


def gradients(layer: nn.Module, input: Tensor, incoming: Tensor) -> list[Tensor]:
    """A training step: the output, h_n, and the gradients of the input and each weight."""
    input = input.detach().requires_grad_()
    output, h_n = layer(input)
    return [output, h_n, *torch.autograd.grad(output, [input, *layer.parameters()], incoming)]


def infer(layer: nn.Module, input: Tensor) -> list[Tensor]:
    with torch.no_grad():
        return [*layer(input)]


def errors(layer: nn.Module, input: Tensor, incoming: Tensor, exact: list[Tensor]) -> Tensor:
    """The relative L2 error of each result of training and of inference."""
    found = gradients(layer, input, incoming) + infer(layer, input)
    pairs = zip(found, exact + exact[:2], strict=True)
    return torch.stack([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs]).detach()


def median_seconds(calls: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """The calls take turns, so that a busy moment slows them all."""

    def timed(call: Callable[[], object], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / repeats

    repeats = [max(1, int(0.005 / min(timed(call, 1), timed(call, 1)))) for call in calls]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + SECONDS_PER_FIGURE
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append([*map(timed, calls, repeats)])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def compare(shape: Shape, flags: argparse.Namespace) -> bool:
    """Prints one row of the table, and returns whether the results are accurate."""
    torch.manual_seed(0)
    device = flags.device
    theirs = nn.GRU(shape.inputs, shape.hidden, flags.layers, bidirectional=flags.bidirectional)
    ours = convert(copy.deepcopy(theirs)).to(device)
    precise = copy.deepcopy(theirs).to(device, torch.float64)
    theirs.to(device)
    input = torch.randn(shape[:3], device=device)
    incoming = torch.randn(*shape[:2], shape.hidden * (1 + flags.bidirectional), device=device)

    exact = gradients(precise, input.double(), incoming.double())
    found, allowed = (errors(layer, input, incoming, exact) for layer in (ours, theirs))
    accurate = bool((found <= (4 * allowed).clamp(min=2e-6)).all())

    row = "".join(f"{size:>7}" for size in shape)
    row += f"{found.max():>10.1e} {'ok' if accurate else 'WRONG':<5}"
    for calls in (
        [lambda: infer(theirs, input), lambda: infer(ours, input)],
        [lambda: gradients(theirs, input, incoming), lambda: gradients(ours, input, incoming)],
    ):
        before, after = median_seconds(calls, device)
        row += f"{before * 1e3:>10.3f} ->{after * 1e3:>8.3f}{before / after:>6.1f}x"
    print(row, flush=True)
    if flags.shape:
        print(f"\n{explain(ours, input)}")
    return accurate


def cuda_status(device: torch.device) -> str:
    if _gpu.kernels is None:
        return "not built"
    if not torch.cuda.is_available():
        return "built, but torch sees no GPU"
    probe = torch.empty(1, 1, 1, device=device if device.type == "cuda" else "cuda")
    return _gpu.refusal(probe) or f"built, on {torch.cuda.get_device_name(probe.device)}"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def available_device(text: str) -> torch.device:
    names = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if text not in names and f"{text}:0" not in names:
        raise argparse.ArgumentTypeError(f"torch has only {', '.join(names)} here, not {text!r}")
    return torch.device(text)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fused_gru", description=__doc__)
    add = parser.add_argument
    sizes = tuple(name.upper() for name in Shape._fields)
    add("--shape", nargs=4, type=positive, metavar=sizes, help="default: a few common shapes")
    add("--layers", type=positive, default=1)
    add("--bidirectional", action="store_true")
    add("--device", type=available_device, default="cpu", help="cpu (default), cuda or cuda:N")
    add("--threads", type=positive, help="default: torch's")
    flags = parser.parse_args(arguments)
    if flags.threads:
        torch.set_num_threads(flags.threads)

    print(f"fused_gru     {__version__}")
    print(f"torch         {torch.__version__}")
    print(f"CPU kernels   {_kernels.cpu.instruction_set}")
    print(f"threads       {torch.get_num_threads()}")
    print(f"CUDA kernels  {cuda_status(flags.device)}")
    print(f"\nfloat32 on {flags.device}, in ms: nn.GRU -> fused_gru.GRU")
    heading = "".join(f"{name:>7}" for name in Shape._fields)
    print(f"{heading}{'error':>10}{'inference':>34}{'forward + backward':>28}")
    verdicts = [
        compare(shape, flags) for shape in ([Shape(*flags.shape)] if flags.shape else SHAPES)
    ]
    if not all(verdicts):
        print("\nFAILED: some results are less accurate than nn.GRU's.", file=sys.stderr)
        return 1
    print("\nOutputs and gradients match nn.GRU. Errors are relative, against float64.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
