"""What the examples share: flags, the choice of layer, an update, progress, timing and plots."""

import argparse
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import fused_gru

LAYERS: dict[str, Callable[..., nn.RNNBase]] = {
    "fused": fused_gru.GRU,
    "torch": nn.GRU,
    "lstm": nn.LSTM,
}
CELLS = {"fused": fused_gru.GRUCell, "torch": nn.GRUCell}

# The flag for each option of fused_gru.GRU that torch's layers lack.
VARIANTS: dict[str, dict[str, Any]] = {
    "reset_after": {"action": argparse.BooleanOptionalAction, "help": "off: the GRU of Cho 2014"},
    "recurrent_dropout": {"type": float, "metavar": "P", "help": "dropout on the state"},
    "norm": {"choices": ["layer", "batch"], "help": "normalise the recurrent products"},
    "coupled_gates": {"action": "store_true", "help": "one gate for reset and update"},
    "residual": {"action": "store_true", "help": "add each layer's input to its output"},
}


def count(text: str) -> int:
    """The type of a flag that counts something."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def make_parser(description: str, *, variants: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        conflict_handler="resolve",  # an example may widen a shared flag
    )
    add = parser.add_argument
    add("--layer", choices=["fused", "torch"], default="fused", help="whose GRU")
    add("--device", default="cpu", help="a torch device")
    add("--seed", type=int, default=0, help="of the weights and all else that is random")
    add("--output", type=Path, default="results", help="the folder for plots")
    if variants:
        group = parser.add_argument_group("variants, for --layer fused")
        for name, settings in VARIANTS.items():
            group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **settings)
    return parser


def variants(args: argparse.Namespace, layers: Sequence[str]) -> dict[str, Any]:
    """The variant options that were given, as keywords for the constructor of these layers."""
    given = {name: value for name, value in vars(args).items() if name in VARIANTS}
    if given and set(layers) != {"fused"}:
        raise SystemExit(f"only --layer fused takes {', '.join(given)}")
    return given


def update(model: nn.Module, optimizer: torch.optim.Optimizer, loss: Tensor, clip: float) -> float:
    """One step down the gradient, its norm clipped. Returns the loss."""
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    return loss.item()


def progress[Item](items: Iterable[Item], label: str) -> Iterable[Item]:
    """A bar on a terminal, and nothing in a log file."""
    return tqdm(items, desc=label, leave=False, disable=None)


@contextmanager
def wall_time() -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"wall time {time.perf_counter() - start:.1f} s")


@contextmanager
def figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure of this size in inches, saved when the block ends."""
    drawing = Figure(figsize=(width, height), layout="constrained")
    yield drawing
    path.parent.mkdir(parents=True, exist_ok=True)
    drawing.savefig(path)
    print(f"wrote {path}")
