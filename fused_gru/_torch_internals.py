"""Everything that this package takes from torch's private names.

Any torch release may drop one. Each has a stand-in that keeps results right: it gives the answer
that sends a call by the slower route, and warns once.
"""

import logging
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

PLAIN_TYPES = (Tensor, nn.Parameter)

_warned: set[str] = set()


def _find(path: str) -> Any:
    """torch.<path>, or None."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _assume(answer: Any, path: str) -> Any:
    if path not in _warned and not is_dynamo_compiling():
        _warned.add(path)
        message = f"this torch lacks torch.{path}, so some calls take a slower route"
        warnings.warn(f"fused_gru: {message}", stacklevel=2)
    return answer


def _function(path: str, stand_in_answer: Any) -> Callable[..., Any]:
    return _find(path) or (lambda *_: _assume(stand_in_answer, path))


are_transforms_active = _function("_C._are_functorch_transforms_active", True)
_transform_levels = _function("_C._functorch.get_interpreter_stack", None)
_dispatch_modes = _function("_C._len_torch_dispatch_stack", 1)
_function_modes = _function("_C._len_torch_function_stack", 1)
_pre_dispatch_modes = _function("_ops._len_torch_dispatch_stack_pre_dispatch", 1)
_graph_task = _function("_C._current_graph_task_id", -1)
_is_tracing = _function("_C._is_tracing", hasattr(torch.jit, "trace"))
is_any_autocast_enabled = _function("_C._is_any_autocast_enabled", True)
# Whether the backward pass that is running was given `retain_graph`.
keeps_graph = _function("_C._autograd._get_current_graph_task_keep_graph", True)
# Whether a gradient is one of several at once, as from `is_grads_batched`.
is_batched_gradient = _function("_C._functorch.is_legacy_batchedtensor", True)
# Declares one signature of a method to TorchScript.
script_overload = _find("_jit_internal._overload_method") or (lambda method: method)
_version_of = attrgetter("_version")
_has_forward_ad_level = hasattr(forward_ad, "_current_level")


# Only torch.compile reads these two marks. Without them it makes more graphs, to the same effect.


def never_a_graph[Function: Callable[..., Any]](function: Function) -> Function:
    """Dynamo may inline `function`, but a call that is left out of a graph runs wholly eagerly.

    Otherwise each helper below a graph break would become a graph of its own. Unlike
    torch.compiler.disable, this costs nothing per call and does not import Dynamo.
    """
    names = "set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP"
    mark, strategy, skip = (_find(f"_C._dynamo.eval_frame.{name}") for name in names)
    if None not in (mark, strategy, skip):
        mark(function.__code__, strategy(skip, skip))
    return function


def constant_in_graphs[Function: Callable[..., Any]](function: Function) -> Function:
    """torch.compiler.assume_constant_result, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_forward_ad() -> bool:
    """torch.func.jvp counts too."""
    if not _has_forward_ad_level:
        return bool(_assume(True, "autograd.forward_ad._current_level"))
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether forward AD or a torch.func transform is active."""
    return is_forward_ad() or are_transforms_active()


def has_only_grad_and_vmap() -> bool:
    """Whether all active transforms are of those two kinds, outside any compiler."""
    if is_captured() or is_forward_ad():
        return False
    levels = _transform_levels()
    return levels is not None and all(level.key().name in ("Grad", "Vmap") for level in levels)


@constant_in_graphs
def is_exporting() -> bool:
    """Traced as it is, this would be true in every graph of torch 2.11."""
    return torch.compiler.is_exporting()


def is_decomposing_for_others() -> bool:
    """Whether `run_decompositions` is recording operations. AOTInductor runs ours, so not there."""
    if not torch.compiler.is_exporting():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if get_proxy_mode() is None:
        return False
    if _find("_inductor.virtualized") is None:  # not imported, so not running
        return True
    return not _find("_inductor.virtualized.V.aot_compilation")


def destroy_library(library: torch.library.Library) -> None:
    """Takes its kernels out now. Without this name, that happens when it is collected."""
    getattr(library, "_destroy", lambda: None)()


def is_captured() -> bool:
    """Whether a compiler or a dispatch mode must see every operation."""
    if is_dynamo_compiling() or _dispatch_modes():
        return True
    # Modes that run before dispatch are slower to count, and always come with a function mode.
    return _function_modes() > 0 and _pre_dispatch_modes() > 0


def is_tracing() -> bool:
    """Whether torch.jit.trace is recording."""
    return not is_dynamo_compiling() and _is_tracing()


def is_plain_eager() -> bool:
    """Whether nothing is going on that a direct call of the kernels would bypass."""
    if is_dynamo_compiling() or _dispatch_modes() or _function_modes() or not _has_forward_ad_level:
        return not (is_captured() or is_transformed() or is_tracing())
    # The same without the nested calls, which would add 2% to a small step.
    return not (are_transforms_active() or forward_ad._current_level >= 0 or _is_tracing())


def backward_pass() -> int | None:
    """Which backward pass this thread is in, if any: a checkpoint computes again inside one."""
    task = _graph_task()
    return None if task == -1 else task


def versions(tensors: tuple[Tensor, ...]) -> list[int]:
    """Numbers that change whenever autograd sees a tensor edited in place."""
    try:
        return [*map(_version_of, tensors)]
    except (RuntimeError, AttributeError):  # tensors from inference mode have none
        return []


def is_placeholder(tensor: Tensor) -> bool:
    """Whether a tensor is one of those that torch's own tracers stand in for a plain tensor."""
    return type(tensor).__module__.startswith("torch._subclasses")


