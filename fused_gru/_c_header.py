"""Writes a frozen layer as C source, in the structs of csrc/include/fused_gru.h."""

import os
import re
import textwrap
from pathlib import Path

import torch
from torch import Tensor

from ._call import Call, cell_count, directions, weight_names

# The constant, the C type, and the dtype that has the bits of that type.
_TYPES = {
    torch.float32: ("FUSED_GRU_FLOAT32", "float", torch.float32),
    torch.float16: ("FUSED_GRU_FLOAT16", "uint16_t", torch.uint16),
    torch.bfloat16: ("FUSED_GRU_BFLOAT16", "uint16_t", torch.uint16),
    torch.int8: ("FUSED_GRU_INT8", "int8_t", torch.int8),
}


def _array(name: str, tensor: Tensor) -> str:
    if tensor.dtype not in _TYPES:
        raise ValueError(f"the C library has no {tensor.dtype}: freeze with weights=torch.float32")
    if not tensor.isfinite().all():
        raise ValueError(f"{name} has values that are not finite")
    _, kind, bits = _TYPES[tensor.dtype]
    values = tensor.flatten().view(bits).tolist()
    # Nine digits give back every float32.
    words = [f"{v:.8e}f," for v in values] if kind == "float" else [f"{v}," for v in values]
    count = 6 if kind == "float" else 16
    lines = ("    " + " ".join(words[i : i + count]) for i in range(0, len(words), count))
    return f"static const {kind} {name}[{len(words)}] = {{\n" + "\n".join(lines) + "\n};\n"


def write(call: Call, scales: list[Tensor], path: str | os.PathLike[str], name: str | None) -> None:
    if name is None:
        name = re.sub(r"\W|^(?=\d)", "_", Path(path).stem, flags=re.ASCII)
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"name must be a C identifier, got {name!r}")
    arrays, cells, tensors, remaining = [], [], iter(call.weights), iter(scales)
    for index in range(cell_count(call)):
        fields = dict.fromkeys(weight_names(True, "layer"), "0")
        for field in weight_names(call.bias, call.norm):
            tensor, array = next(tensors), f"{name}_{field}_{index}"
            arrays.append(_array(array, tensor))
            fields[field], own_scales = array, "0"
            if tensor.dtype == torch.int8:
                arrays.append(_array(own_scales := f"{array}_scales", next(remaining)))
            if tensor.dim() == 2:
                fields[field] = f"{{{array}, {_TYPES[tensor.dtype][0]}, {own_scales}}}"
        cells.append("    {" + ",\n     ".join(fields.values()) + "},\n")
    inputs, hidden = call.weights[0].size(1), call.weights[1].size(1)
    # By position, which C99 and every version of C++ take.
    config = {
        "input_size": inputs,
        "hidden_size": hidden,
        "num_layers": cell_count(call) // directions(call),
        "cells": f"{name}_cells",
        "weights": "FUSED_GRU_FLOAT32",
        "bidirectional": int(call.bidirectional),
        "reset_before": int(not call.reset_after),
        "coupled_gates": int(call.coupled_gates),
        "residual": int(call.residual),
        "relu": int(call.nonlinearity == "relu"),
        "zoneout": repr(call.zoneout),
    }
    upper = name.upper()
    head = f"""\
        /* A GRU's weights, written by fused_gru. Pass &{name} to fused_gru_model_create. */
        #ifndef {upper}_WEIGHTS_H
        #define {upper}_WEIGHTS_H

        #include <fused_gru.h>

        #define {upper}_INPUT_SIZE {inputs}
        #define {upper}_HIDDEN_SIZE {hidden}
        """
    parts = [
        textwrap.dedent(head),
        *arrays,
        f"static const fused_gru_cell {name}_cells[] = {{\n{''.join(cells)}}};\n",
        f"static const fused_gru_config {name} = {{\n"
        + "".join(f"    {value}, /* {field} */\n" for field, value in config.items())
        + "};\n\n#endif\n",
    ]
    Path(path).write_text("\n".join(parts))
