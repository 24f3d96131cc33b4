"""GRU and GRUCell."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.jit import is_scripting
from torch.nn.utils.rnn import PackedSequence

from . import calls, foreign, parameters
from .options import Options, Values, cell_names, direct_form, form_now


def mark_as_leaf(layer: nn.Module) -> None:
    """torch.fx records a layer as one node, and leaves its hooks alone, if it is from torch.nn."""
    layer.__module__ = nn.GRU.__module__


class GRU(parameters.HasOptions, nn.GRU):
    """`torch.nn.GRU` on fused kernels. It takes the same arguments, and these by keyword:

    Args:
        reset_after: whether r multiplies W_hn h + b_hn, as in torch, or h itself, as in Cho 2014.
        recurrent_dropout: the probability of dropping a unit from the recurrent products, drawn
            once per call for each layer, direction and sequence.
        norm: None, "layer" or "batch", applied to the recurrent products.
        coupled_gates: whether one gate f serves as r = f and z = 1 - f.
        residual: whether each layer above the first adds the output of the one below.
    """

    __constants__ = [*nn.GRU.__constants__, *parameters.FIELDS]  # noqa: RUF012
    __jit_ignored_attributes__ = ("__module__",)

    def __init__(
        self,
        *args: Any,
        reset_after: bool = True,
        recurrent_dropout: float = 0.0,
        norm: str | None = None,
        coupled_gates: bool = False,
        residual: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        mark_as_leaf(self)
        parameters.set_options(
            self,
            reset_after=reset_after,
            recurrent_dropout=recurrent_dropout,
            norm=norm,
            coupled_gates=coupled_gates,
            residual=residual,
        )
        if norm is not None or coupled_gates:
            suffixes = [names[0].removeprefix("weight_ih") for names in self._all_weights]
            self._all_weights = [parameters.adapt_cell(self, suffix) for suffix in suffixes]
            self._flat_weights_names = [name for names in self._all_weights for name in names]
            self._init_flat_weights()
            parameters.reset(self, weights=coupled_gates)

    @classmethod
    def from_onnx(
        cls, W: Any, R: Any, B: Any = None, *, linear_before_reset: bool = False
    ) -> "GRU":
        """One layer from the inputs of an ONNX GRU node, of one or two directions."""
        return foreign.build(
            cls, foreign.onnx_cells(W, R, B), reset_after=bool(linear_before_reset)
        )

    @classmethod
    def from_keras(cls, weights: Sequence[Any], *, reset_after: bool = True) -> "GRU":
        """One batch-first layer from `get_weights()` of a Keras GRU, or of a Bidirectional one."""
        cells = foreign.keras_cells(weights, reset_after)
        return foreign.build(cls, cells, reset_after=reset_after, batch_first=True)

    def flatten_parameters(self) -> None:
        """The kernels need none of this; it serves the calls that go to cuDNN."""
        if not parameters.changed_options(self):
            super().flatten_parameters()

    def __prepare_scriptable__(self) -> "GRU":
        self._update_flat_weights()  # only TorchScript reads that list
        return self

    def _option_values(self) -> Values:
        return (
            self.bias,
            self.bidirectional,
            self.batch_first,
            self.dropout,
            self.training,
            self._reset_after,
            self._recurrent_dropout,
            self._norm,
            self._coupled_gates,
            self._residual,
        )

    def _options(self) -> Options:
        return Options(*self._option_values())

    @overload
    @torch._jit_internal._overload_method
    def forward(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        pass

    @overload
    @torch._jit_internal._overload_method
    def forward(
        self,
        input: PackedSequence,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
    ) -> tuple[PackedSequence, Tensor]:
        pass

    def forward(self, input, hx=None, lengths=None, resets=None):  # type: ignore[no-untyped-def]
        """Returns the output and h_n, as nn.GRU does.

        Args:
            lengths: the number of valid steps of each sequence, from 0 to T, in any order.
            resets: true at each first step of a new sequence; the input's shape without features.
        """
        if is_scripting():
            weights = self._flat_weights
        else:
            weights = parameters.current(self, self._flat_weights_names)
            if isinstance(input, Tensor) and input.ndim == 3:
                form = direct_form(self._option_values(), self.batch_first)
                if form is not None:
                    results = calls.shortcut(form, input, hx, weights, None, lengths, resets)
                    if results is not None:
                        return results
            weights = list(weights)
        if isinstance(input, PackedSequence):
            return calls.packed(input, hx, weights, self._options(), lengths, resets)
        else:  # TorchScript compiles only the branch that an overload takes
            return calls.dense(input, hx, weights, self._options(), lengths, resets)


class GRUCell(parameters.HasOptions, nn.GRUCell):
    """`torch.nn.GRUCell` on fused kernels, with GRU's `reset_after`, `norm`, `coupled_gates`."""

    __constants__ = [*nn.GRUCell.__constants__, *parameters.FIELDS]  # noqa: RUF012
    __jit_ignored_attributes__ = ("__module__",)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        reset_after: bool = True,
        norm: str | None = None,
        coupled_gates: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        mark_as_leaf(self)
        parameters.set_options(
            self, reset_after=reset_after, norm=norm, coupled_gates=coupled_gates
        )
        parameters.adapt_cell(self, "")
        parameters.reset(self, weights=coupled_gates)

    def _options(self, bias: bool) -> Options:
        after, coupled = self._reset_after, self._coupled_gates
        return Options(
            bias, False, False, 0.0, self.training, after, 0.0, self._norm, coupled, False
        )

    def _weights(self) -> tuple[list[Tensor], bool]:
        """The flat list of weights, and whether it has biases. A user may have removed one."""
        weights = [self.weight_ih, self.weight_hh]
        bias_ih, bias_hh = self.bias_ih, self.bias_hh
        if bias_ih is not None:
            weights += [bias_ih, torch.zeros_like(bias_ih) if bias_hh is None else bias_hh]
        elif bias_hh is not None:
            weights += [torch.zeros_like(bias_hh), bias_hh]
        bias = len(weights) > 2
        if hasattr(self, "gain_hh"):
            weights.append(self.gain_hh)
        if hasattr(self, "running_mean_hh"):
            weights += [self.running_mean_hh, self.running_var_hh]
        return weights, bias

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if not is_scripting():
            norm, rank = self._norm, input.ndim
            if rank in (1, 2) and not (self._coupled_gates or norm == "batch"):
                # With these names a missing bias is None, which the kernels read as zeros.
                given = parameters.current(self, _LAYER_NORM_CELL if norm else _PLAIN_CELL)
                form = form_now(False, False, True, self._reset_after, norm is not None)
                rows, state = input, hx
                if rank == 1:
                    rows, state = input.unsqueeze(0), None if hx is None else hx.unsqueeze(0)
                results = calls.shortcut(form, rows, state, given, None, None, None)
                if results is not None:
                    return results[0] if rank == 2 else results[0].squeeze(0)
        weights, bias = self._weights()
        return calls.step(input, hx, weights, self._options(bias))


_PLAIN_CELL = cell_names(True, None)
_LAYER_NORM_CELL = cell_names(True, "layer")
