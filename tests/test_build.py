"""The core as it is built: on its own, and with several instruction sets in one library."""

import platform
import re
import subprocess
from collections import defaultdict
from pathlib import Path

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


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="reads its flags"
)
def test_it_sees_the_processor_as_linux_does():
    flags = set(re.search("flags.*", Path("/proc/cpuinfo").read_text())[0].split())
    assert hasattr(_cpu, "avx2") == (flags >= {"avx2", "fma", "f16c"})
    assert hasattr(_cpu, "avx512") == (flags >= {f"avx512{n}" for n in ("f", "vl", "bw", "dq")})
    cache = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
    if cache.exists():
        assert _cpu.l2_bytes == int(cache.read_text().strip("K\n")) << 10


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
