"""Layers from ONNX and Keras. Each gives the source's numbers, or raises ValueError."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ._onnx import swap_gates

# For each cell: weight_ih, weight_hh and perhaps bias_ih and bias_hh, with rows z, r, n.
Cells = list[list[Tensor]]


def _tensor(array: Any, name: str, *shape: int | None) -> Tensor:
    """`array` as a tensor, after checking its shape; None stands for any size."""
    tensor = array.detach() if isinstance(array, Tensor) else torch.from_numpy(np.array(array))
    sizes = zip(shape, tensor.shape, strict=False)
    if tensor.dim() != len(shape) or any(want not in (None, have) for want, have in sizes):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape ({wanted}), got {tuple(tensor.shape)}")
    # A list of numbers has no precision of its own.
    has_precision = tensor.is_floating_point() and hasattr(array, "dtype")
    return tensor if has_precision else tensor.to(torch.get_default_dtype())


def _require(name: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        choices = " or ".join(map(repr, supported))
        raise ValueError(f"{name}={value!r} cannot be imported: it must be {choices}")


def _refuse_unknown(settings: dict[str, Any], source: str) -> None:
    if settings:
        raise ValueError(f"{', '.join(settings)}: not among the settings of {source}")


def _text(value: Any) -> Any:
    """The onnx package gives strings as bytes."""
    return value.decode() if isinstance(value, bytes) else value


def from_onnx[Layer: nn.GRU](
    cls: type[Layer], W: Any, R: Any, B: Any, attributes: dict[str, Any]
) -> Layer:
    count, _, hidden = _tensor(R, "R", None, None, None).shape
    if count not in (1, 2):
        raise ValueError(f"R must have 1 or 2 directions, got {count}")
    fields = [_tensor(W, "W", count, 3 * hidden, None), _tensor(R, "R", count, 3 * hidden, hidden)]
    if B is not None:
        fields += _tensor(B, "B", count, 6 * hidden).chunk(2, 1)

    given = {name: value for name, value in attributes.items() if value is not None}
    direction = "forward" if count == 1 else "bidirectional"
    _require("direction", _text(given.pop("direction", direction)), direction)
    _require("hidden_size", given.pop("hidden_size", hidden), hidden)
    _require("clip", given.pop("clip", None), None)
    usual, relu = ["sigmoid", "tanh"] * count, ["sigmoid", "relu"] * count
    activations = [_text(name).lower() for name in given.pop("activations", usual)]
    _require("activations", activations, usual, relu)
    layout, reset_after = given.pop("layout", 0), given.pop("linear_before_reset", 0)
    _require("layout", layout, 0, 1)
    for name in "activation_alpha", "activation_beta":  # which those activations do not read
        given.pop(name, None)
    _refuse_unknown(given, "ONNX's GRU")
    cells = [[field[i] for field in fields] for i in range(count)]
    return _build(
        cls,
        cells,
        count,
        reset_after=bool(reset_after),
        batch_first=bool(layout),
        nonlinearity=activations[1],
    )


# Settings of a Keras layer that leave its outputs in inference as they are.
_KERAS_IGNORED = (
    *("name", "trainable", "dtype", "seed", "unroll", "implementation", "use_cudnn"),
    *("return_sequences", "return_state", "zero_output_for_mask", "dropout", "recurrent_dropout"),
    *("input_shape", "batch_input_shape"),
)


def _keras_settings(config: dict[str, Any], backwards: bool = False) -> dict[str, Any]:
    """Checks the config of a Keras GRU, and returns what it says about the layer to build."""
    ignored = "_initializer", "_regularizer", "_constraint"
    given = {k: v for k, v in config.items() if k not in _KERAS_IGNORED and not k.endswith(ignored)}
    if "layer" in given:  # a Bidirectional
        _require("merge_mode", given.pop("merge_mode", "concat"), "concat")
        settings = _keras_settings(_config_of_gru(given.pop("layer")))
        if backward := given.pop("backward_layer", None):
            _require("backward_layer", _keras_settings(_config_of_gru(backward), True), settings)
        _refuse_unknown(given, "Keras's Bidirectional")
        return settings | {"bidirectional": True}
    if "cell" in given:  # an RNN
        given |= _config_of_gru(given.pop("cell"))
        return _keras_settings(given, backwards)
    _require("go_backwards", given.pop("go_backwards", backwards), backwards)
    _require("stateful", given.pop("stateful", False), False)
    _require("merge_mode", given.pop("merge_mode", "concat"), "concat")
    _require("activation", given.get("activation", "tanh"), "tanh", "relu")
    _require("recurrent_activation", given.pop("recurrent_activation", "sigmoid"), "sigmoid")
    kept = "units", "use_bias", "reset_after", "activation", "time_major"
    settings = {name: given.pop(name) for name in kept if name in given}
    _refuse_unknown(given, "Keras's GRU")
    return settings


def _config_of_gru(serialised: dict[str, Any]) -> dict[str, Any]:
    _require("class_name", serialised["class_name"], "GRU", "GRUCell", "RNN")
    return serialised["config"]


def _keras_cells(weights: Sequence[Any], bias: bool, count: int, reset_after: bool) -> Cells:
    """Reads the arrays as layers of `count` directions."""
    each = 2 + bias
    hidden = _tensor(weights[1], "the recurrent kernel", None, None).shape[0]
    inputs = _tensor(weights[0], "the kernel", None, None).shape[0]
    cells = []
    for index in range(len(weights) // each):
        kernel, recurrent, *biases = weights[index * each : (index + 1) * each]
        width = inputs if index < count else count * hidden
        cell = [
            _tensor(kernel, "the kernel", width, 3 * hidden).t(),
            _tensor(recurrent, "the recurrent kernel", hidden, 3 * hidden).t(),
        ]
        name = f"with reset_after={reset_after}, the bias"
        if bias and reset_after:
            cell += _tensor(biases[0], name, 2, 3 * hidden).unbind()
        elif bias:
            single = _tensor(biases[0], name, 3 * hidden)
            cell += [single, torch.zeros_like(single)]
        cells.append(cell)
    return cells


def from_keras[Layer: nn.GRU](
    cls: type[Layer],
    source: Any,
    num_layers: int | None,
    bidirectional: bool | None,
    config: dict[str, Any],
) -> Layer:
    settings, weights = _keras_settings(config), source
    told = {"num_layers": num_layers, "bidirectional": bidirectional}
    if hasattr(source, "get_config"):
        own, weights = source.get_config(), source.get_weights()
        if not {"reset_after", "layer", "cell"} & own.keys():
            raise ValueError(f"expected a Keras GRU, got a {type(source).__name__}")
        told |= settings
        settings = {"num_layers": 1, "bidirectional": False} | _keras_settings(own)
    for name, value in told.items():
        if value is not None:
            _require(name, value, settings.setdefault(name, value))

    # Try each way to read the list that the settings allow.
    reset_after, readings, errors = settings.get("reset_after", True), [], []
    for bias, both in product((True, False), (False, True)):
        layers, rest = divmod(len(weights), (2 + bias) * (1 + both))
        reading = {"num_layers": layers, "bidirectional": both, "use_bias": bias}
        if rest or not layers or any(settings.get(k, v) != v for k, v in reading.items()):
            continue
        try:
            readings.append((reading, _keras_cells(weights, bias, 1 + both, reset_after)))
        except ValueError as error:
            errors.append(error)
    if len(readings) > 1:
        choices = (", ".join(f"{k}={v}" for k, v in reading.items()) for reading, _ in readings)
        raise ValueError(f"these weights can be read as {' or as '.join(choices)}: say which")
    if errors and not readings:
        raise errors[0]
    if not readings:
        raise ValueError(
            "weights must hold a kernel, a recurrent kernel and perhaps a bias for each layer and "
            f"direction, got {len(weights)} arrays" + (f" with {settings}" if settings else "")
        )
    ((reading, cells),) = readings
    _require("units", settings.get("units", cells[0][1].shape[1]), cells[0][1].shape[1])
    return _build(
        cls,
        cells,
        1 + reading["bidirectional"],
        reset_after=reset_after,
        batch_first=not settings.get("time_major", False),
        nonlinearity=settings.get("activation", "tanh"),
    )


def _build[Layer: nn.GRU](cls: type[Layer], cells: Cells, directions: int, **options: Any) -> Layer:
    """A layer with copies of the cells' weights. It draws no random numbers."""
    weight_ih, weight_hh, *biases = cells[0]
    layer = cls(
        weight_ih.shape[1],
        weight_hh.shape[1],
        num_layers=len(cells) // directions,
        bias=bool(biases),
        bidirectional=directions == 2,
        device="meta",
        dtype=weight_ih.dtype,
        **options,
    ).to_empty(device=weight_ih.device)
    with torch.no_grad():
        sources = (tensor for cell in cells for tensor in cell)
        for parameter, source in zip(layer.parameters(), sources, strict=True):
            parameter.copy_(swap_gates(source))
    return layer