def parameters_by_name(module: nn.Module, names: list[str]) -> list[Tensor]:
    """Ten times as fast as getattr. Empty if one is None, pruned, parametrised or a buffer."""
    if is_dynamo_compiling():
        return []
    parameters, found = module._parameters, []
    for name in names:
        if (parameter := parameters.get(name)) is None:
            return []
        found.append(parameter)
    return found  # type: ignore[return-value]


def buffers_by_name(module: nn.Module, names: list[str]) -> list[Tensor]:
    """Ten times as fast as getattr."""
    buffers = module._buffers
    return [buffers[name] for name in names]  # type: ignore[misc]


def _computes_weight(hook: Any) -> bool:
    return isinstance(hook, (BasePruningMethod, WeightNorm, SpectralNorm))


def run_weight_hooks(module: nn.Module) -> None:
    """Brings the weights up to date that pruning and the older norms compute before each call."""
    for hook in filter(_computes_weight, module._forward_pre_hooks.values()):
        hook(module, ())


def forward_hooks(module: nn.Module) -> dict[str, Any]:
    """The attributes that hold a module's other hooks around `forward`."""
    found = {name: value for name, value in vars(module).items() if name.startswith("_forward_")}
    before = module._forward_pre_hooks.items()
    others = OrderedDict((key, hook) for key, hook in before if not _computes_weight(hook))
    return found | {"_forward_pre_hooks": others}


def flat_weights(layer: nn.GRU) -> list[Tensor]:
    """The weights that nn.GRU would use now.

    That is its list `_flat_weights`, which programs may assign. But if a weight has been replaced
    under its name since the list was made, nn.GRU makes the list again.
    """
    names, known = layer._flat_weights_names, layer._flat_weight_refs
    if not is_dynamo_compiling():
        parameters = layer._parameters
        for name, reference in zip(names, known):  # noqa: B905
            if reference is None or parameters.get(name, layer) is not reference():
                break
        else:
            return [*layer._flat_weights]  # type: ignore[list-item]
    named: list[Any] = [getattr(layer, name, None) for name in names]
    pairs = zip(named, known, strict=False)
    if not any(w is not None and ref is not None and ref() is not w for w, ref in pairs):
        return [*layer._flat_weights]  # type: ignore[list-item]
    # Weights with a history stay out of the list, because a layer cannot be copied with them.
    if is_plain_eager() and all(type(w) in PLAIN_TYPES and w.is_leaf for w in named):
        vars(layer).update(_flat_weights=[*named], _flat_weight_refs=[*map(weakref.ref, named)])
    return named


def cell_suffixes(layer: nn.GRU) -> list[str]:
    """What ends the names of each cell's weights: "_l0", "_l0_reverse" and so on."""
    return [names[0].removeprefix("weight_ih") for names in layer._all_weights]


def set_weight_names(layer: nn.GRU, cells: list[list[str]]) -> None:
    layer._all_weights = cells
    layer._flat_weights_names = [name for names in cells for name in names]
    layer._init_flat_weights()


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its preparations for torch.func, which take a microsecond."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def flop_formula[Function: Callable[..., Any]](operator: Any) -> Callable[[Function], Function]:
    """torch's `register_flop_formula`, whose module complains on import if triton is missing."""
    logger = logging.getLogger("torch.utils.flop_counter")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        from torch.utils.flop_counter import register_flop_formula
    finally:
        logger.disabled = was_disabled
    return register_flop_formula(operator, get_raw=True)  # type: ignore[return-value]
