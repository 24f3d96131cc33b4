"""From a model's live layers to the tensors that frozen ones store."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from . import _kernels, _lowering, _torch_internals
from ._call import Call, weight_names
from ._options import set_options
from .conversion import rebase
from .modules import GRU, GRUCell

SCALE = "_scale"  # ends the name of an int8 matrix's scales
_FORMATS = (torch.float32, torch.float16, torch.bfloat16, torch.int8)


def check_dtype(weights: object) -> None:
    if weights is not None and weights not in _FORMATS:
        kind = ValueError if isinstance(weights, torch.dtype) else TypeError
        raise kind(f"weights must be one of {', '.join(map(str, _FORMATS))}, got {weights!r}")


@torch.inference_mode(False)
def copy_for_inference(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    # Pruning and the like leave tensors with a history in a module, which deepcopy refuses.
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            for tensor in value if isinstance(value, (list, tuple)) else [value]:
                if isinstance(tensor, Tensor) and not tensor.is_leaf:
                    memo[id(tensor)] = tensor.detach().clone()
    return copy.deepcopy(model, memo).eval().cpu().requires_grad_(False)


def live_layers(model: nn.Module) -> list[tuple[str, Any]]:
    """The model's GRUs and cells by name, made ours. Warns of those with code of their own."""
    found = []
    for name, layer in model.named_modules():
        if not isinstance(layer, (nn.GRU, nn.GRUCell)):
            continue
        ours, kind = (
            GRU if isinstance(layer, nn.GRU) else GRUCell,
            type_before_parametrizations(layer),
        )
        if own := _additions(layer, kind, ours):
            problem = f"{kind.__name__} has its own `{own[0]}`, which a frozen layer would lack"
            if layer is model:
                raise TypeError(problem)
            warnings.warn(f"freeze leaves {name} as it is: {problem}", stacklevel=3)
            continue
        rebase(layer, ours)
        set_options(layer, {})
        found.append((name, layer))
    return found


def _additions(layer: nn.Module, kind: type, ours: type) -> list[str]:
    """The names of a layer's own `forward`, public methods, tensors and submodules."""
    defined = {name for base in kind.__mro__ if base not in ours.__mro__ for name in vars(base)}
    names = {name for name in defined if not (name.startswith("_") or hasattr(ours, name))}
    names |= {*defined, *vars(layer)} & {"forward", "__call__"}
    members = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    usual = *weight_names(True, "batch"), "parametrizations"
    names |= {name for name, _ in (*members, *layer.named_children()) if not name.startswith(usual)}
    return sorted(names)


@torch.no_grad()
def eval_call(layer: GRU | GRUCell) -> Call:
    """The layer's weights as its next call in eval mode would use them, with batch norm folded."""
    _torch_internals.run_weight_hooks(layer)
    call = layer._fused_gru_call(torch.empty(0, device="cpu"))._replace(training=False)
    if not all(isinstance(w, Tensor) and w.dtype in _kernels.DTYPES for w in call.weights):
        raise ValueError("each weight must be a tensor of real floating-point numbers")
    folded = _lowering.with_kernel_weights(call)
    if folded.norm != call.norm:  # folding widens 16-bit weights
        dtype = call.weights[1].dtype
        folded.weights[1::4] = [weight.to(dtype) for weight in folded.weights[1::4]]
    return folded


def replace(layer: nn.Module, frozen: nn.Module) -> None:
    """Turns the layer itself into the frozen one, so that every reference to it follows."""
    kept = {
        name: value
        for name, value in vars(layer).items()
        if not (name.startswith("_") or isinstance(value, Tensor) or hasattr(type(frozen), name))
    }
    kept |= vars(frozen) | _torch_internals.forward_hooks(layer)
    vars(layer).clear()
    object.__setattr__(layer, "__class__", type(frozen))
    vars(layer).update(kept)


@torch.inference_mode(False)
def stored(tensors: dict[str, Tensor], weights: torch.dtype) -> dict[str, Tensor]:
    """Copies of a layer's floating tensors in a format, with the scales of each int8 matrix."""
    wide = torch.promote_types(weights, torch.float32)
    result = {}
    for name, tensor in tensors.items():
        dtype = weights if tensor.dim() == 2 else wide
        if dtype == torch.int8 and tensor.numel() > 0:
            tensor = tensor.detach().to("cpu", torch.float32).contiguous()
            if not tensor.isfinite().all():
                raise ValueError(f"{name} has values that are not finite")
            takes_features = name.removesuffix("_reverse") in ("weight_ih", "weight_ih_l0")
            kind, values, scales = _kernels.cpu.quantized(tensor, takes_features)
            if kind == "int8":
                result[name], result[name + SCALE] = values, scales
                continue
            dtype = getattr(torch, kind)
        result[name] = tensor.detach().to("cpu", dtype, copy=True).contiguous()
        if not torch.equal(result[name].isinf(), tensor.isinf().cpu()):
            raise ValueError(f"{name} has values too large for {dtype}")
    return result


@torch.inference_mode(False)
def loaded(
    own: dict[str, Tensor], given: dict[str, Any], weights: torch.dtype
) -> tuple[dict[str, Tensor], torch.dtype]:
    """A frozen layer's buffers and format after it takes what fits of a state dict.

    A dict with int8 matrices is taken as it is. Any other is converted to the layer's format.
    """
    names = [name for name in own if not name.endswith(SCALE)]
    fitting = {n: given[n] for n in names if getattr(given.get(n), "shape", 0) == own[n].shape}
    for name, tensor in fitting.items():  # a cast of the whole dict makes floats of int8 values
        if tensor.is_floating_point() and name + SCALE in given:
            fitting[name] = tensor.float() * given[name + SCALE].float().unsqueeze(1)
    quantized = [name for name, tensor in fitting.items() if not tensor.is_floating_point()]
    for name in quantized:
        scales = given.get(name + SCALE)
        if fitting[name].dtype != torch.int8 or getattr(scales, "shape", 0) != own[name].shape[:1]:
            raise RuntimeError(f"{name} must be floating, or int8 with a scale for each row")
    if quantized:
        weights = torch.int8
        taken = {n: t if t.dim() == 2 else t.float() for n, t in fitting.items()}
        taken |= {name + SCALE: given[name + SCALE].float() for name in quantized}
        taken = {n: t.detach().to("cpu", copy=True).contiguous() for n, t in taken.items()}
    else:
        taken = stored(fitting, weights)
    result: dict[str, Tensor] = {}
    for name in names:
        source = taken if name in taken else own
        result |= {key: source[key] for key in (name, name + SCALE) if key in source}
    return result, weights
