"""`enable` and `disable`: torch's own GRU operators on our kernels, with no class changed."""

import threading
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _dispatch
from ._call import Call
from ._torch_internals import destroy_library, never_a_graph


def _stack(
    input: Tensor,
    hx: Tensor,
    weights: list[Tensor],
    bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    batch_sizes: Tensor | None = None,
) -> Call | None:
    # A Call has no count of layers, and takes unbatched input, which the operator does not.
    regular = len(weights) == layers * (2 + 2 * bias) * (1 + bidirectional) and 0 <= dropout <= 1
    if not regular or hx is None or hx.dim() != 3:
        return None
    flags = bias, bidirectional, batch_first, dropout, training
    return Call(input, hx, weights, None, None, None, None, *flags, batch_sizes=batch_sizes)


def _packed(data: Tensor, batch_sizes: Tensor, *arguments: Any) -> Call | None:
    return _stack(data, *arguments, False, batch_sizes)  # type: ignore[call-arg]


def _cell(input: Tensor, hx: Tensor, *weights: Any) -> Call | None:
    given = [weight for weight in weights if weight is not None]
    if len(given) == 3 or hx is None or hx.dim() != 2:
        return None
    return Call(input, hx, given, bias=len(given) == 4, cell=True)


def _kernel(name: str, as_call: Callable[..., Call | None]) -> Callable[..., Any]:
    original = torch.library.get_kernel(name, "CPU")  # the same for every device

    @never_a_graph
    def kernel(keys: Any, *arguments: Any) -> Any:
        call = as_call(*arguments)
        results = None if call is None else _dispatch.run_if_direct(call)
        if results is None:
            return original.call_boxed(keys, *arguments)
        return results[0] if as_call is _cell else results

    return kernel


_OPERATORS: dict[str, Callable[..., Call | None]] = {
    "aten::gru.input": _stack,
    "aten::gru.data": _packed,
    "aten::gru_cell": _cell,
}
_lock = threading.RLock()
_library: torch.library.Library | None = None
_holders: set[object] = set()
# Another thread may have looked a kernel up just before it was taken out, and be waiting for the
# GIL inside it. The dispatcher would free it under that thread.
_recent_kernels: deque[Any] = deque(maxlen=300)


def _follow_holders() -> None:
    global _library
    if _holders and _library is None:
        _library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, as_call in _OPERATORS.items():
                # On a device's own key, exporters would no longer decompose the operator.
                key = "CompositeImplicitAutograd"
                _library.impl(name, _kernel(name, as_call), key, with_keyset=True)
                _recent_kernels.append(torch.library.get_kernel(name, "CPU"))
    elif not _holders and _library is not None:
        destroy_library(_library)
        _library = None


class Enabled:
    """What `enable` returns. As a context manager, it takes that one call back on exit."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        with _lock:
            _holders.discard(self)
            _follow_holders()


def enable() -> Enabled:
    """Runs every nn.GRU and nn.GRUCell of this process on the fused kernels, in all threads.

    That includes subclasses and layers that are built or loaded later. It lasts until `disable`,
    or as a context manager until the last such block ends.
    """
    holder = Enabled()
    with _lock:
        _holders.add(holder)
        _follow_holders()
    return holder


def disable() -> None:
    """Takes back every `enable`."""
    with _lock:
        _holders.clear()
        _follow_holders()


def is_enabled() -> bool:
    return _library is not None
