"""Zoneout's random choices in plain torch, the same as those of csrc/core/zoneout.h.

Each is a hash of a seed, so backward can make them again. The integers hold 32 bits in 64, and no
product overflows. Compiles under TorchScript.
"""

import torch
from torch import Tensor

from ._call import Call, cell_count


def draw_seeds(call: Call) -> Tensor:
    return torch.randint(1 << 62, [cell_count(call)], device=call.input.device)


def _mix(bits: Tensor) -> Tensor:
    bits = bits & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return bits ^ (bits >> 15)


def _spread(count: int, seed: Tensor) -> Tensor:
    return torch.arange(count, device=seed.device) * 0x9E3779B9


def updates(seed: Tensor, probability: float, steps: int, batch: int, hidden: int) -> Tensor:
    """Booleans of shape (T, B, H): false, with this probability, where a unit keeps its state."""
    of_steps = _mix(seed + _spread(steps, seed)).unsqueeze(1)
    keys = _mix(of_steps ^ ((seed >> 32) + _spread(batch, seed))).unsqueeze(2)
    return _mix(keys + _spread(hidden, seed)) >> 8 >= int(probability * (1 << 24) + 0.5)
