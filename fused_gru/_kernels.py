"""Loads the kernels, and calls them. csrc/python/bindings.cpp is the other side.

A backend has these functions:

    read(call)                              a descriptor, or a string that says why it refuses
    forward(descriptor, save, results)      the fields of Results; allocates them if given None
    read_backward(call, saved, gradients)   a descriptor, or a string
    backward(descriptor)
    explain(descriptor, training)
    empty_like_each(tensors, needs)         room for gradients, faster than torch.empty_like
    empty_cache()                           frees the buffers that it keeps; returns their bytes

One for the CPU also has these, from cpu_bindings.cpp and frozen_bindings.cpp:

    lacks_memory(descriptor)                whether `forward` should be given `states_only`
    quantized(matrix, takes_features)       the name of a dtype; for int8, also values and scales
    prepack(call, scales)                   the call's matrices, packed
    read_frozen(call, packed)               as `read`
    open_stream(call, packed, batch, threads)
"""

import importlib
from typing import Any

import torch
from torch import Tensor

from . import _gpu

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def _load_cpu_kernels() -> Any:
    try:
        module = importlib.import_module("._cpu", __package__)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"fused_gru's kernels are not built in {__file__.rpartition('/')[0]}. In the checkout, "
            "run `pip install -e .` or `make build`. After a plain `pip install .`, import it from "
            "another directory."
        ) from error
    # No newer than torch's own, so that ATEN_CPU_CAPABILITY applies here too.
    capability = torch.backends.cpu.get_cpu_capability()
    return getattr(
        module, module.best("baseline" if capability == "DEFAULT" else capability.lower())
    )


cpu = _load_cpu_kernels()
# For tensors on any device: aliases that keep their memory, whatever is assigned to `.data` later.
aliases_of = cpu.aliases_of


def empty_cache() -> int:
    """Frees the CPU buffers that wait to be used again, and returns their size in bytes."""
    return int(cpu.empty_cache())


def backend(input: Tensor) -> Any:
    return _gpu.kernels if input.is_cuda else cpu


def accepted(descriptor: Any) -> Any:
    """For a call that has no other route."""
    if isinstance(descriptor, str):
        raise RuntimeError(f"fused_gru's kernels cannot take this call: {descriptor}")
    return descriptor
