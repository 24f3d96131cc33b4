"""Which of a call's tensors autograd saves, and how the call is put together again in backward.

A small layer's training step would feel this work, so the choice is made once for each kind of
call, as lists of positions.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from ._call import DIFFERENTIABLE, TENSORS, Call, weight_names

Picker = Callable[[Sequence[Any]], tuple[Any, ...]]


def _picker(positions: Sequence[int]) -> Picker:
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda values: (values[positions[0]],) if positions else ()


_CONSTANTS = [name for name in TENSORS if name not in DIFFERENTIABLE]
CONSTANT_COUNT = len(_CONSTANTS)
_OPTIONS = [name for name in Call._fields if name not in (*TENSORS, "weights")]
constants_of = _picker([*map(Call._fields.index, _CONSTANTS)])
options_of = _picker([*map(Call._fields.index, _OPTIONS)])
_as_fields = _picker(
    [*map([*DIFFERENTIABLE, "weights", *_CONSTANTS, *_OPTIONS].index, Call._fields)]
)


def restored(sources: Sequence[Any], constants: Sequence[Any], options: Sequence[Any]) -> Call:
    """`sources` are the call's differentiable tensors, and then its weights."""
    count = len(DIFFERENTIABLE)
    return tuple.__new__(
        Call, _as_fields((*sources[:count], sources[count:], *constants, *options))
    )


class Split(NamedTuple):
    """Parts a call's sources into those that the fused backward reads, and the rest."""

    read: Picker
    unread: Picker
    joined: Picker  # from `unread` and then `read` to the sources


@lru_cache(256)
def split(
    needs: tuple[bool, ...], options: tuple[Any, ...], one_step: bool, reads_all: bool
) -> Split:
    """`needs` says which of the sources want a gradient."""
    given = dict(zip(_OPTIONS, options, strict=True))
    names, first = weight_names(given["bias"], given["norm"]), len(DIFFERENTIABLE)
    per_layer = len(names) * (1 + bool(given["bidirectional"]))
    # In a single step, the gradient goes through weight_hh only on its way to hx.
    recurs = not (one_step and given["reset_after"]) or any(needs[1:first])
    unread = []
    for i in range(first, len(needs)):
        layer, cell = i - (i - first) % per_layer, i - (i - first) % len(names)  # where they start
        owed_here = any(needs[:layer]) or any(needs[cell : cell + len(names)])
        reads = {
            "weight_ih": needs[0] if layer == first else any(needs[:layer]),
            "weight_hh": owed_here and recurs,
            "gain_hh": owed_here,
        }
        if not (reads_all or reads.get(names[i - cell], False)):
            unread.append(i)
    read = [i for i in range(len(needs)) if i not in unread]
    joined = [*map((unread + read).index, range(len(needs)))]
    return Split(_picker(read), _picker(unread), _picker(joined))
