"""The contenders that run in torch, called as a user calls them."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fused_gru

from .runtimes import Run, repeating
from .suites import VARIANTS, Row


def _loop(
    layer: Any,
    input: Tensor,
    hx: Any,
    lengths: Any = None,
    resets: Any = None,
    update_scale: Any = None,
    state_scale: Any = None,
) -> Any:
    """What one writes for a variant without this package: one direction, projected up front."""
    steps, batch, hidden = *input.shape[:2], layer.hidden_size
    split = (1 if layer.coupled_gates else 2) * hidden

    activation = getattr(torch, layer.nonlinearity)
    update_scales, state_scales = (
        s if s is None else s.unbind() for s in (update_scale, state_scale)
    )

    def recurrent(state: Tensor, weight: Tensor, bias: Tensor, *norm: Tensor) -> Tensor:
        if layer.norm is None:
            return F.linear(state, weight, bias)
        product = F.linear(state, weight)
        if layer.norm == "batch":
            return F.batch_norm(product, norm[1], norm[2], norm[0], bias, layer.training)
        return F.layer_norm(product.view(batch, -1, hidden), [hidden]).flatten(1) * norm[0] + bias

    for index, (weight_ih, weight_hh, bias_ih, bias_hh, *norm) in enumerate(layer.all_weights):
        state = input.new_zeros(batch, hidden) if hx is None else hx[index]
        drops = layer.training and layer.recurrent_dropout
        mask = F.dropout(torch.ones_like(state), layer.recurrent_dropout) if drops else None
        weights, biases = weight_hh.split(split), bias_hh.split(split)
        outputs = []
        for t, projected in zip(range(steps), F.linear(input, weight_ih, bias_ih), strict=True):
            previous = state if resets is None else state * ~resets[t, :, None]
            previous = previous if state_scales is None else previous * state_scales[t]
            operand = previous if mask is None else previous * mask
            gate_input, candidate_input = projected.split(split, 1)
            if layer.reset_after:
                gates, term = recurrent(operand, weight_hh, bias_hh, *norm).split(split, 1)
            else:
                gates = recurrent(operand, weights[0], biases[0])
            gates = torch.sigmoid(gate_input + gates)
            reset, update = (gates, 1 - gates) if layer.coupled_gates else gates.chunk(2, 1)
            if layer.reset_after:
                term = reset * term
            else:
                term = recurrent(reset * operand, weights[1], biases[1])
            following = torch.lerp(activation(candidate_input + term), previous, update)
            if update_scales is not None:
                following = torch.lerp(previous, following, update_scales[t])
            elif layer.zoneout and layer.training:
                following = previous.where(torch.rand_like(previous) < layer.zoneout, following)
            elif layer.zoneout:
                following = torch.lerp(following, previous, layer.zoneout)
            state = following if lengths is None else following.where(lengths[:, None] > t, state)
            outputs.append(state)
        input = torch.stack(outputs) + input if layer.residual and index else torch.stack(outputs)
    return input, state


def _call(row: Row, contender: str) -> tuple[Callable[..., Any], tuple[Any, ...], list[Tensor]]:
    """A function, its arguments, and what it is differentiated by."""
    way, library = row.way, nn if contender in ("torch", "enabled") else fused_gru
    dtype = getattr(torch, way) if "float" in way else torch.float32
    input = torch.randn(row.steps, row.batch, row.inputs, dtype=dtype)
    hx = torch.randn(row.layers * (1 + row.bidirectional), row.batch, row.hidden, dtype=dtype)
    options = dict(VARIANTS.get(way, {}), num_layers=row.layers, bidirectional=row.bidirectional)
    options.update(
        batch_first=way in ("batch_first", "permuted"), dropout=0.25 * (way == "dropout")
    )
    layer: Any = library.GRU(row.inputs, row.hidden, dtype=dtype, **options)
    lengths = torch.randint(1, row.steps + 1, (row.batch,))
    extras: tuple[Any, ...] = ()
    if way == "batch_first":
        input = input.transpose(0, 1).contiguous()
    elif way == "permuted":  # from a convolution's (B, I, T)
        input = input.permute(1, 2, 0).contiguous().transpose(1, 2)
    elif way == "unbatched":
        input, hx = input[:, 0], hx[:, 0]
    elif way == "cell":
        layer, input, hx = library.GRUCell(row.inputs, row.hidden), input[0], hx[0]
    elif way == "lengths":  # nearly full, so that skipping the padding hides no cost
        extras = (row.steps - lengths % 2,)
    elif way == "resets":
        extras = (None, torch.rand(row.steps, row.batch) < 0.02)
    elif "_scale_" in way:
        scale = torch.rand(row.steps, row.batch, 1 if way.endswith("1") else row.hidden)
        extras = (*[None] * (2 + way.startswith("state")), scale.requires_grad_(row.training))
    given: Any = pack_padded_sequence(input, lengths, False, False) if way == "packed" else input
    sources = [(given.data if way == "packed" else given).requires_grad_(row.training)]
    sources += layer.train(row.training).parameters()
    sources += extras[-1:] if "_scale_" in way else ()
    # Training starts from zeros; inference, and a cell, carry a state.
    arguments = given, None if row.training and way != "cell" else hx, *extras

    if contender == "loop":
        return _loop, (layer, *arguments), sources
    if contender == "fused" and way == "functional":
        weights = [fused_gru.functional.Weights(*cell) for cell in layer.all_weights]
        return fused_gru.functional.gru, (*arguments, weights), sources
    if contender == "fused" and way == "compiled":  # nn.GRU stays eager: compiling unrolls it
        torch._dynamo.reset()
        torch._dynamo.config.allow_rnn = True
        layer = torch.compile(layer, fullgraph=True)
    return layer, arguments, sources


def _shipped(row: Row, contender: str, threads: int) -> Run:
    """A frozen layer, which takes a single step as a stream; or torch's dynamic quantization."""
    layer, (input, hx), _ = _call(row, "torch")
    assert isinstance(layer, nn.GRU)
    if contender == "torch-int8":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it is deprecated
            quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(layer), {nn.GRU})
        return repeating(quantized[0], input, hx)
    # That limit takes VNNI away from the peers too.
    fused_gru._kernels.cpu.forbid_int8_dot(os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2")
    frozen = fused_gru.freeze(layer, getattr(torch, contender.removeprefix("frozen-")))
    if row.steps == 1 and not row.bidirectional:
        return repeating(frozen.stream(row.batch, threads), input[0])
    return repeating(frozen, input, hx)


def _per_sample(layer: Any, input: Tensor, contender: str) -> Run:
    """The weights' gradients for each sequence. nn.GRU does not run under vmap, so it loops."""
    weights = dict(layer.named_parameters())
    if contender == "torch":

        def looped() -> list[Tensor]:
            losses = (layer(own)[0].square().sum() for own in input.unbind(1))
            grads = [torch.autograd.grad(loss, [*weights.values()]) for loss in losses]
            return [torch.stack(each) for each in zip(*grads, strict=True)]

        return repeating(looped)

    def loss(weights: dict[str, Tensor], own: Tensor) -> Any:
        return torch.func.functional_call(layer, weights, own)[0].square().sum()

    detached = {name: weight.detach() for name, weight in weights.items()}
    return repeating(torch.vmap(torch.func.grad(loss), (None, 1)), detached, input)


def prepare(row: Row, contender: str, threads: int) -> Run:
    """Training is forward and backward, with gradients for the input and every weight."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    torch.set_grad_enabled(row.training)
    if contender == "fused-plain":
        row = replace(row, way="plain")
    fused_gru._kernels.cpu.limit_saved_bytes(0 if row.way == "states_only" else -1)
    # For the whole process, as around a whole model: torch then casts nn.GRU's weights only once.
    torch.set_autocast_enabled("cpu", row.way == "autocast")
    torch.clear_autocast_cache()
    if contender.startswith("frozen") or contender == "torch-int8":
        return _shipped(row, contender, threads)
    if contender == "enabled":
        fused_gru.enable()
    function, arguments, sources = _call(row, contender)
    if row.way == "per_sample":
        return _per_sample(function, arguments[0].detach(), contender)
    if not row.training:
        return repeating(function, *arguments)

    def output() -> Tensor:
        result = function(*arguments)
        result = result if isinstance(result, Tensor) else result[0]
        return result.data if isinstance(result, PackedSequence) else result

    incoming = torch.randn_like(output())
    return repeating(lambda: torch.autograd.grad(output(), sources, incoming))
