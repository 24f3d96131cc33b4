"""What torch.jit.script compiles where the modules' `forward` would call the router.

A plain layer becomes torch's own GRU, and any other the loop of _reference.py. Neither needs this
package to load.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import _checks, _layouts, _reference, _torch_gru
from ._call import OPTIONS, Call, is_standard
from ._options import HasOptions, changed_options, option

_CONSTANTS = ["_fused_gru_values", "_fused_gru_is_plain"]


def _check(call: Call) -> None:
    _checks.check_ranks(call)
    if call.cell:
        _checks.check_cell_shapes(call)
    else:
        batch_sizes = call.batch_sizes
        batch = _layouts.batch_size(call) if batch_sizes is None else int(batch_sizes[0])
        _checks.check_layer_shapes(call, batch)


def _run_plain(call: Call) -> tuple[Tensor, Tensor]:
    _check(call)
    return _torch_gru.run_layer(call)


def _run_any(call: Call) -> tuple[Tensor, Tensor]:
    if is_standard(call) and not call.cell:
        return _run_plain(call)
    _check(call)
    _checks.check_extra_shapes(call)
    output, h_n, statistics = _reference.run(call)
    if statistics is not None:
        # Backward reads the running statistics only as a select's operand, so they may move now.
        _reference.update_statistics(call, statistics)
    return output, h_n


class Scriptable(HasOptions):
    """The options as constants, so that TorchScript compiles only the branch that a layer takes."""

    __jit_ignored_attributes__ = ("__module__", "_fused_gru_options")
    __jit_unused_properties__ = [*_CONSTANTS, "all_weights"]  # noqa: RUF012

    @property
    def _fused_gru_values(self) -> Any:
        return tuple(option(self, name) for name in OPTIONS)

    @property
    def _fused_gru_is_plain(self) -> bool:
        return not changed_options(self)


class ScriptableLayer(Scriptable):
    __constants__ = [*torch.nn.GRU.__constants__, *_CONSTANTS]  # noqa: RUF012

    def __prepare_scriptable__(self) -> "ScriptableLayer":
        self._update_flat_weights()
        return self

    def _fused_gru_record(
        self,
        input: Tensor,
        hx: Tensor | None,
        lengths: Tensor | None,
        resets: Tensor | None,
        update_scale: Tensor | None,
        state_scale: Tensor | None,
        batch_sizes: Tensor | None,
    ) -> Call:
        return Call(  # type: ignore[call-arg]
            input,
            hx,
            self._flat_weights,
            lengths,
            resets,
            update_scale,
            state_scale,
            self.bias,
            self.bidirectional,
            self.batch_first and batch_sizes is None,
            self.dropout,
            self.training,
            False,
            *self._fused_gru_values,
            batch_sizes,
        )

    def _fused_gru_run(self, call: Call) -> tuple[Tensor, Tensor]:
        if self._fused_gru_is_plain:
            return _run_plain(call)
        else:  # TorchScript skips a branch, but not the code after a return
            return _run_any(call)

    def _fused_gru_dense(self, input: Tensor, hx: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._fused_gru_run(self._fused_gru_record(input, hx, None, None, None, None, None))

    def _fused_gru_packed(
        self,
        input: PackedSequence,
        hx: Tensor | None,
        update_scale: PackedSequence | None,
        state_scale: PackedSequence | None,
    ) -> tuple[PackedSequence, Tensor]:
        data, batch_sizes, order, inverse = input
        if hx is not None and order is not None:
            hx = hx.index_select(1, order)
        update = None if update_scale is None else update_scale.data.to(data.dtype)
        state = None if state_scale is None else state_scale.data.to(data.dtype)
        call = self._fused_gru_record(data, hx, None, None, update, state, batch_sizes)
        output, h_n = (
            self._fused_gru_run(call) if update is None and state is None else _run_any(call)
        )
        if inverse is not None:
            h_n = h_n.index_select(1, inverse)
        return PackedSequence(output, batch_sizes, order, inverse), h_n

    def _fused_gru_with_extras(
        self,
        input: Tensor,
        hx: Tensor | None,
        lengths: Tensor | None,
        resets: Tensor | None,
        update_scale: Tensor | None,
        state_scale: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        if lengths is not None:
            lengths = (lengths.reshape(-1) if input.dim() == 2 else lengths).to(input.device)
        if resets is not None:
            resets = resets.to(input.device, torch.bool)
        update = None if update_scale is None else update_scale.to(input.dtype)
        state = None if state_scale is None else state_scale.to(input.dtype)
        return _run_any(self._fused_gru_record(input, hx, lengths, resets, update, state, None))


class ScriptableCell(Scriptable):
    __constants__ = [*torch.nn.GRUCell.__constants__, *_CONSTANTS]  # noqa: RUF012

    def _fused_gru_weights(self) -> tuple[list[Tensor], bool]:
        """The weights, and whether there are biases. As in torch, either bias may be None."""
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

    def _fused_gru_scripted(self, input: Tensor, hx: Tensor | None) -> Tensor:
        weights, bias = self._fused_gru_weights()
        call = Call(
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
            *self._fused_gru_values,
        )
        if self._fused_gru_is_plain:
            _check(call)
            return _torch_gru.run_cell(call)
        else:
            return _run_any(call)[0]
