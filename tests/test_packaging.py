"""Building and importing a checkout. The wheel stage of CI checks the built distributions."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from test_cuda_build import CMAKE

import fused_gru

ROOT = Path(__file__).parents[1]


def test_msvc_is_told_what_to_use_instead(tmp_path):
    (tmp_path / "msvc.cmake").write_text("set(MSVC 1)")
    command = [CMAKE, "-S", ROOT, "-B", tmp_path, f"-DCMAKE_PROJECT_INCLUDE={tmp_path}/msvc.cmake"]
    result = subprocess.run(command, capture_output=True, text=True)
    message = " ".join(result.stderr.split())
    assert result.returncode and "Install a wheel" in message and "CXX=clang++" in message


def test_the_changelog_starts_with_this_version():
    heading = re.search("^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert heading in (fused_gru.__version__, "Unreleased")


@pytest.mark.slow
def test_an_unbuilt_checkout_says_how_to_build(tmp_path):
    package = Path(fused_gru.__file__).parent
    shutil.copytree(package, tmp_path / "fused_gru", ignore=shutil.ignore_patterns("*.so"))
    result = subprocess.run(
        [sys.executable, "-c", "import fused_gru"], cwd=tmp_path, capture_output=True, text=True
    )
    message = result.stderr.splitlines()[-1]
    assert message.startswith("ImportError: fused_gru's kernels are not built")
    assert str(tmp_path) in message
    assert "`make build`" in message
