"""Layers for inference on the CPU, whose weights are packed once."""

import os
import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from . import _c_header, _freezing, _frozen_calls, _options
from ._call import Call, weight_names
from ._stream import Stream
from ._torch_internals import buffers_by_name
from .modules import GRU, GRUCell

__all__ = ["FrozenGRU", "FrozenGRUCell", "Stream", "freeze"]


def freeze(model: nn.Module, weights: torch.dtype | None = None) -> Any:
    """A copy of a layer, a cell or a model for inference on the CPU, with each GRU frozen.

    The copy is in eval mode, and none of its parameters needs a gradient. `weights` is
    torch.float32, torch.float16, torch.bfloat16 or torch.int8; by default each layer keeps its own
    dtype. Biases, sums and the state within a call stay in float32.
    """
    _freezing.check_dtype(weights)
    copy = _freezing.copy_for_inference(model)
    for name, layer in _freezing.live_layers(copy):
        kind = FrozenGRU if isinstance(layer, GRU) else FrozenGRUCell
        try:
            _freezing.replace(layer, kind(layer, weights))
        except ValueError as error:
            raise ValueError(f"cannot freeze {name or 'the layer'}: {error}") from None
    for layer in copy.modules():
        if isinstance(layer, _Frozen) and weights not in (None, layer.weights):
            raise ValueError(f"a layer is frozen in {layer.weights} already; freeze the original")
    return copy


class _Frozen(_options.HasOptions):
    """Its buffers are plain tensors, from which each processor packs a copy of its own."""

    num_layers, batch_first, bidirectional = 1, False, False

    def __init__(self, layer: GRU | GRUCell, weights: torch.dtype | None, suffixes: list[str]):
        super().__init__()
        call = _freezing.eval_call(layer)
        self.input_size, self.hidden_size = layer.input_size, layer.hidden_size
        self.bias = call.bias
        self.weights = weights or call.weights[1].dtype
        options = _options.changed_options(layer) | {"norm": call.norm, "recurrent_dropout": 0.0}
        _options.set_options(self, options)
        names = [name + end for end in suffixes for name in weight_names(call.bias, call.norm)]
        self._fused_gru_names = names
        self._fused_gru_store(
            _freezing.stored(dict(zip(names, call.weights, strict=True)), self.weights)
        )
        self.eval()
        _frozen_calls.packed(self._fused_gru_call(None), self._fused_gru_scales())

    def stream(self, batch: int = 1, threads: int = 1) -> Stream:
        """A stream of `batch` sequences, which keeps their state between calls.

        It runs on the calling thread, or on up to `threads` of torch's.
        """
        return Stream(self, batch, threads)

    def write_header(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        """Writes the weights as C arrays, with a `fused_gru_config` for fused_gru.h.

        `name` is that of the config, and by default the file's stem.
        """
        _c_header.write(self._fused_gru_call(None), self._fused_gru_scales(), path, name)

    def extra_repr(self) -> str:
        shown = "num_layers", "batch_first", "bidirectional"
        changed = {n: getattr(self, n) for n in shown if getattr(self, n) != getattr(_Frozen, n)}
        changed |= ({} if self.bias else {"bias": False}) | _options.changed_options(self)
        options = "".join(f", {name}={value!r}" for name, value in changed.items())
        return f"{self.input_size}, {self.hidden_size}{options}, weights={self.weights}"

    def reset_parameters(self) -> None:
        """A frozen layer has none."""

    @torch.inference_mode(False)
    def __setstate__(self, state: dict[str, Any]) -> None:
        """Tensors from inference mode would hide their edits from the packed copy."""
        super().__setstate__(state)
        for name, tensor in self.named_buffers(recurse=False):
            if tensor.is_inference():
                setattr(self, name, tensor.clone())

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError("TorchScript cannot compile a frozen layer; use torch.export")

    def _fused_gru_call(
        self,
        input: Any,
        hx: Tensor | None = None,
        lengths: Any = None,
        resets: Any = None,
        update_scale: Any = None,
        state_scale: Any = None,
    ) -> Call:
        weights = buffers_by_name(self, self._fused_gru_names)
        return Call(
            input,
            hx,
            weights,
            lengths,
            resets,
            update_scale,
            state_scale,
            self.bias,
            self.bidirectional,
            self.batch_first,
            0.0,
            False,
            isinstance(self, FrozenGRUCell),
            **self._fused_gru_options,
        )

    def _fused_gru_scales(self) -> list[Tensor]:
        return buffers_by_name(self, self._fused_gru_scale_names)

    def _fused_gru_store(self, tensors: dict[str, Tensor]) -> None:
        """Makes these the buffers."""
        for name, _ in [*self.named_buffers(recurse=False, remove_duplicate=False)]:
            delattr(self, name)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)
        self._fused_gru_scale_names = [name for name in tensors if name.endswith(_freezing.SCALE)]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """Follows a move to another device, and ignores a cast: `freeze` has chosen the dtypes."""

        def moved(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(moved, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """Which matrices are int8 depends on their values, so the dict decides the buffers."""
        own = dict(self.named_buffers(recurse=False, remove_duplicate=False))
        if any(tensor.is_shared() for tensor in own.values() if tensor.is_cpu):
            message = (
                "a frozen layer loads into new memory, so other processes keep the old weights"
            )
            warnings.warn(message, stacklevel=2)
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        tensors, self.weights = _freezing.loaded(own, given, self.weights)
        self._fused_gru_store(tensors)
        for name in tensors.keys() & given.keys():
            if getattr(given[name], "shape", None) == tensors[name].shape:
                state_dict[prefix + name] = tensors[name]
                if name + _freezing.SCALE in tensors:
                    state_dict[prefix + name + _freezing.SCALE] = tensors[name + _freezing.SCALE]
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class FrozenGRU(_Frozen):
    """What `freeze` makes of a GRU. It is called as `fused_gru.GRU` is."""

    # For models that read these of nn.GRU.
    mode, dropout, proj_size = "GRU", 0.0, 0

    def __init__(self, layer: GRU, weights: torch.dtype | None = None) -> None:
        self.num_layers, self.bidirectional = layer.num_layers, layer.bidirectional
        self.batch_first = layer.batch_first
        ends = ["", "_reverse"][: 1 + layer.bidirectional]
        super().__init__(
            layer, weights, [f"_l{i}{e}" for i in range(self.num_layers) for e in ends]
        )

    def flatten_parameters(self) -> None:
        """Does nothing. Many models call it before each step."""

    def forward(
        self,
        input: Any,
        hx: Tensor | None = None,
        lengths: Any = None,
        resets: Any = None,
        update_scale: Any = None,
        state_scale: Any = None,
    ) -> tuple[Any, Tensor]:
        call = self._fused_gru_call(input, hx, lengths, resets, update_scale, state_scale)
        return _frozen_calls.run(call, self._fused_gru_scales())


class FrozenGRUCell(_Frozen):
    """What `freeze` makes of a GRUCell."""

    def __init__(self, cell: GRUCell, weights: torch.dtype | None = None) -> None:
        super().__init__(cell, weights, [""])

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return _frozen_calls.run(self._fused_gru_call(input, hx), self._fused_gru_scales())[0]
