"""The core as it is built: on its own, and with several instruction sets in one library."""

import platform
import re
import subprocess
from collections import defaultdict

import backends
import driver_cases
import pytest

from fused_gru import _cpu


@pytest.fixture
def driver():
    path = backends.BUILD / "tests" / "native" / "driver"
    if not path.exists():
        pytest.skip("the driver is not built; `make test` builds it")
    return path


def test_the_core_runs_without_python(driver, tmp_path):
    driver_cases.write(tmp_path / "cases", 40)
    best = getattr(_cpu, _cpu.best("")).instruction_set
    result = subprocess.run([driver, tmp_path / "cases", best], capture_output=True, text=True)
    assert result.stdout == f"{best}: 40 passed, 0 failed\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has several")
def test_newer_instructions_stay_in_their_namespaces():
    """Elsewhere they would stop an older processor, whichever kernels it had chosen."""
    command = ["objdump", "--disassemble", "--no-show-raw-insn", _cpu.__file__]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = defaultdict(set)
    for function in listing.split("\n\n"):
        name = function.partition("\n")[0]
        if "." in name:
            continue  # a compiler's specialised copy, which no other object file can link to
        owner = next((own for own in ("4avx2", "6avx512") if own in name), "shared")
        for kind, pattern in {"AVX": r":\tv[a-z]{3}", "AVX-512": r"%zmm|%k[0-7]"}.items():
            if re.search(pattern, function):
                found[owner, kind].add(name)
    assert found["4avx2", "AVX"] and found["6avx512", "AVX-512"]
    assert not found["shared", "AVX"] | found["shared", "AVX-512"] | found["4avx2", "AVX-512"]
