"""How the build decides on CUDA, with stand-ins for nvcc and nvidia-smi."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
NVCC = """[ "$1" = --list-gpu-code ] && echo sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 && exit
echo "$@" > "$0.arguments"
"""


@pytest.fixture
def configure(tmp_path):
    """Runs backend.cmake up to where it would enable the language."""

    def run(nvcc=NVCC, gpus="exit 9", **variables):
        for name, body in {"nvcc": nvcc, "nvidia-smi": gpus}.items():
            if body is not None:
                (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
                (tmp_path / name).chmod(0o755)
        script = tmp_path / "script.cmake"
        script.write_text(
            "cmake_minimum_required(VERSION 3.24)\n"
            'macro(enable_language)\nmessage(FATAL_ERROR "enabled CUDA")\nendmacro()\n'
            f'include("{ROOT}/csrc/cuda/backend.cmake")\n'
        )
        environment = {"PATH": str(tmp_path), "CUDACXX": str(tmp_path / "nvcc"), **variables}
        command = [CMAKE, "-P", script]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 compute_80 compute_90"),
        ({"gpus": "echo 9.0; echo 9.0; echo 8.6"}, "sm_90 sm_86 compute_90 compute_80"),
        ({"gpus": "echo 7.5"}, "sm_75 compute_75"),
        ({"gpus": "echo 13.0"}, "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 compute_80 compute_90"),
        ({"gpus": "echo 8.6", "TORCH_CUDA_ARCH_LIST": "7.0;7.5 9.0a"}, "sm_75 sm_90"),
        ({"TORCH_CUDA_ARCH_LIST": "Ampere;8.9+PTX"}, "sm_80 sm_86 sm_89 compute_80"),
    ],
    ids=str,
)
def test_architectures(configure, tmp_path, given, expected):
    assert "enabled CUDA" in configure(**given).stderr
    assert re.findall(r",code=(\w+)", (tmp_path / "nvcc.arguments").read_text()) == expected.split()


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"nvcc": None}, "nvcc was not found"),
        ({"nvcc": NVCC + "echo unsupported GNU version; exit 1"}, "unsupported GNU version"),
        ({"TORCH_CUDA_ARCH_LIST": "6.1"}, "sm_75"),
    ],
    ids=["missing", "broken", "old"],
)
def test_without_a_working_toolkit(configure, given, reason):
    result = configure(**given)
    assert result.returncode == 0
    assert "building the CPU kernels alone" in result.stderr and reason in result.stderr
    required = configure(**given, FUSED_GRU_CUDA="1")
    assert required.returncode != 0 and "FUSED_GRU_CUDA is 1, but" in required.stderr


def test_the_switch(configure):
    assert "CPU kernels alone: FUSED_GRU_CUDA is 0" in configure(FUSED_GRU_CUDA="0").stderr
    assert "must be 0, 1 or unset" in configure(FUSED_GRU_CUDA="yes").stderr
