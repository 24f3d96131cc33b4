"""Opens what earlier releases stored. tests/data has a sample of each format.

Format 1 is that of release 0.1.0. In format 2 a pickle has its options in one dict, a state dict
may have a key for them, and a program names `fused_gru::gru`. Format 3 is the current one, in which
a program names `fused_gru::exported_gru` until it is decomposed.
"""

from typing import Any

import torch
from torch import Tensor

from . import _operators
from ._call import OPTIONS, Call


def options_of_format_1(state: dict[str, Any], is_subclass: bool) -> dict[str, Any]:
    """The options in a pickled module, which had each under its name with an underscore.

    A subclass may use such a name itself, so it keeps them.
    """
    take = state.get if is_subclass else state.pop
    names = "reset_after", "recurrent_dropout", "norm", "coupled_gates", "residual"
    found = {name: take(f"_{name}", OPTIONS[name]) for name in names}
    plain = (bool, float, str)
    return {name: v for name, v in found.items() if isinstance(v, plain) and v != OPTIONS[name]}


def _forward_of_format_1(
    form: list[bool],
    input: Tensor,
    weights: list[Tensor],
    batch_sizes: Tensor | None,
    lengths: Tensor | None,
    resets: Tensor | None,
    masks: Tensor | None,
    hx: Tensor,
    save: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The operator that exported programs named. They never read its third result."""
    bidirectional, batch_first, bias, reset_after, layer_norm, mixed_dtypes, *_ = form
    call = Call(
        input=input,
        hx=hx,
        weights=weights,
        lengths=lengths,
        resets=resets,
        bias=bias,
        bidirectional=bidirectional,
        batch_first=batch_first,
        reset_after=reset_after,
        norm="layer" if layer_norm else None,
        batch_sizes=batch_sizes,
        masks=masks,
        mixed_dtypes=mixed_dtypes,
    )
    return *_operators.run(call)[:2], input.new_empty(0)


_library = torch.library.Library("fused_gru", "FRAGMENT")
_library.define(
    "forward(bool[] form, Tensor input, Tensor[] weights, Tensor? batch_sizes, Tensor? lengths, "
    "Tensor? resets, Tensor? masks, Tensor hx, bool save) -> (Tensor, Tensor, Tensor)"
)
_library.impl("forward", _forward_of_format_1, "CompositeImplicitAutograd")
