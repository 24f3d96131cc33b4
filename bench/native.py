"""Compiles and loads the benchmarks' own C++."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


def load(*arguments: str | Path) -> ctypes.CDLL:
    """Builds a shared library from the compiler's arguments."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "library.so"
        compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O3", "-shared", "-fPIC"]
        subprocess.run([*compiler, *map(str, arguments), "-o", str(library)], check=True)
        return ctypes.CDLL(str(library))
