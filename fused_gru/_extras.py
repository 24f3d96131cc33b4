"""The arguments that nn.GRU's `forward` lacks, from any form to the one that the routes take."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import _checks, _layouts
from ._call import SCALES, Call


def cleaned(call: Call) -> Call:
    """The call with `lengths` as int64, `resets` as booleans and floating scales.

    All are on the input's device. Shapes are left to the core, or to _checks.py.
    """
    input, lengths, given = call.input, call.lengths, call.resets
    unbatched = input.dim() == 2
    changes: dict[str, Any] = {}
    if lengths is not None and (clean := _as_lengths(lengths, unbatched)) is not lengths:
        changes["lengths"] = lengths = clean
    if given is not None:
        given = _as_tensor(given, "resets")
        resets = given if given.dtype == torch.bool else given.bool()
        if resets is not call.resets:
            changes["resets"] = resets
    for name in SCALES:
        scale = getattr(call, name)
        if scale is not None and (clean := _as_scale(scale, input, name)) is not scale:
            changes[name] = clean
    call = call._replace(**changes) if changes else call
    if given is not None and resets is not given:
        _check_resets(call, given, resets)
    if input.is_cpu and (lengths is None or lengths.is_cpu) and (given is None or given.is_cpu):
        return call
    if lengths is not None:
        _checks.check(call)  # the core cannot read lengths on a GPU
    return call._replace(lengths=_moved(lengths, input), resets=_moved(call.resets, input))


def packed_scale(scale: Any, input: PackedSequence, name: str) -> Any:
    """A scale with the rows of the input's data. It may come as a PackedSequence like the input."""
    if not isinstance(scale, PackedSequence):
        return scale
    for own, other in zip(scale[1:3], input[1:3], strict=True):
        if own is other or not all(t is None or _checks.is_readable(t) for t in (own, other)):
            continue
        # An order that is on a GPU goes unchecked, because comparing it would wait at every call.
        if own is None or other is None or (own.is_cpu and not own.equal(other)):
            raise ValueError(f"{name} must be packed like the input, from the same lengths")
    return scale.data


def _as_lengths(value: Any, unbatched: bool) -> Tensor:
    lengths = _as_tensor(value, "lengths")
    if (dtype := lengths.dtype) != torch.int64:
        inexact = dtype.is_floating_point or dtype.is_complex or dtype == torch.bool
        if inexact and lengths.numel() > 0:
            raise TypeError(f"lengths must be integers, got {dtype}")
        lengths = lengths.long()
    return lengths.reshape(-1) if unbatched else lengths


def _as_scale(value: Any, input: Tensor, name: str) -> Tensor:
    """Masks, and whatever is not a tensor, take the input's dtype and device."""
    if isinstance(value, PackedSequence):
        raise ValueError(f"{name} is a PackedSequence, and the input is not")
    if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
        return value
    return _as_tensor(value, name, input.dtype).to(input.device, input.dtype)


def _check_resets(call: Call, given: Tensor, flags: Tensor) -> None:
    """Values other than 0 and 1 may stand only in the padding."""
    # On a GPU any other value counts as true, because looking would mean waiting at every call.
    if not (given.is_cpu and _checks.is_readable(given)) or given.equal(flags):
        return
    _checks.check(call)
    wrong = _layouts.time_major(call, given != flags)
    if call.lengths is not None:
        wrong &= torch.arange(wrong.size(0), device="cpu").unsqueeze(1) < call.lengths.cpu()
    if wrong.any():
        raise ValueError("resets must hold booleans, or only 0 and 1")


def _as_tensor(value: Any, name: str, dtype: torch.dtype | None = None) -> Tensor:
    try:
        return (
            value if isinstance(value, Tensor) else torch.tensor(value, dtype=dtype, device="cpu")
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or a list of numbers: {error}") from error


def _moved(tensor: Tensor | None, input: Tensor) -> Tensor | None:
    """To the input's device, without waiting for a GPU."""
    if tensor is not None and tensor.is_cpu and input.is_cuda:
        # Pinned memory is read later, when the caller may have refilled it. A clone is unpinned.
        return tensor.clone().to(input.device, non_blocking=True)
    return None if tensor is None else tensor.to(input.device)
