"""A drop-in `torch.nn.GRU` on fused CPU and CUDA kernels."""

from . import functional
from ._explanation import explain
from .conversion import convert, revert
from .modules import GRU, GRUCell

__all__ = ["GRU", "GRUCell", "convert", "explain", "functional", "revert"]
