"""The systems that wheels are built for, with a compiler and a Python for each."""

import os
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
WORK = ROOT / "build" / "platforms"
# Such as "3.14", or "3.14t" if it is free-threaded.
RUNNING_PYTHON = sysconfig.get_python_version() + sysconfig.get_config_var("abi_thread")
# The sysroots decide the oldest glibc that a wheel runs on. torch's own wheels need 2.28.
GCC = [
    "gxx_impl_linux-64=15.2",
    "gxx_impl_linux-aarch64=15.2",
    "sysroot_linux-64=2.28",
    "sysroot_linux-aarch64=2.28",
]


def run(*command: object, **environment: str) -> None:
    """Ends the program if the command fails, which has then said why."""
    words = [*map(str, command)]
    if status := subprocess.run(words, env=os.environ | environment).returncode:
        sys.exit(f"{words[0]} failed with status {status}")


def conda_environment(name: str, platform: str, *packages: str) -> Path:
    prefix = WORK / name
    if not (prefix / "complete").exists():
        source = "--override-channels", "--channel=conda-forge", f"--platform={platform}"
        command = "micromamba", "create", "--yes", "--no-pyc", f"--prefix={prefix}", *source
        run(*command, *packages, CONDA_OVERRIDE_OSX="11.0")
        (prefix / "complete").touch()
    return prefix


def gcc_environment() -> Path:
    prefix = conda_environment("gcc", "linux-64", *GCC)
    # These would make each binary look for its libraries in this folder.
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        specs.unlink()
    return prefix


def zig_folder() -> Path:
    return Path(str(distribution("ziglang").locate_file("ziglang")))


class Target(NamedTuple):
    name: str
    system: str  # CMake's names for these two
    processor: str
    triple: str  # the compiler's name for it
    conda: str  # conda's

    def python(self, version: str) -> Path:
        """The prefix of its Python."""
        package = f"python={version.removesuffix('t')}=*_cp{version.replace('.', '')}"
        return conda_environment(f"{self.name}-python-{version}", self.conda, package)

    def compilers(self) -> dict[str, str]:
        """As environment variables. Each links the C++ library statically."""
        if self.system == "Linux":
            # torch's exceptions pass only through code that shares its unwinder, which is GCC's.
            tools = gcc_environment() / "bin" / self.triple
            flags = "-static-libstdc++ -Wl,--exclude-libs,ALL -s"
            return {"CC": f"{tools}-gcc", "CXX": f"{tools}-g++", "LDFLAGS": flags}
        zig = zig_folder() / "zig"
        # zig takes minutes to build its libraries, and without -O would build a second set.
        flags = f"-target {self.triple} -g0 -O3"
        return {"CC": f"{zig} cc {flags}", "CXX": f"{zig} c++ {flags}", "LDFLAGS": "-s"}

    def notices(self) -> dict[str, Path]:
        """The licences of what its binaries contain. Those of the C++ libraries ask for none."""
        files = distribution("pybind11").files or []
        found = {"pybind11": Path(next(file for file in files if file.name == "LICENSE").locate())}
        if self.system != "Linux":
            found["zig"] = zig_folder() / "LICENSE"  # for the compiler's runtime
        if self.system == "Windows":
            found["mingw-w64"] = zig_folder() / "lib/libc/mingw/COPYING"
        return found

    def cmake_settings(self) -> list[str]:
        return [
            "-GNinja",
            "--log-level=WARNING",
            f"-DCMAKE_SYSTEM_NAME={self.system}",
            f"-DCMAKE_SYSTEM_PROCESSOR={self.processor}",
            "-DCMAKE_BUILD_TYPE=Release",
            "-DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY",  # CMake's trials need not link
        ]

    def wheel_tag(self, version: str) -> str:
        abi = f"cp{version.replace('.', '')}"
        system = {"Linux": "manylinux_2_28", "Windows": "win", "Darwin": "macosx_11_0"}[self.system]
        return f"{abi.removesuffix('t')}-{abi}-{system}_{self.processor.lower()}"


TARGETS = {
    target.name: target
    for target in [
        Target("linux", "Linux", "x86_64", "x86_64-conda-linux-gnu", "linux-64"),
        Target("arm", "Linux", "aarch64", "aarch64-conda-linux-gnu", "linux-aarch64"),
        Target("windows", "Windows", "AMD64", "x86_64-windows-gnu", "win-64"),
        Target("macos", "Darwin", "arm64", "aarch64-macos.11.0", "osx-arm64"),
    ]
}
