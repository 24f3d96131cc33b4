"""What the options add to torch's modules: attributes, parameters and a state dict entry."""

import inspect
import math
import numbers
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from . import _migrations
from ._call import OPTIONS, weight_names

# Either norm multiplies the state's gradient by about gain / std(W_hh h) at every step. From about
# 0.2 on, that makes it grow without bound on long sequences for some sizes and options.
INITIAL_GAIN = 0.1
# Options that change what a layer computes in eval mode, and that its parameters do not give away.
_HIDDEN_OPTIONS = ("reset_after", "residual", "zoneout", "nonlinearity")


def check_options(**options: object) -> None:
    """Raises for a bad value of dropout or of an option in OPTIONS."""
    for name, value in options.items():
        if name == "norm":
            if value not in (None, "layer", "batch"):
                raise ValueError(f"norm should be None, 'layer' or 'batch', got {value!r}")
        elif name == "nonlinearity":
            if value not in ("tanh", "relu"):
                raise ValueError(f"nonlinearity should be 'tanh' or 'relu', got {value!r}")
        elif name in ("dropout", "recurrent_dropout", "zoneout"):
            real = isinstance(value, (float, numbers.Real)) and not isinstance(value, bool)
            if not (real and 0 <= value <= 1):  # type: ignore[operator]
                raise ValueError(f"{name} should be a number in range [0, 1], got {value!r}")
        elif not isinstance(value, bool):
            raise TypeError(f"{name} should be of type bool, got: {type(value).__name__}")


class HasOptions(nn.Module):
    """Shows the options as attributes.

    A subclass that was written for nn.GRU may use the same names, or any other, for its own ends.
    So the names that this class adds all start with the package's.
    """

    # The options that were given or assigned. Copies share the dict, so it is replaced, not edited.
    _fused_gru_options: dict[str, Any] = {}  # noqa: RUF012

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in OPTIONS:
                raise
            return option(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in OPTIONS or _is_users_own(self, name, value):
            super().__setattr__(name, value)
        elif name in ("norm", "coupled_gates") and value != option(self, name):
            raise AttributeError(f"{name} decides the parameters, so only the constructor sets it")
        else:
            set_options(self, {name: value})

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_fused_gru_options" not in state:
            state = dict(state)
            state["_fused_gru_options"] = _migrations.options_of_format_1(state, _is_subclass(self))
        super().__setstate__(state)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the weights and biases as torch does, and resets the norm's tensors."""
        bound = 1.0 / math.sqrt(self.hidden_size) if self.hidden_size > 0 else 0
        for name, tensor in (*self.named_parameters(), *self.named_buffers()):
            if (start := _start_of(name)) is not None:
                tensor.fill_(start)
            elif isinstance(tensor, nn.Parameter):
                nn.init.uniform_(tensor, -bound, bound)

    def extra_repr(self) -> str:
        changed = changed_options(self).items()
        return super().extra_repr() + "".join(f", {name}={value!r}" for name, value in changed)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if marker := _marker(self):
            like = next(self.parameters(), torch.ones(()))
            destination[prefix + marker] = torch.ones((), dtype=like.dtype, device=like.device)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        _, _, _, unexpected_keys, _ = arguments
        if (marker := _marker(self)) and prefix + marker in unexpected_keys:
            unexpected_keys.remove(prefix + marker)


def option(module: HasOptions, name: str) -> Any:
    return module._fused_gru_options.get(name, OPTIONS[name])


def changed_options(module: HasOptions) -> dict[str, Any]:
    """The module's options that torch lacks, where they are not at their defaults."""
    values = {name: option(module, name) for name in OPTIONS}
    return {name: value for name, value in values.items() if value != OPTIONS[name]}


def set_options(module: nn.Module, options: dict[str, Any]) -> None:
    check_options(**options)
    typed = {name: float(v) if type(OPTIONS[name]) is float else v for name, v in options.items()}
    vars(module)["_fused_gru_options"] = vars(module).get("_fused_gru_options", {}) | typed


def mark_as_leaf(layer: nn.Module) -> None:
    """torch.fx records a layer as one node, and leaves its hooks alone, if it is from torch.nn."""
    layer.__module__ = nn.GRU.__module__


def _marker(module: HasOptions) -> str:
    """The key that a state dict has for the options, such as "options_reset_after_False".

    Any other layer finds that key unexpected. The options are in the key and not in its tensor, so
    that the error names them, and so that casting or averaging state dicts does no harm.
    """
    changed = changed_options(module)
    if getattr(module, "num_layers", 1) == 1:
        changed.pop("residual", None)
    words = [f"_{name}_{changed[name]}" for name in _HIDDEN_OPTIONS if name in changed]
    return "options" + "".join(words).replace(".", "p") if words else ""


def _is_subclass(module: HasOptions) -> bool:
    return type_before_parametrizations(module).__module__ != f"{__package__}.modules"


def _is_users_own(module: HasOptions, name: str, value: Any) -> bool:
    """Whether an assignment to an option's name means an attribute that the user's code reads."""
    exists = name in vars(module) or hasattr(type(module), name)
    if exists or any(isinstance(v, (nn.Module, Tensor)) for v in (value, getattr(module, name))):
        return True
    if name in module._fused_gru_options or not _is_subclass(module):
        return False
    # The subclass never passed this option on, so its own methods do not know that there is one.
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next(f for f in frames if f.f_code.co_name not in ("_is_users_own", "__setattr__"))
    code = caller.f_code
    if code.co_argcount == 0 or caller.f_locals.get(code.co_varnames[0]) is not module:
        return False
    if isinstance(value, (bool, int, float, str)) and value != OPTIONS[name]:
        warnings.warn(
            f"{type(module).__name__} sets an attribute of its own, which leaves the option {name} "
            f"at {OPTIONS[name]!r}. To set the option, pass it to super().__init__().",
            stacklevel=3,
        )
    return True


def _start_of(name: str) -> float | None:
    """The initial value of a norm's tensor. A gain may be pruned or parametrised."""
    if "gain_hh" in name:
        return INITIAL_GAIN
    if name.startswith(("running_mean_hh", "running_var_hh")):
        return float(name.startswith("running_var_hh"))
    return None


@contextmanager
def building(module: HasOptions, options: dict[str, Any]) -> Iterator[None]:
    """Goes around torch's constructor and `adapt_cell`.

    It holds back torch's call of `reset_parameters`, which a subclass may override, until the
    tensors are the final ones.
    """
    set_options(module, options)
    vars(module)["reset_parameters"] = lambda: None
    try:
        yield
    finally:
        del vars(module)["reset_parameters"]
    mark_as_leaf(module)
    module.reset_parameters()


def adapt_cell(module: Any, suffix: str) -> list[str]:
    """Gives one of torch's cells the tensors that the options call for, and returns their names."""
    names = [name + suffix for name in weight_names(module.bias, option(module, "norm"))]
    like, coupled = getattr(module, names[1]), option(module, "coupled_gates")
    rows = (2 if coupled else 3) * module.hidden_size
    for name in names:
        if name.startswith("running"):
            module.register_buffer(name, like.new_full((rows,), _start_of(name)))
        elif name.startswith("gain"):
            setattr(module, name, nn.Parameter(like.new_full((rows,), _start_of(name))))
        elif coupled:
            shape = rows, *getattr(module, name).shape[1:]
            setattr(module, name, nn.Parameter(like.new_empty(shape)))
    return names
