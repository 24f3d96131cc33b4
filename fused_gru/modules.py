"""GRU and GRUCell."""

from typing import Any, overload

from torch import Tensor, nn
from torch.jit import is_scripting
from torch.nn.utils.rnn import PackedSequence

from . import _dispatch, _options, _torch_internals, _weight_import
from ._call import OPTIONS, Call, weight_names
from ._torch_internals import flat_weights, never_a_graph, parameters_by_name, script_overload
from ._torchscript import ScriptableCell, ScriptableLayer

_CELL_OPTIONS = ("reset_after", "norm", "coupled_gates", "nonlinearity")
_CELL_WEIGHTS = {norm: weight_names(True, norm) for norm in (None, "layer", "batch")}


def _marked(text: str, layer: nn.Module, ours: type) -> str:
    """torch's printed form of a layer, with the name of our class in it."""
    name, bracket, rest = text.partition("(")
    full = f"{__package__}.{ours.__name__}"
    return (full if type(layer) is ours else f"{name}[{full}]") + bracket + rest


class GRU(ScriptableLayer, nn.GRU):
    """`torch.nn.GRU` on fused kernels. It takes the same arguments, and these by keyword:

    Args:
        reset_after: whether r multiplies W_hn h + b_hn, as in torch, or h itself, as in Cho 2014.
            Default: True.
        recurrent_dropout: the probability of dropping a unit from the recurrent products, drawn
            once per call for each layer, direction and sequence. Default: 0.
        norm: None, "layer" or "batch", applied to the recurrent products. Default: None.
        coupled_gates: whether one gate f serves as r = f and z = 1 - f. Default: False.
        residual: whether each layer above the first adds the output of the one below.
            Default: False.
        zoneout: the probability that a unit keeps its state at a step, in training. In eval mode
            each unit keeps this share of it. Default: 0.
        nonlinearity: "tanh" or "relu", for the candidate state. Default: "tanh".
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in OPTIONS if name in kwargs}
        with _options.building(self, options):
            super().__init__(*args, **kwargs)
            if options.get("norm") or options.get("coupled_gates"):
                suffixes = _torch_internals.cell_suffixes(self)
                cells = [_options.adapt_cell(self, suffix) for suffix in suffixes]
                _torch_internals.set_weight_names(self, cells)

    @classmethod
    def from_onnx(cls, W: Any, R: Any, B: Any = None, **attributes: Any) -> "GRU":
        """One layer from an ONNX GRU node: its inputs, and its attributes by ONNX's names.

        Raises ValueError for an attribute that this class cannot follow.
        """
        return _weight_import.from_onnx(cls, W, R, B, attributes)

    @classmethod
    def from_keras(
        cls,
        weights: Any,
        *,
        num_layers: int | None = None,
        bidirectional: bool | None = None,
        **config: Any,
    ) -> "GRU":
        """A batch-first layer from a Keras GRU or Bidirectional GRU, or from a list of weights.

        With a list, `config` takes the keys of the layer's `get_config()`. Raises ValueError for a
        setting that this class cannot follow, and for weights that could be either several layers
        or two directions, unless `num_layers` or `bidirectional` says which.
        """
        return _weight_import.from_keras(cls, weights, num_layers, bidirectional, config)

    def __repr__(self) -> str:
        return _marked(super().__repr__(), self, GRU)

    def flatten_parameters(self) -> None:
        """The kernels need none of this; it serves the calls that go to cuDNN."""
        if not _options.changed_options(self):
            super().flatten_parameters()

    # TorchScript compiles `forward` for each of these, without the branches that it cannot take.
    @overload
    @script_overload
    def forward(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: None = None,
        resets: None = None,
        update_scale: None = None,
        state_scale: None = None,
    ) -> tuple[Tensor, Tensor]:
        pass

    @overload
    @script_overload
    def forward(
        self,
        input: PackedSequence,
        hx: Tensor | None = None,
        lengths: None = None,
        resets: None = None,
        update_scale: PackedSequence | None = None,
        state_scale: PackedSequence | None = None,
    ) -> tuple[PackedSequence, Tensor]:
        pass

    @overload
    @script_overload
    def forward(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        update_scale: Tensor | None = None,
        state_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        pass

    def forward(  # type: ignore[no-untyped-def]
        self, input, hx=None, lengths=None, resets=None, update_scale=None, state_scale=None
    ):
        """Returns the output and h_n, as nn.GRU does.

        Args:
            lengths: the number of valid steps of each sequence, from 0 to T, in any order.
            resets: true at each first step of a new sequence; the input's shape without features.
            update_scale: how far each step moves the state, from 0 (not at all) to 1 (as usual).
            state_scale: what multiplies the state before each step. Both have the input's shape,
                with 1 or hidden_size as the last size.
        """
        if not is_scripting():
            return self._fused_gru_eager(input, hx, lengths, resets, update_scale, state_scale)
        elif isinstance(input, PackedSequence):
            return self._fused_gru_packed(input, hx, update_scale, state_scale)
        elif lengths is None and resets is None and update_scale is None and state_scale is None:
            return self._fused_gru_dense(input, hx)
        else:
            return self._fused_gru_with_extras(
                input, hx, lengths, resets, update_scale, state_scale
            )

    @never_a_graph
    def _fused_gru_eager(self, *arguments: Any) -> Any:
        """In one call, so that a graph break here leaves nothing of `forward` to compile."""
        return _dispatch.run(self._fused_gru_call(*arguments))

    @never_a_graph
    def _fused_gru_call(
        self,
        input: Any,
        hx: Tensor | None = None,
        lengths: Any = None,
        resets: Any = None,
        update_scale: Any = None,
        state_scale: Any = None,
    ) -> Call:
        return Call(
            input,
            hx,
            flat_weights(self),
            lengths,
            resets,
            update_scale,
            state_scale,
            self.bias,
            self.bidirectional,
            self.batch_first,
            self.dropout,
            self.training,
            **self._fused_gru_options,
        )


class GRUCell(ScriptableCell, nn.GRUCell):
    """`torch.nn.GRUCell` on fused kernels.

    By keyword it also takes GRU's `reset_after`, `norm`, `coupled_gates` and `nonlinearity`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        if unknown := [name for name in options if name not in _CELL_OPTIONS]:
            raise TypeError(f"GRUCell got an unexpected keyword argument {unknown[0]!r}")
        with _options.building(self, options):
            super().__init__(input_size, hidden_size, bias, device, dtype)
            _options.adapt_cell(self, "")

    def __repr__(self) -> str:
        return _marked(super().__repr__(), self, GRUCell)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if is_scripting():
            return self._fused_gru_scripted(input, hx)
        else:  # TorchScript skips a branch, but not the code after a return
            return _dispatch.run(self._fused_gru_call(input, hx))[0]

    @never_a_graph
    def _fused_gru_call(self, input: Any, hx: Tensor | None = None) -> Call:
        options = self._fused_gru_options
        weights = parameters_by_name(self, _CELL_WEIGHTS[options.get("norm")])
        weights, bias = (weights, True) if weights else self._fused_gru_weights()
        return Call(
            input,
            hx,
            weights,
            None,
            None,
            None,
            None,
            bias,
            False,
            False,
            0.0,
            self.training,
            True,
            **options,
        )
