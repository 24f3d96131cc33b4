"""Learns the sound of an overdrive circuit, and ships the model to a C program.

A GRU takes one sample at a time. After training it is frozen and written as a header, and
amplifier.c runs it in buffers of 64 samples, as an audio plug-in would.
"""

import argparse
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import common
import fused_gru

RATE = 48_000  # samples in a second
WARM_UP = 64  # samples before the loss counts, while the state finds the circuit's


@dataclass
class Result:
    losses: list[float]  # of each update: the error's energy over the signal's
    difference: float  # the largest, between C and Python
    report: str  # what the C program printed


class Amplifier(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.gru = fused_gru.GRU(1, hidden)
        self.head = nn.Linear(hidden, 1, bias=False)

    def forward(self, samples: Tensor) -> Tensor:
        return self.head(self.gru(samples)[0])


def notes(samples: int, count: int) -> Tensor:
    """Plucked strings of random pitch and loudness, as (samples, count, 1)."""
    seconds, harmonics = torch.arange(samples).view(-1, 1, 1) / RATE, torch.arange(1, 9)
    pitch = 80 * 2 ** (3.5 * torch.rand(count, 1))
    phases = 2 * torch.pi * (pitch * harmonics * seconds + torch.rand(count, 8))
    sizes = torch.rand(count, 1) * torch.rand(count, 8) / harmonics
    return (sizes * phases.sin() * (-harmonics * seconds).exp()).sum(2, keepdim=True)


def circuit(samples: Tensor) -> Tensor:
    """An uneven clipper, whose bias drifts with its output, and a low-pass filter."""
    bias = output = torch.zeros_like(samples[0])
    outputs = []
    for sample in samples:
        clipped = torch.tanh(8 * sample + 0.3 - bias)
        bias = bias + 0.05 * (clipped - bias)
        output = output + 0.3 * (0.5 * clipped - output)
        outputs.append(output)
    return torch.stack(outputs)


def train(model: Amplifier, updates: int) -> list[float]:
    clean = notes(512, 1024)
    driven = circuit(clean)
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    losses = []
    for _ in common.progress(range(updates), "train"):
        chosen = torch.randint(clean.size(1), (16,))
        target = driven[WARM_UP:, chosen]
        loss = (model(clean[:, chosen])[WARM_UP:] - target).square().mean() / target.square().mean()
        losses.append(common.update(model, optimizer, loss, clip=1.0))
        schedule.step()
    return losses


def build(model: Any, folder: Path) -> Path:
    """Writes the frozen model's weights as two headers, and compiles amplifier.c with them."""
    folder.mkdir(parents=True, exist_ok=True)
    model.gru.write_header(folder / "amplifier_gru.h")
    head = ", ".join(f"{value:.8e}f" for value in model.head.weight[0].tolist())
    (folder / "amplifier_head.h").write_text(f"static const float head[] = {{{head}}};\n")
    prefix = fused_gru.cmake_prefix_path
    compiler = [os.environ.get("CC", "cc"), "-O3", f"-I{folder}", f"-I{prefix}/include"]
    linking = [f"-L{prefix}/lib", "-lfused_gru", f"-Wl,-rpath,{prefix}/lib"]
    program = folder / "amplifier"
    subprocess.run(
        [*compiler, Path(__file__).with_suffix(".c"), *linking, "-o", program], check=True
    )
    return program


@common.wall_time()
def main(argv: Sequence[str] | None = None) -> Result:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--hidden", type=common.count, default=32, help="units")
    add("--updates", type=common.count, default=2000, help="batches of training")
    add("--weights", choices=["float32", "float16", "bfloat16", "int8"], default="float32")
    add("--seconds", type=common.count, default=10, help="of audio for the C program")
    add("--seed", type=int, default=0, help="of the weights and the notes")
    add("--output", type=Path, default="results", help="the folder for the headers and the program")
    args = parser.parse_args(argv)

    torch.manual_seed(args.seed)
    model = Amplifier(args.hidden)
    losses = train(model, args.updates)
    print(f"error over signal {losses[0]:.3f} at first, {losses[-1]:.5f} at last")

    frozen = fused_gru.freeze(model, getattr(torch, args.weights))
    program = build(frozen, args.output.resolve())
    signal = notes(RATE // 2, 2 * args.seconds).transpose(0, 1).reshape(-1, 1)
    done = subprocess.run(
        [program], input=signal.numpy().tobytes(), capture_output=True, check=True
    )
    from_c = torch.frombuffer(bytearray(done.stdout), dtype=torch.float32)
    difference = (from_c - frozen(signal).flatten()).abs().max().item()
    print(f"{done.stderr.decode()}C differs from Python by at most {difference:.1e}")
    return Result(losses, difference, done.stderr.decode())


if __name__ == "__main__":
    main()
