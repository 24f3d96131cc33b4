"""Builds CPU wheels. Each system keeps one build folder, so its kernels are compiled once."""

import argparse
import functools
import itertools
import shutil
import sys
import tempfile
from pathlib import Path

import pybind11
from pyproject_hooks import quiet_subprocess_runner

from build import ProjectBuilder

from .targets import ROOT, RUNNING_PYTHON, TARGETS, WORK, Target, run

COMPILE_ONLY = [
    "-DCMAKE_CXX_FLAGS=-c",  # or CMake links a program to identify the compiler
    "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -fno-sanitize=undefined -Dalways_inline=",
    "-DCMAKE_CXX_LINKER_LAUNCHER=true",
]


def compile_in(folder: Path, target: Target, version: str, *settings: str) -> None:
    """Builds the extension module and the C library."""
    python = target.python(version)
    found = {
        "pybind11_ROOT": pybind11.get_cmake_dir(),
        "Python_FIND_ABI": "ANY;ANY;ANY;ANY",  # the last admits a free-threaded one
        "Python_INCLUDE_DIR": next(python.glob("include/**/Python.h")).parent,
    }
    if target.system == "Windows":
        found["Python_LIBRARY"] = python / "libs" / f"python{version.replace('.', '')}.lib"
    if target.system == "Darwin":
        found["CMAKE_MODULE_LINKER_FLAGS"] = "-shared -s"  # zig cannot link a bundle
    # Neither the Python nor the settings of the last build may reach this one.
    flags = ["-U*Python*", "-UCMAKE_CXX_FLAGS_RELEASE", "-UFUSED_GRU_*"]
    flags += [*(f"-D{name}={value}" for name, value in found.items()), *settings]
    environment = {"FUSED_GRU_CUDA": "0", **target.compilers()}
    run("cmake", "-S", ROOT, "-B", folder, *target.cmake_settings(), *flags, **environment)
    run("cmake", "--build", folder, "--target", "_cpu", "fused_gru")


def build_wheel(target: Target, version: str, output: Path, *settings: str) -> Path:
    folder, tag = WORK / target.name, target.wheel_tag(version)
    compile_in(folder, target, version, *settings)
    with tempfile.TemporaryDirectory() as temporary:
        stage = Path(temporary)
        run("cmake", "--install", folder, "--prefix", stage)
        for source in (*ROOT.glob("fused_gru/*.py"), ROOT / "fused_gru/py.typed"):
            shutil.copy(source, stage / "fused_gru")
        info = shutil.copytree(metadata(), stage / metadata().name)
        for name, notice in target.notices().items():
            shutil.copy(notice, info / "licenses" / f"LICENSE.{name}")
        (info / "WHEEL").write_text(f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n")
        output.mkdir(parents=True, exist_ok=True)
        run(sys.executable, "-m", "wheel", "pack", stage, "--dest-dir", output)
    return output / f"{metadata().stem}-{tag}.whl"


@functools.cache
def metadata() -> Path:
    """The .dist-info folder, from the project's own build backend."""
    builder = ProjectBuilder(ROOT, runner=quiet_subprocess_runner)
    return Path(builder.metadata_path(WORK / "metadata"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m platforms.wheels", description=__doc__)
    add = parser.add_argument
    add("--systems", nargs="+", choices=TARGETS, default=[*TARGETS])
    add("--pythons", nargs="+", default=[RUNNING_PYTHON], help="such as 3.15, or 3.14t")
    add("--output", type=Path, default=ROOT / "dist")
    add("--compile-only", action="store_true", help="a quick check, with no linking and no wheel")
    add("-D", action="append", default=[], metavar="NAME=VALUE", help="a setting for CMake")
    flags = parser.parse_args()
    settings = [f"-D{setting}" for setting in flags.D]
    wheels = [*itertools.product(map(TARGETS.__getitem__, flags.systems), flags.pythons)]
    for target, version in wheels:
        target.python(version)  # one that does not exist is reported before any long build
    for target, version in wheels:
        if flags.compile_only:
            compile_in(WORK / f"{target.name}-objects", target, version, *COMPILE_ONLY, *settings)
        else:
            build_wheel(target, version, flags.output, *settings)


if __name__ == "__main__":
    main()
