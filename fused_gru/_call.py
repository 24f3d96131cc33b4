"""The records that carry a call from `forward` to the kernels. csrc/core/call.h has their twins.

T is steps, B batch, I inputs, H hidden units, L layers and D directions. A cell is one layer in one
direction.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor


class Call(NamedTuple):
    """What a call computes. Its tensors have the shapes that the user gave them.

    Exported programs store these fields by name, so a new one needs a default that changes nothing.
    """

    input: Tensor
    hx: Tensor | None
    weights: list[Tensor]  # for each cell, the tensors that `weight_names` lists
    lengths: Tensor | None = None  # (B,)
    resets: Tensor | None = None  # the input's shape without its features
    update_scale: Tensor | None = None  # the input's shape, with 1 or H features
    state_scale: Tensor | None = None  # the same

    # As in nn.GRU.
    bias: bool = True
    bidirectional: bool = False
    batch_first: bool = False
    dropout: float = 0.0
    training: bool = False
    cell: bool = False  # one step, with the shapes of nn.GRUCell

    # The options that torch lacks. Their defaults give torch's GRU.
    reset_after: bool = True
    recurrent_dropout: float = 0.0
    norm: str | None = None
    coupled_gates: bool = False
    residual: bool = False
    zoneout: float = 0.0
    nonlinearity: str = "tanh"

    # Filled in on the way to the kernels.
    batch_sizes: Tensor | None = None  # of a PackedSequence, whose data is then the input
    masks: Tensor | None = None  # recurrent dropout, already scaled, in the shape of hx
    zoneout_seeds: Tensor | None = None  # (L*D,) int64, in training: see _zoneout.py
    mixed_dtypes: bool = False  # whether floating tensors may differ in dtype
    bfloat16_autocast: bool = False  # whether the CPU may round operands to bfloat16


class Results(NamedTuple):
    output: Tensor
    h_n: Tensor | None = None  # a cell's step has none: its output is the next state
    statistics: Tensor | None = None  # (L*D, 2, 3H): batch norm's next running mean and variance
    saved: Tensor | None = None  # for the fused backward


class Gradients(NamedTuple):
    """Those of the results, where None is zero; then room for those of the call that are wanted."""

    output: Tensor | None
    h_n: Tensor | None
    weights: Sequence[Tensor | None]
    input: Tensor | None
    hx: Tensor | None
    update_scale: Tensor | None
    state_scale: Tensor | None


_FIELDS = Call._fields
OPTIONS = {
    name: Call._field_defaults[name]
    for name in _FIELDS[_FIELDS.index("reset_after") : _FIELDS.index("batch_sizes")]
}
# The call's tensors beside its weights: all, those with a gradient, those with a value for each
# step and sequence, and those whose first dimension is L*D.
TENSORS = tuple(
    name for name, kind in Call.__annotations__.items() if kind in (Tensor, Tensor | None)
)
DIFFERENTIABLE = Gradients._fields[3:]
PER_STEP = ("input", "resets", "update_scale", "state_scale")
PER_CELL = ("hx", "masks", "zoneout_seeds")
SCALES = ("update_scale", "state_scale")
_PRECISION = slice(_FIELDS.index("mixed_dtypes"), _FIELDS.index("bfloat16_autocast") + 1)

differentiable = attrgetter(*DIFFERENTIABLE)


def gradients(incoming: Sequence[Tensor | None], room: Sequence[Tensor | None]) -> Gradients:
    """`room` is for those of the DIFFERENTIABLE tensors, and then of the weights."""
    count = len(DIFFERENTIABLE)
    return tuple.__new__(Gradients, (*incoming, room[count:], *room[:count]))


def with_mixed_dtypes(call: Call, input: Tensor, hx: Tensor | None, rounds: bool) -> Call:
    """The call as autocast hands it on, with `rounds` as its `bfloat16_autocast`.

    With `_replace`, a small step would take 15% longer.
    """
    fields = [*call]
    fields[:2], fields[_PRECISION] = (input, hx), (True, rounds)
    return Call._make(fields)


def directions(call: Call) -> int:
    return 2 if call.bidirectional else 1


def has_norm(call: Call, kind: str) -> bool:
    norm = call.norm  # TorchScript cannot compare an optional string
    return norm is not None and norm == kind


def weight_names(bias: bool, norm: str | None) -> list[str]:
    """The names of one cell's tensors, in the order of `Call.weights`."""
    names = ["weight_ih", "weight_hh"]
    if bias:
        names += ["bias_ih", "bias_hh"]
    if norm is not None:
        names.append("gain_hh")
        if norm == "batch":
            names += ["running_mean_hh", "running_var_hh"]
    return names


def weights_per_cell(call: Call) -> int:
    return 2 + 2 * int(call.bias) + int(call.norm is not None) + 2 * int(has_norm(call, "batch"))


def cell_count(call: Call) -> int:
    return len(call.weights) // weights_per_cell(call)


def has_extras(call: Call) -> bool:
    """Whether it has an argument that nn.GRU's `forward` lacks."""
    return not (
        call.lengths is None
        and call.resets is None
        and call.update_scale is None
        and call.state_scale is None
    )


def is_standard(call: Call) -> bool:
    """Whether torch's own GRU computes the same."""
    return (
        call.reset_after
        and call.norm is None
        and call.zoneout == 0
        and call.nonlinearity == "tanh"
        and not has_extras(call)
        and not (call.coupled_gates or call.residual)
        and not (call.training and call.recurrent_dropout > 0)
    )
