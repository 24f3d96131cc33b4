"""fused_gru.h, from C. tests/native/c has the programs."""

import os
import subprocess
from pathlib import Path

import backends
import pytest
import torch
from frozen_cases import FORMATS, prune_blocks

import fused_gru
from fused_gru import _cpu, freeze

ROOT = Path(__file__).parents[1]
PREFIX = Path(fused_gru.cmake_prefix_path)
LIBRARY = PREFIX / "lib" / "libfused_gru.so"

pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="`make test` builds the C library")


def test_the_checks_in_c():
    program = backends.BUILD / "tests" / "native" / "c" / "c_checks"
    result = subprocess.run([program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0 failed\n", "")


def test_it_exports_its_interface_and_needs_neither_python_nor_torch():
    listing = subprocess.run(["objdump", "-pT", LIBRARY], capture_output=True, text=True).stdout
    lines = [line.split() for line in listing.splitlines()]
    exported = {words[-1] for words in lines if ".text" in words}
    assert "fused_gru_run" in exported and all(name.startswith("fused_gru_") for name in exported)
    needed = " ".join(words[1] for words in lines if words[:1] == ["NEEDED"])
    assert "libc.so" in needed and not any(name in needed for name in ("python", "torch", "omp"))


def from_c(frozen, input, folder, language="c99"):
    frozen.write_header(folder / "model.h")
    command = [os.environ.get("CC", "cc"), "-x", language[:-2], f"-std={language}"]
    command += ["-Wall", "-Wextra", "-Werror", "-pedantic", ROOT / "tests/native/c/runner.c"]
    command += ["-I", folder, "-I", PREFIX / "include", "-o", folder / "runner"]
    command += ["-L", LIBRARY.parent, "-lfused_gru", f"-Wl,-rpath,{LIBRARY.parent}"]
    subprocess.run(command, check=True)
    arguments, data = [folder / "runner", *map(str, input.shape[:2])], input.numpy().tobytes()
    written = subprocess.run(arguments, input=data, capture_output=True, check=True).stdout
    return torch.frombuffer(bytearray(written), dtype=torch.float32).view(*input.shape[:2], -1)


@pytest.mark.parametrize("weights", FORMATS, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"bias": False},
        {"norm": "layer", "reset_after": False, "residual": True, "zoneout": 0.1},
        {"norm": "batch", "coupled_gates": True, "nonlinearity": "relu"},
        {"bidirectional": True, "residual": True},
    ],
    ids=str,
)
def test_a_header_gives_the_bits_of_python(monkeypatch, tmp_path, weights, options):
    backends.install(getattr(_cpu, _cpu.best("")), monkeypatch)
    layer = prune_blocks(fused_gru.GRU(128, 72, 2, **options), 0.3 if "norm" in options else 1)
    frozen, input = freeze(layer, weights), torch.randn(4, 3, 128)
    expected = frozen(input)[0] if layer.bidirectional else frozen.stream(3)(input)
    assert torch.equal(from_c(frozen, input, tmp_path), expected)


def test_a_cells_header_also_compiles_as_cpp(tmp_path):
    frozen, input = freeze(torch.nn.GRUCell(3, 5)), torch.randn(6, 2, 3)
    torch.testing.assert_close(from_c(frozen, input, tmp_path, "c++11"), frozen.stream(2)(input))


def test_header_names_and_refusals(tmp_path):
    layer = torch.nn.GRU(3, 5)
    freeze(layer).write_header(path := tmp_path / "2nd-model.h")
    assert "fused_gru_config _2nd_model =" in (text := path.read_text())
    with pytest.raises(ValueError, match="C identifier"):
        freeze(layer).write_header(path, "my model")
    with pytest.raises(ValueError, match=r"no torch\.float64"):
        freeze(layer.double()).write_header(path)
    assert path.read_text() == text
