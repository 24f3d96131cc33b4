"""The kernels under torch.func's `grad` and `vmap`, as for per-sample gradients.

Forward saves only its arguments. That lets `vmap` fold its samples into the batch, and backward,
which must take them one at a time, computes each again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from . import _layouts, _operators, _reference, _saving
from ._call import PER_STEP, Call, cell_count, differentiable
from ._torch_internals import is_forward_ad, is_plain_eager, never_a_graph

Dims = Sequence[int | None]


@dataclass
class _Frame:
    """A call without its tensors, which must pass through `apply` one by one."""

    options: tuple[Any, ...]
    sources: int  # how many of the tensors can have a gradient
    needs: Sequence[bool] = ()  # in backward: which of the tensors want one

    def call(self, tensors: Sequence[Any]) -> Call:
        return _saving.restored([*tensors[: self.sources]], tensors[self.sources :], self.options)


def pays(call: Call) -> bool:
    """torch.func takes as long over a custom Function as over two steps of the equations."""
    return not call.cell and _layouts.step_count(call) * cell_count(call) > 2


def run(call: Call) -> tuple[Tensor, Tensor, None]:
    """The results of a call that needs no lowering, and has no batch norm."""
    sources = (*differentiable(call), *call.weights)
    frame = _Frame(_saving.options_of(call), len(sources))
    output, h_n = _Forward.apply(frame, *sources, *_saving.constants_of(call))
    return output, h_n, None


def _each_sample(
    function: Callable[..., Any], samples: int, dims: Dims, tensors: Sequence[Any]
) -> tuple[Tensor, ...]:
    pairs = zip(tensors, dims, strict=True)
    columns = [[t] * samples if dim is None else t.unbind(dim) for t, dim in pairs]
    results = [function(*own) for own in zip(*columns, strict=True)]
    return tuple(torch.stack(column) for column in zip(*results, strict=True))


def _loop_pays(call: Call, samples: int, backward: bool) -> bool:
    """Whether the kernels, on one sample at a time, beat the equations on all samples together.

    In microseconds: a pass costs about 20. A step of the equations costs 100, or with its backward
    500 and the time to write every sample's gradient of the weights.
    """
    steps = _layouts.step_count(call) * cell_count(call)
    if not backward:
        return 0 < 20 * samples < 100 * steps
    return 0 < 40 * samples < 3000 + steps * (500 + samples * call.weights[1].numel() / 1000)


def _one_sample(frame: _Frame, dims: Dims, tensors: Sequence[Any]) -> Call:
    """With a sample's shapes, on the meta device."""
    return frame.call(
        [
            t if dim is None else torch.empty(t.movedim(dim, 0).shape[1:], device="meta")
            for t, dim in zip(tensors, dims, strict=True)
        ]
    )


def _by_reference(frame: _Frame, *tensors: Any) -> tuple[Tensor, Tensor]:
    return _reference.run(frame.call(tensors))[:2]


