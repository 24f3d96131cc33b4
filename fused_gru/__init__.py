"""A drop-in `torch.nn.GRU` on fused CPU and CUDA kernels."""

from . import functional
from ._explanation import explain
from ._kernels import empty_cache
from .conversion import convert, revert
from .frozen import FrozenGRU, FrozenGRUCell, freeze
from .interception import disable, enable
from .modules import GRU, GRUCell

__all__ = [
    "GRU",
    "FrozenGRU",
    "FrozenGRUCell",
    "GRUCell",
    "convert",
    "disable",
    "empty_cache",
    "enable",
    "explain",
    "freeze",
    "functional",
    "revert",
]
