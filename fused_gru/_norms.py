"""N of the equations, in plain torch. csrc/core/norm.h is its twin. Compiles under TorchScript."""

import torch
from torch import Tensor


def scale_of(variance: Tensor) -> Tensor:
    return torch.rsqrt(variance + 1e-5)


def _is_silent(variance: Tensor) -> Tensor:
    """Values without variance pass no gradient, or each silent step would multiply it."""
    return variance < 1e-10


def layer_norm(gates: Tensor) -> Tensor:
    """Normalises the units of each gate, from (B, gates, H) to (B, gates * H)."""
    centred = gates - gates.mean(2, keepdim=True)
    variance = (centred * centred).mean(2, keepdim=True)
    normalised = centred * scale_of(variance)
    return torch.where(_is_silent(variance), normalised.detach(), normalised).flatten(1)


def batch_norm(
    product: Tensor,  # (B, units), zero where not alive
    alive: Tensor,  # (B, 1)
    running_mean: Tensor,
    running_variance: Tensor,
) -> tuple[Tensor, Tensor]:
    """Normalises each unit over the live sequences. Also returns the mean and variance, stacked.

    Nothing here branches on a value, so a GPU never waits and a graph stays whole.
    """
    count = alive.sum()
    share = alive.to(product.dtype) / count.clamp(min=1)
    # Fewer than two live sequences have no variance.
    has_variance = count >= 2
    mean = torch.where(has_variance, (share * product).sum(0), running_mean)
    centred = product - mean
    measured = (share * centred * centred).sum(0)
    # Without the floor, the norm pulls sequences apart that get the same input. That is chaotic,
    # and the gradient grows with every step.
    variance = torch.where(has_variance, measured.clamp(min=5e-3), running_variance)
    # Equal sequences differ by rounding alone, which must not grow from step to step.
    normalised = (centred * scale_of(variance)).masked_fill(has_variance & _is_silent(measured), 0)
    return normalised, torch.stack([mean, variance]).detach()


def next_statistics(
    running: Tensor,  # (2, units): the mean and the variance
    seen: Tensor,  # (T, 2, units): those of each step
    counts: Tensor,  # (T,): the sequences alive at each step
) -> Tensor:
    """A tenth of the way from the running statistics to the mean of those of the steps."""
    ignored = (counts < 2).view(-1, 1, 1)
    rate = 0.1 / (~ignored).sum().clamp(min=1).to(seen.dtype)
    return running + rate * (seen - running).masked_fill(ignored, 0).sum(0)