def _folded(call: Call, dims: Call, samples: int, one: Call) -> tuple[Tensor, ...]:
    """The results, samples first, of a call whose samples share their weights."""

    # With the samples last, a tensor starts with the dimensions that _layouts.py expects.
    def fold(name: str, axis: int, to_batch: Callable[[Call, Tensor], Tensor]) -> Tensor | None:
        tensor, dim = getattr(call, name), getattr(dims, name)
        if tensor is None:
            return None
        if dim is None:
            tensor, dim = tensor.expand(samples, *tensor.shape), 0
        return to_batch(one, tensor.movedim(dim, -1)).movedim(-1, axis).flatten(axis, axis + 1)

    def unfold(result: Tensor, to_given: Callable[[Call, Tensor], Tensor]) -> Tensor:
        result = result.unflatten(1, (samples, _layouts.batch_size(one)))
        return to_given(one, result.movedim(1, -1)).movedim(-1, 0)

    tensors: Any = {name: fold(name, 1, _layouts.time_major) for name in PER_STEP}
    tensors |= {name: fold(name, 1, _layouts.batched_state) for name in ("hx", "masks")}
    tensors["lengths"] = fold("lengths", 0, lambda _, own: own)
    call = call._replace(batch_first=False, **tensors)
    # With no transform left, autograd can save what the kernels' backward needs.
    output, h_n, _ = _operators.run(call) if is_plain_eager() else run(call)
    return unfold(output, _layouts.as_output), unfold(h_n, _layouts.as_state)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(frame: _Frame, *tensors: Any) -> tuple[Tensor, ...]:
        return _operators.run(frame.call(tensors))[:2]

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], _: Any) -> None:
        context.frame = inputs[0]
        context.save_for_backward(*inputs[1:])
        context.set_materialize_grads(False)

    @staticmethod
    @never_a_graph
    def backward(context: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        needs = context.needs_input_grad[1:]
        if all(grad is None for grad in incoming):
            return (None,) * (1 + len(needs))
        gradients: Any = _gradients_by_reference if is_forward_ad() else _Backward.apply
        frame = replace(context.frame, needs=needs)
        found = iter(gradients(frame, *incoming, *context.saved_tensors))
        return None, *[next(found) if need else None for need in needs]

    @staticmethod
    def vmap(info: Any, all_dims: Dims, frame: _Frame, *tensors: Any) -> Any:
        dims, samples = all_dims[1:], info.batch_size
        call, dims_of, one = (
            frame.call(tensors),
            frame.call(dims),
            _one_sample(frame, dims, tensors),
        )
        # A packed sequence has no room for more, and zoneout's choices depend on a row's number.
        shared = all(dim is None for dim in dims_of.weights)
        if shared and call.batch_sizes is None and call.zoneout_seeds is None:
            results = _folded(call, dims_of, samples, one)
        elif _loop_pays(one, samples, False):
            results = _each_sample(lambda *own: _Forward.apply(frame, *own), samples, dims, tensors)
        else:
            results = torch.vmap(lambda *own: _by_reference(frame, *own), (*dims,))(*tensors)
        return results, (0,) * len(results)


def _pullback(
    function: Callable[..., Any], tensors: Sequence[Any], needs: Sequence[bool], incoming: Any
) -> tuple[Tensor, ...]:
    """The gradients of those tensors that `needs` marks. An incoming None is zero."""

    def of_marked(*marked: Tensor) -> tuple[Tensor, ...]:
        given = iter(marked)
        results = function(*(next(given) if n else t for t, n in zip(tensors, needs, strict=True)))
        return tuple(r for r, grad in zip(results, incoming, strict=False) if grad is not None)

    marked = [tensor for tensor, need in zip(tensors, needs, strict=True) if need]
    pull = torch.func.vjp(of_marked, *marked)[1]
    return tuple(pull(tuple(grad for grad in incoming if grad is not None)))


def _gradients_by_reference(frame: _Frame, *arguments: Any) -> tuple[Tensor, ...]:
    with torch.autocast(arguments[2].device.type, enabled=False):
        return _pullback(
            lambda *own: _by_reference(frame, *own), arguments[2:], frame.needs, arguments[:2]
        )


class _Backward(torch.autograd.Function):
    """From the gradients of the output and h_n, and a call's tensors, to the wanted gradients."""

    @staticmethod
    def forward(frame: _Frame, *arguments: Any) -> tuple[Tensor, ...]:
        call, needs = frame.call(arguments[2:]), [*frame.needs[: frame.sources]]
        return tuple(_operators.gradients_of(call, arguments[:2], needs))

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], _: Any) -> None:
        context.frame = inputs[0]
        context.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(context: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        needs = context.needs_input_grad[1:]

        def first_gradients(*arguments: Any) -> tuple[Tensor, ...]:
            return _gradients_by_reference(context.frame, *arguments)

        found = iter(_pullback(first_gradients, context.saved_tensors, needs, incoming))
        return None, *[next(found) if need else None for need in needs]

    @staticmethod
    def vmap(info: Any, all_dims: Dims, frame: _Frame, *arguments: Any) -> Any:
        dims, samples = all_dims[1:], info.batch_size
        if _loop_pays(_one_sample(frame, dims[2:], arguments[2:]), samples, True):
            # torch.func's `apply` takes longer than a small call, and has nothing to do here.
            direct = is_plain_eager() and not _records(arguments)
            each = _Backward.forward if direct else _Backward.apply
            results = _each_sample(lambda *own: each(frame, *own), samples, dims, arguments)
        else:
            results = torch.vmap(lambda *own: _gradients_by_reference(frame, *own), (*dims,))(
                *arguments
            )
        return results, (0,) * len(results)


def _records(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
