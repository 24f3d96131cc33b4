"""`python -m fused_gru`."""

import subprocess
import sys
from pathlib import Path

import pytest

import fused_gru
from fused_gru import __main__ as command
from fused_gru import _kernels

SMALL = ["--shape", "3", "2", "5", "17"]


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(command, "SECONDS_PER_FIGURE", 0)


def test_runs_as_a_module():
    result = subprocess.run(
        [sys.executable, "-m", "fused_gru", "--threads", "1"],
        cwd=Path(fused_gru.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"CPU kernels   {_kernels.cpu.instruction_set}\nthreads       1\nCUDA" in result.stdout
    assert result.stdout.count(" ok ") == len(command.SHAPES)


def test_one_shape_runs_on_the_kernels(kernels, capsys):
    assert command.main([*SMALL, "--layers", "2", "--bidirectional"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if " ok " in line]
    assert [row[:4] for row in rows] == [SMALL[1:]]
    assert kernels.passes["forward"] > kernels.passes["backward"] > 0


@pytest.mark.parametrize("factor", [1.0001, float("nan")])
@pytest.mark.parametrize("name", ["forward", "backward"])
def test_a_wrong_output_or_gradient_fails(kernels, capsys, name, factor):
    def faulty(*arguments):
        results = getattr(kernels.module, name)(*arguments)
        (results[0] if name == "forward" else gradients.pop().input).mul_(factor)
        return results

    def read_backward(*arguments):
        gradients.append(arguments[-1])
        return kernels.module.read_backward(*arguments)

    gradients, kernels.read_backward = [], read_backward
    setattr(kernels, name, faulty)
    assert command.main(SMALL) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags",
    [["--shape", "0", "1", "1", "1"], ["--layers", "two"], ["--device", "cuda:99"]],
    ids=" ".join,
)
def test_bad_flags_are_named(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(flags)
    assert f"argument {flags[0]}" in capsys.readouterr().err
