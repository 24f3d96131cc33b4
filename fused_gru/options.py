"""What a call computes, apart from its tensors."""

import itertools
import numbers
from typing import NamedTuple

import torch
from torch._C import _is_any_autocast_enabled


class Options(NamedTuple):
    """The constructor's options and the mode.

    A call's weights travel as one flat list. Each cell, which is one direction of one layer, has
    weight_ih and weight_hh; then bias_ih and bias_hh with `bias`; then gain_hh with a norm; then
    the running mean and variance with batch norm.
    """

    bias: bool
    bidirectional: bool
    batch_first: bool
    dropout: float
    training: bool
    reset_after: bool
    recurrent_dropout: float
    norm: str | None
    coupled_gates: bool
    residual: bool


# The same as a plain tuple, which is several times as quick to make.
Values = tuple[bool, bool, bool, float, bool, bool, float, str | None, bool, bool]


class Form(NamedTuple):
    """The options that the kernels implement. csrc/bindings.cpp reads them by position."""

    bidirectional: bool
    batch_first: bool
    bias: bool
    reset_after: bool
    layer_norm: bool
    mixed: bool  # whether tensors may differ in dtype, as under autocast
    bfloat16_autocast: bool = False  # on the CPU; a saved graph may leave it out


# Looking a form up costs a fraction of making it.
FORMS = {fields: Form(*fields) for fields in itertools.product((False, True), repeat=7)}

# The options that torch lacks, with the values that give torch's GRU.
DEFAULTS = {
    "reset_after": True,
    "recurrent_dropout": 0.0,
    "norm": None,
    "coupled_gates": False,
    "residual": False,
}


def directions(options: Options) -> int:
    return 2 if options.bidirectional else 1


def has_norm(options: Options, kind: str) -> bool:
    norm = options.norm
    return norm is not None and norm == kind


def cell_names(bias: bool, norm: str | None) -> list[str]:
    """The names of one cell's tensors, in the order of the flat list."""
    names = ["weight_ih", "weight_hh"]
    if bias:
        names += ["bias_ih", "bias_hh"]
    if norm is not None:
        names.append("gain_hh")
        if norm == "batch":
            names += ["running_mean_hh", "running_var_hh"]
    return names


def torch_can_run(options: Options) -> bool:
    """Whether torch's own GRU computes the same in this mode."""
    return (
        options.reset_after
        and options.norm is None
        and not (options.coupled_gates or options.residual)
        and not (options.training and options.recurrent_dropout > 0)
    )


def is_bfloat16_autocast() -> bool:
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16


def form_now(both: bool, batch_first: bool, bias: bool, after: bool, layer_norm: bool) -> Form:
    """The form for unchecked tensors, under the current autocast."""
    mixed = _is_any_autocast_enabled()
    return FORMS[
        both, batch_first, bias, after, layer_norm, mixed, mixed and is_bfloat16_autocast()
    ]


def direct_form(options: Values, batch_first: bool) -> Form | None:
    """The form of the options, if one call of the kernels is all that they need."""
    bias, both, _, dropout, training, after, recurrent_dropout, norm, coupled, residual = options
    if norm == "batch" or coupled or residual or (training and (dropout or recurrent_dropout)):
        return None
    return form_now(bool(both), batch_first, bias, after, norm is not None)


def check_options(**options: object) -> None:
    """Raises for a bad value of dropout, of an option in DEFAULTS, or of any other flag."""
    for name, value in options.items():
        if name == "norm":
            if value not in (None, "layer", "batch"):
                raise ValueError(f"norm should be None, 'layer' or 'batch', got {value!r}")
        elif name in ("dropout", "recurrent_dropout"):
            real = isinstance(value, (float, numbers.Real)) and not isinstance(value, bool)
            if not (real and 0 <= value <= 1):  # type: ignore[operator]
                raise ValueError(f"{name} should be a number in range [0, 1], got {value!r}")
        elif not isinstance(value, bool):
            raise TypeError(f"{name} should be of type bool, got: {type(value).__name__}")
