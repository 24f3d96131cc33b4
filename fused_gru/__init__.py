"""A drop-in `torch.nn.GRU` on fused CPU and CUDA kernels."""

from pathlib import Path

from . import functional
from ._explanation import explain
from ._kernels import empty_cache
from .conversion import convert, revert
from .frozen import FrozenGRU, FrozenGRUCell, freeze
from .interception import disable, enable
from .modules import GRU, GRUCell

__version__ = "0.2.0"
# The folder with the C library: its header, its binary and its CMake package.
cmake_prefix_path = str(Path(__file__).with_name("c"))

__all__ = [
    "GRU",
    "FrozenGRU",
    "FrozenGRUCell",
    "GRUCell",
    "cmake_prefix_path",
    "convert",
    "disable",
    "empty_cache",
    "enable",
    "explain",
    "freeze",
    "functional",
    "revert",
]
