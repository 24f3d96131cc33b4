"""The GRU without a module."""

from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import torch.fx
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import _dispatch
from ._call import Call, weight_names
from ._options import check_options

__all__ = ["Weights", "gru"]


class Weights(NamedTuple):
    """One direction of one layer, named and shaped as in `fused_gru.GRU`."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    gain_hh: Tensor | None = None
    running_mean_hh: Tensor | None = None
    running_var_hh: Tensor | None = None


_FIELDS = Weights._fields


def _flattened(weights: Sequence[Weights], norm: str | None) -> tuple[list[Tensor], bool]:
    """The flat list of a Call, and whether it has biases."""
    flat: list[Tensor] = []
    for i, cell in enumerate(weights):
        if not isinstance(cell, (tuple, list)) or not 2 <= len(cell) <= len(_FIELDS):
            raise TypeError("weights must hold a Weights for each layer and direction")
        given = [_FIELDS[j] for j, tensor in enumerate(cell) if tensor is not None]
        if i == 0:
            names = weight_names("bias_ih" in given, norm)
        if given != names:
            raise ValueError(f"with norm={norm!r}, weights[{i}] must have {names}, got {given}")
        flat += [tensor for tensor in cell if tensor is not None]
    if not flat:
        raise ValueError("weights must not be empty")
    return flat, "bias_ih" in names


@overload
def gru(
    input: Tensor, hx: Tensor | None, weights: Sequence[Weights], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def gru(
    input: PackedSequence, hx: Tensor | None, weights: Sequence[Weights], **options: Any
) -> tuple[PackedSequence, Tensor]: ...
def gru(  # type: ignore[misc]
    input: Tensor | PackedSequence,
    hx: Tensor | None,
    weights: Sequence[Weights],
    *,
    bidirectional: bool = False,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = False,
    reset_after: bool = True,
    recurrent_dropout: float = 0.0,
    norm: str | None = None,
    coupled_gates: bool = False,
    residual: bool = False,
    zoneout: float = 0.0,
    nonlinearity: str = "tanh",
    lengths: Any = None,
    resets: Any = None,
    update_scale: Any = None,
    state_scale: Any = None,
) -> tuple[Tensor | PackedSequence, Tensor]:
    """Returns the output and h_n, as `fused_gru.GRU` does.

    `weights` goes layer by layer, with each reverse direction after its forward one. `training`
    turns on both kinds of dropout, zoneout's masks and batch norm's own statistics.
    """
    check_options(
        dropout=dropout,
        reset_after=reset_after,
        recurrent_dropout=recurrent_dropout,
        norm=norm,
        coupled_gates=coupled_gates,
        residual=residual,
        zoneout=zoneout,
        nonlinearity=nonlinearity,
    )
    flat, bias = _flattened(weights, norm)
    if bidirectional and len(weights) % 2:
        raise ValueError(f"bidirectional needs two Weights for each layer, got {len(weights)}")
    call = Call(
        input=input,  # type: ignore[arg-type]
        hx=hx,
        weights=flat,
        lengths=lengths,
        resets=resets,
        update_scale=update_scale,
        state_scale=state_scale,
        bias=bias,
        bidirectional=bool(bidirectional),
        batch_first=bool(batch_first),
        dropout=float(dropout),
        training=bool(training),
        reset_after=reset_after,
        recurrent_dropout=float(recurrent_dropout),
        norm=norm,
        coupled_gates=coupled_gates,
        residual=residual,
        zoneout=float(zoneout),
        nonlinearity=nonlinearity,
    )
    return _dispatch.run(call)


torch.fx.wrap("gru")
