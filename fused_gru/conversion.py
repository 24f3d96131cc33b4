"""Swapping a model's layers between torch's classes and ours, in place."""

import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from ._options import changed_options, mark_as_leaf, set_options
from .interception import is_enabled
from .modules import GRU, GRUCell

_FUSED: dict[type, type] = {nn.GRU: GRU, nn.GRUCell: GRUCell}
_TORCH = {fused: original for original, fused in _FUSED.items()}


def _layers(model: nn.Module, classes: dict[type, type]) -> list[tuple[str, Any, type]]:
    """Each layer of exactly one of these classes, with its name and the class that it maps to."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    typed = ((name, m, type_before_parametrizations(m)) for name, m in model.named_modules())
    return [(name, module, classes[cls]) for name, module, cls in typed if cls in classes]


def rebase(module: nn.Module, cls: type) -> None:
    # A parametrised module has a class of its own for the properties, which its copies share.
    if is_parametrized(module):
        cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(module))))
    module.__class__ = cls


def _left_slow(model: nn.Module) -> Iterator[tuple[str, str]]:
    """The name and the kind of each GRU that runs torch's own operator."""
    for name, module in model.named_modules():
        if isinstance(module, (*_FUSED,)) and not isinstance(module, (*_TORCH,)):
            yield name, type(module).__name__
        elif (scripted := getattr(module, "original_name", None)) in ("GRU", "GRUCell"):
            yield name, f"a scripted {scripted}"


def convert[Model: nn.Module](model: Model) -> Model:
    """Makes every nn.GRU and nn.GRUCell in `model` a fused one, and returns `model`.

    The layers stay the same objects, with their parameters, hooks and mode. Subclasses of torch's
    classes and scripted layers are left alone, with a warning unless `enable` already reaches them.
    """
    for _, module, cls in _layers(model, _FUSED):
        rebase(module, cls)
        mark_as_leaf(module)
        set_options(module, {})
    slow = [f"{name or 'the layer'} ({kind})" for name, kind in _left_slow(model)]
    if slow and not is_enabled():
        warnings.warn(
            f"fused_gru.convert cannot change the class of {', '.join(slow)}. "
            "fused_gru.enable() runs such layers on the fused kernels too.",
            stacklevel=2,
        )
    return model


def revert[Model: nn.Module](model: Model) -> Model:
    """The inverse of `convert`. Where torch lacks an option: ValueError, and no change at all."""
    layers = _layers(model, _TORCH)
    for name, module, _ in layers:
        if options := changed_options(module):
            raise ValueError(f"torch cannot express {options} in {name or 'the layer'}")
    for _, module, cls in layers:
        for attribute in ("_fused_gru_options", "__module__"):
            vars(module).pop(attribute, None)
        rebase(module, cls)
    return model
