"""Batch norm's running statistics in training, which a call both reads and moves.

A step with one live sequence is normalised by the running statistics. When a checkpoint computes a
call again during backward, they have moved since, so that call must get the ones it saw the first
time. Checkpoints restore torch's random state, so a random number identifies the call.
"""

import itertools
import threading
from collections import OrderedDict
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import _layouts, _reference
from ._call import Call, weights_per_cell
from ._torch_internals import are_transforms_active, backward_pass, is_tracing, never_a_graph

# The statistics that recent calls saw, oldest first, up to this many bytes in all. A key is the
# number of a layer's statistics, and the call's random number.
_MAX_BYTES = 32 << 20
_seen: OrderedDict[tuple[int, int], Tensor] = OrderedDict()
_seen_bytes = 0
_guessed: set[tuple[int, int]] = set()  # (layer, backward pass): see _repeated
_lock = threading.Lock()
# An address would not do as that number, because a later layer may get the same one.
_numbers: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
_unused_numbers = itertools.count(step=1 << 40)  # with room for an offset in the storage


def _stacked(statistics: list[Tensor]) -> Tensor:
    """Under autocast on the CPU, torch.stack refuses the other 16-bit dtype."""
    if not torch.is_autocast_enabled("cpu"):
        return torch.stack(statistics)
    with torch.autocast("cpu", enabled=False):
        return torch.stack(statistics)


def _cost(statistics: Tensor) -> int:
    return statistics.nbytes + 1024  # with the tensor's own bookkeeping


def _remember(key: tuple[int, int], statistics: Tensor) -> None:
    global _seen_bytes
    if key in _seen:
        _seen_bytes -= _cost(_seen.pop(key))
    _seen[key] = statistics
    _seen_bytes += _cost(statistics)
    while _seen_bytes > _MAX_BYTES and len(_seen) > 1:
        _seen_bytes -= _cost(_seen.popitem(last=False)[1])
    _guessed.clear()


def _repeated(key: tuple[int, int], backward: int) -> Tensor | None:
    """What the call saw that a backward pass is now repeating."""
    if key in _seen:
        return _seen[key]
    # The random state was not restored. If only one call is repeated, it is the layer's latest.
    layer = key[0]
    if (layer, backward) in _guessed:
        raise RuntimeError(
            "batch norm cannot tell which of this layer's calls is being computed again: "
            "checkpoint them with preserve_rng_state=True"
        )
    _guessed.add((layer, backward))
    return next((_seen[other] for other in reversed(_seen) if other[0] == layer), None)


@never_a_graph
def _as_first_seen(statistics: list[Tensor], _: Tensor) -> Tensor:
    first = statistics[0]
    layer = _numbers.setdefault(first.untyped_storage(), next(_unused_numbers))
    key = layer + int(first.storage_offset()), int(torch.randint(2**62, (), device="cpu"))
    current, backward = _stacked(statistics), backward_pass()
    with _lock:
        if backward is None:
            _remember(key, current.clone())
        elif (seen := _repeated(key, backward)) is not None:
            current.copy_(seen)
    return current


@never_a_graph
def _unless_repeated(following: Tensor, statistics: list[Tensor]) -> Tensor:
    if backward_pass() is None:
        return following.clone()
    return _stacked(statistics).to(following.dtype).view(following.shape)


# Operators, so that a compiled graph makes these choices each time that it runs. The first takes a
# CPU tensor only to show a compiled checkpoint which random state to restore.
_library = torch.library.Library("fused_gru", "FRAGMENT")
_library.define(
    "statistics_as_first_seen(Tensor[] statistics, Tensor on_cpu) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded),
)
_library.define(
    "statistics_unless_repeated(Tensor following, Tensor[] statistics) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
for _name, _kernel, _shape in (
    ("statistics_as_first_seen", _as_first_seen, lambda statistics, _: _stacked(statistics)),
    ("statistics_unless_repeated", _unless_repeated, lambda following, _: following.clone()),
):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fused_gru::{_name}", _shape, lib=_library)


def _places(call: Call) -> list[int]:
    """Of the running statistics among the call's weights."""
    count = weights_per_cell(call)
    return [i for i in range(len(call.weights)) if i % count >= count - 2]


def with_own_statistics(call: Call) -> Call:
    """A training call with copies of its running statistics, which `commit` leaves alone."""
    if not (call.norm == "batch" and call.training):
        return call
    places, weights = _places(call), [*call.weights]
    running = [weights[i].detach() for i in places]
    ragged = call.lengths is not None or call.batch_sizes is not None
    if not (is_tracing() or are_transforms_active()) and (ragged or _layouts.batch_size(call) == 1):
        copies = torch.ops.fused_gru.statistics_as_first_seen(running, torch.empty(0, device="cpu"))
    else:
        copies = _stacked(running)
    for i, copy in zip(places, copies.unbind(), strict=True):
        weights[i] = copy
    return call._replace(weights=weights)


def commit(call: Call, statistics: Tensor) -> None:
    """Moves the running statistics, unless a checkpoint is repeating a call that already has."""
    if is_compiling():
        running = [call.weights[i].detach() for i in _places(call)]
        statistics = torch.ops.fused_gru.statistics_unless_repeated(statistics, running)
    elif backward_pass() is not None:
        return
    _reference.update_statistics(call, statistics)
