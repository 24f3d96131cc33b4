"""Builds a wheel, installs it beside real torch, and runs the tests that apply to it.

Windows runs under wine, and ARM under qemu. Arguments that are not listed here go to pytest.
"""

import argparse
import contextlib
import os
import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from . import wheels
from .targets import ROOT, RUNNING_PYTHON, TARGETS, WORK, Target, gcc_environment, run

UV_PLATFORMS = {
    "linux": "x86_64-manylinux_2_28",
    "arm": "aarch64-manylinux_2_28",
    "windows": "x86_64-pc-windows-msvc",
}
# These need a checkout, a compiler or other frameworks.
LEFT_OUT = "build c_library cuda_* docs examples keras libtorch onnx other_tools packaging"
# torch is so slow under qemu that only the tests of the kernels themselves run there.
ON_ARM = "cpu_numerics cpu_plans frozen_kernels native_boundary parity stored stream"
NEOVERSE_N1 = "CPU implementer: 0x41\nCPU architecture: 8\nCPU part: 0xd0c\n"


class Machine(NamedTuple):
    emulator: list[object]
    python: Path
    environment: dict[str, str]

    def run(self, *command: object) -> None:
        run(*self.emulator, *command, **self.environment)


def machine_for(target: Target, prefix: Path, packages: Path) -> Machine:
    if target.name == "linux":
        return Machine([], prefix / "bin/python", {})
    if target.name == "arm":
        sysroot = gcc_environment() / target.triple / "sysroot"
        emulator: list[object] = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", sysroot]
        emulator += ["-E", f"LD_LIBRARY_PATH={prefix}/lib"]  # for GCC's libraries
        # torch crashes on the host's own file. qemu looks in the sysroot first.
        (sysroot / "proc").mkdir(exist_ok=True)
        cores = (f"processor: {i}\n{NEOVERSE_N1}\n" for i in range(os.cpu_count() or 1))
        (sysroot / "proc/cpuinfo").write_text("".join(cores))
        return Machine(emulator, prefix / "bin/python", {})
    environment = {
        "WINEPREFIX": str(WORK / "wine"),
        "WINEDEBUG": "-all",
        # No installers for .NET and Gecko, and Microsoft's C runtime in place of wine's.
        "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b",
        "WINEPATH": f"Z:{prefix}/Library/bin;Z:{packages}/fused_gru/c/bin",
        "KMP_AFFINITY": "disabled",  # wine lacks what torch's OpenMP needs for it
    }
    (prefix / "DLLs/_wmi.pyd").unlink(missing_ok=True)  # and this module, which Python can spare
    # Python under wine fails on a terminal or a file as its output.
    piped = "bash", "-o", "pipefail", "-c", '"$@" </dev/null 2>&1 | cat', "-"
    machine = Machine([*piped, "wine"], prefix / "python.exe", environment)
    machine.run("winecfg", "-v", "win10")
    return machine


def install(target: Target, version: str, wheel: Path, torch: str) -> Path:
    """Returns the folder of the packages."""
    library = "Lib" if target.system == "Windows" else f"lib/python{version}"
    packages = target.python(version) / library / "site-packages"
    (excluded := WORK / "excluded.txt").write_text("triton\n")  # it compiles for GPUs only
    # uv takes the ABI from an interpreter that it can run.
    interpreter = TARGETS["linux"].python(version) / "bin/python"
    options = [f"--python={interpreter}", f"--python-platform={UV_PLATFORMS[target.name]}"]
    options += [f"--target={packages}", f"--excludes={excluded}", "--reinstall-package=fused-gru"]
    run("uv", "pip", "install", "-q", *options, wheel, torch, "pytest", "hypothesis", "expecttest")
    return packages


def check_c_library(target: Target, machine: Machine, packages: Path, folder: Path) -> None:
    """From a project that finds it as a user's would."""
    settings = [*target.cmake_settings(), f"-DCMAKE_PREFIX_PATH={packages}/fused_gru/c"]
    source = ROOT / "tests/native/c"
    run("cmake", "-S", source, "-B", folder, *settings, **target.compilers())
    run("cmake", "--build", folder)
    machine.run(folder / ("c_checks.exe" if target.system == "Windows" else "c_checks"))


def applies(tests: str, target: Target) -> bool:
    if target.name == "arm":
        return tests in ON_ARM.split()
    return not any(fnmatch(tests, pattern) for pattern in LEFT_OUT.split())


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m platforms.wheel_tests", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("system", choices=UV_PLATFORMS)
    parser.add_argument("--python", default=RUNNING_PYTHON, help="such as 3.15, or 3.14t")
    parser.add_argument("--torch", default="torch", help="a requirement, such as torch==2.11.*")
    flags, arguments = parser.parse_known_args()
    target = TARGETS[flags.system]
    wheel = wheels.build_wheel(target, flags.python, ROOT / "dist")
    packages = install(target, flags.python, wheel, flags.torch)
    machine = machine_for(target, target.python(flags.python), packages)

    # Away from the checkout, whose own package would hide the wheel's.
    folder = WORK / f"{target.name}-tests"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "tests", folder / "tests")
    for file in folder.glob("tests/test_*.py"):
        if not applies(file.stem.removeprefix("test_"), target):
            file.unlink()
    shutil.copy(ROOT / "pyproject.toml", folder)
    check_c_library(target, machine, packages, folder / "c")
    with contextlib.chdir(folder):
        machine.run(machine.python, "-m", "pytest", "-m", "not slow", *arguments)


if __name__ == "__main__":
    main()
