"""The operator that torch.export records. It runs the kernels, and decomposes for other runtimes.

Whoever takes a program further runs `run_decompositions()` first, which replaces this operator by
what its one kernel does at that moment.
"""

from typing import Any

import torch
from torch import Tensor

from . import _layouts, _onnx, _operators, _reference, _torch_gru
from ._call import Call, is_standard
from ._torch_internals import is_decomposing_for_others, never_a_graph

_library = torch.library.Library("fused_gru", "FRAGMENT")
# Returns the output, and h_n and the statistics if there are any. The second tag has even an empty
# table of decompositions replace it, as Core ML and OpenVINO need.
_library.define(
    f"exported_gru({_operators.CALL}) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.maybe_aliasing_or_mutating),
)


def run(call: Call) -> tuple[Tensor, Any, Any]:
    """The output, h_n and statistics of a call that needs no lowering."""
    output, *rest = torch.ops.fused_gru.exported_gru.default(*call)
    return output, None if call.cell else rest[0], rest[-1] if call.norm == "batch" else None


def _results(call: Call) -> tuple[Tensor, Any, Any]:
    if call.batch_sizes is not None or not is_decomposing_for_others():
        return _operators.run(call)
    standard = is_standard(call) and not call.mixed_dtypes
    if torch.onnx.is_in_onnx_export() and not (standard and call.cell):
        return _onnx.emit(call) if _onnx.can_express(call) else _reference.run(call)
    # torch's own layer has no decomposition for a dynamic length.
    if standard and type(_layouts.step_count(call)) is int:
        return *_torch_gru.run(call), None
    return _operators.run(call)


@never_a_graph
def _kernel(*fields: Any) -> list[Tensor]:
    call = Call(*fields)
    output, h_n, statistics = _results(call)
    return [t for t in (output, None if call.cell else h_n, statistics) if t is not None]


_library.impl("exported_gru", _kernel, "CompositeImplicitAutograd")
