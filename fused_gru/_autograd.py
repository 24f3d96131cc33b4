"""The autograd Function around the kernels. Every fused route records its calls with this one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _cudnn, _kernels, _reference, _saving, _torch_internals
from ._call import Call, differentiable, gradients
from ._layouts import is_one_step
from ._torch_internals import is_batched_gradient, is_plain_eager, versions

Incoming = Sequence[Tensor | None]  # the gradients of the output and h_n


def is_needed(call: Call) -> bool:
    if not torch.is_grad_enabled():
        return False
    for weight in call.weights:
        if weight.requires_grad:
            return True
    return any(tensor is not None and tensor.requires_grad for tensor in differentiable(call))


def record(
    call: Call, forward: Callable[..., Any], argument: Any, reads_all: bool = False
) -> tuple[Tensor, Any, Any]:
    """Runs forward(argument, True, None), and returns the output, h_n and statistics.

    Backward must see the values that forward saw, even after `tensor.data = ...`. So it is given
    aliases of the tensors, which keep their memory and still notice edits in place. With
    `reads_all`, it reads even the weights that no gradient passes through.
    """
    sources = (*differentiable(call), *call.weights)
    # The alias of a leaf has no history, which is quicker to make. Second derivatives need one, and
    # _by_reference then adds it.
    aliases = _kernels.aliases_of(sources)
    input, hx = call.input, call.hx
    if input.is_cpu:
        # Where nn.GRU saves a copy or nothing, programs go on to `x += gru(x)[0]`, or to update a
        # state with copy_(). Saving a copy allows such edits here too.
        cast = call.mixed_dtypes and torch.is_autocast_enabled("cpu")
        is_copied = not call.cell and (call.batch_first or not input.is_contiguous())
        if cast or is_copied or not call.weights[0].requires_grad:
            aliases[0] = aliases[0].clone()
        if hx is not None and (cast or not call.weights[1].requires_grad):
            aliases[1] = aliases[1].clone()
    job = [call, forward, argument, aliases, reads_all]
    output, h_n = _apply(job, *sources)
    return output, h_n, job[-1]


class FusedStack(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, job: list[Any], *sources: Tensor | None) -> tuple[Any, ...]:
        call, forward, argument, aliases, reads_all = job
        output, h_n, statistics, saved = forward(argument, True, None)
        options, needs = _saving.options_of(call), context.needs_input_grad[1:]
        split = _saving.split(needs, options, is_one_step(call), reads_all)
        # Lengths and the like are small, and programs refill them for the next batch.
        constants = [t if t is None else t.clone() for t in _saving.constants_of(call)]
        graph = saved if type(saved) is _cudnn.Graph else None
        rest = (saved,) if graph is None else graph.take_tensors()
        # Never the output, which the caller may change in place.
        context.save_for_backward(*split.read(aliases), *constants, *rest)
        context.set_materialize_grads(False)
        # Editing a weight that backward does not read is no error, so autograd does not see those.
        unread = split.unread(aliases)
        context.state = options, needs, split, unread, versions(unread), graph
        job.append(statistics)  # they have no gradient, and each output costs autograd time
        return output, h_n

    @staticmethod
    @_torch_internals.never_a_graph
    def backward(context: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        options, needs, split, unread, _, graph = context.state
        if incoming[0] is None and incoming[1] is None:
            return (None,) * (1 + len(needs))
        tensors = unread + context.saved_tensors
        end = len(needs) + _saving.CONSTANT_COUNT
        sources, constants, saved = split.joined(tensors), tensors[len(needs) : end], tensors[-1]
        eager = is_plain_eager()
        if _needs_reference(incoming, eager):
            found = _by_reference(context, [*sources], constants, incoming)
        elif graph is not None:
            found = graph.backward(tensors[end:], incoming)
        else:
            if eager:
                call = _saving.restored(sources, constants, options)
                kernels = _kernels.backend(call.input)
                grads = kernels.empty_like_each(sources, needs)
                descriptor = kernels.read_backward(call, saved, gradients(incoming, grads))
                if not isinstance(descriptor, str):
                    kernels.backward(descriptor)
                    return None, *grads
            # For compilers and dispatch modes, and for tensors that the kernels cannot read as they
            # are. A compiled graph saves whatever the operator is given, so it gets no unread ones.
            blanks = [
                torch.zeros((), dtype=t.dtype, device=t.device).expand(t.shape) for t in unread
            ]
            sources = split.joined((*blanks, *tensors[len(blanks) :]))
            call = _saving.restored([*sources], constants, options)
            found = torch.ops.fused_gru.gru_backward(saved, *incoming, needs, *call)
        wanted = iter(found)
        return None, *[next(wanted) if need else None for need in needs]


_apply = _torch_internals.plain_apply(FusedStack)


def _needs_reference(incoming: Incoming, eager: bool) -> bool:
    """Whether the backward pass is itself differentiated, or runs for several gradients at once."""
    if torch.is_grad_enabled():
        return True
    if not eager and torch.compiler.is_dynamo_compiling():
        return False
    for grad in incoming:
        if grad is not None and is_batched_gradient(grad):
            return True
    return not eager and _torch_internals.is_transformed()


class _Connected(torch.autograd.Function):
    """The values of an alias, with the gradient going to the leaf that it was taken from."""

    generate_vmap_rule = True

    @staticmethod
    def forward(alias: Tensor, leaf: Tensor) -> Tensor:
        return alias.view_as(alias)

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def backward(_: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def _by_reference(
    context: Any, sources: list[Any], constants: Sequence[Any], incoming: Incoming
) -> Sequence[Tensor]:
    """Computes the forward pass again in plain torch, and differentiates that."""
    options, needs, _, unread, seen, _ = context.state
    if versions(unread) != seen:
        raise RuntimeError(
            "a weight needed for second derivatives or batched gradients has been modified by an "
            "inplace operation since the forward pass"
        )
    create_graph = torch.is_grad_enabled()
    tensors = [i for i, source in enumerate(sources) if source is not None]
    with torch.enable_grad(), torch.autocast(sources[0].device.type, enabled=False):
        for i, (node, _) in zip(tensors, context.next_functions, strict=True):
            if needs[i] and not sources[i].requires_grad:
                # A leaf may have been frozen since, and a view from no_grad mode has no node.
                if node is not None and node.variable.requires_grad:
                    sources[i] = _Connected.apply(sources[i], node.variable)
                else:
                    sources[i] = sources[i].detach().requires_grad_()
        results = _reference.run(_saving.restored(sources, constants, options))
    used: list[Any] = [pair for pair in zip(results, incoming, strict=False) if pair[1] is not None]
    return torch.autograd.grad(
        [result for result, _ in used],
        [source for source, need in zip(sources, needs, strict=True) if need],
        [grad for _, grad in used],
        create_graph=create_graph,
    )
