"""Batch norm's running statistics in training, which a call both reads and moves.

A step with one live sequence is normalised by the running statistics. When a checkpoint computes a
call again during backward, they have moved since, so that call must get the ones it saw the first
time. Checkpoints restore torch's random state, so a random number identifies the call.
"""

import threading
from collections import OrderedDict

import torch
from torch import Tensor

from . import _layouts, _reference
from ._call import Call, weights_per_cell
from ._torch_internals import are_transforms_active, is_inside_backward, is_tracing, never_a_graph

# The statistics that recent calls saw, oldest first, up to this many bytes in all.
_MAX_BYTES = 32 << 20
_seen: OrderedDict[tuple[int, int], Tensor] = OrderedDict()
_seen_bytes = 0
_lock = threading.Lock()


def _cost(statistics: Tensor) -> int:
    return statistics.nbytes + 1024  # with the tensor's own bookkeeping


@never_a_graph
def _as_first_seen(statistics: list[Tensor]) -> Tensor:
    global _seen_bytes
    key = int(torch.randint(2**62, (), device="cpu")), statistics[0].data_ptr()
    with _lock:
        if is_inside_backward() and key in _seen:
            return _seen[key].clone()
        if key in _seen:
            _seen_bytes -= _cost(_seen.pop(key))
        _seen[key] = current = torch.stack(statistics)
        _seen_bytes += _cost(current)
        while _seen_bytes > _MAX_BYTES and len(_seen) > 1:
            _seen_bytes -= _cost(_seen.popitem(last=False)[1])
        return current.clone()


# An operator, so that a compiled graph makes the choice each time that it runs.
_library = torch.library.Library("fused_gru", "FRAGMENT")
_library.define(
    "statistics_as_first_seen(Tensor[] statistics) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded),
)
_library.impl("statistics_as_first_seen", _as_first_seen, "CompositeExplicitAutograd")
torch.library.register_fake(
    "fused_gru::statistics_as_first_seen", lambda statistics: torch.stack(statistics), lib=_library
)


def with_own_statistics(call: Call) -> Call:
    """A training call with copies of its running statistics, which `commit` leaves alone."""
    if not (call.norm == "batch" and call.training):
        return call
    count, weights = weights_per_cell(call), [*call.weights]
    places = [i for i in range(len(weights)) if i % count >= count - 2]
    running = [weights[i] for i in places]
    ragged = call.lengths is not None or call.batch_sizes is not None
    if (ragged or _layouts.batch_size(call) == 1) and not (is_tracing() or are_transforms_active()):
        copies = torch.ops.fused_gru.statistics_as_first_seen(running)
    else:
        copies = torch.stack(running)
    for i, copy in zip(places, copies.unbind(), strict=True):
        weights[i] = copy
    return call._replace(weights=weights)


def commit(call: Call, statistics: Tensor) -> None:
    """Moves the running statistics, unless a checkpoint is repeating a call that already has."""
    if not is_inside_backward():
        _reference.update_statistics(call, statistics)
