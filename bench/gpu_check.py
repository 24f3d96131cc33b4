"""The whole GPU check, with no network: build, tests, compute-sanitizer and the benchmark.

It goes on after a failure, ends within 8 minutes, and writes gpu_check.txt.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build" / "gpu"
SECONDS = 465
# The first-use self-check runs every kernel, on small problems.
SELF_CHECK = """import sys, torch
from fused_gru import _gpu, _gpu_check
print(torch.cuda.get_device_name(), "with torch", torch.__version__)
failures, (families, dtypes) = 0, map(str.split, sys.argv[1:])
for name in dtypes:
    print(name)
    device, dtype = torch.device("cuda", 0), getattr(torch, name)
    for family, faults in _gpu_check.run(_gpu.kernels, device, dtype, families).items():
        print(f"FAILED {family} in {name}: {faults}")
        failures += 1
sys.exit(failures)
"""
FAMILIES = "step block tile cluster grid"
ENVIRONMENT = os.environ | {
    "FUSED_GRU_CUDA": "1",
    "FUSED_GRU_BUILD": str(BUILD),
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
}


class Result(NamedTuple):
    name: str
    verdict: str
    seconds: float
    log: str


def pytest_runtest_logreport(report: Any) -> None:
    """As a pytest plugin, this module prints each failure at once, so a time-out loses none."""
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}")


def run(name: str, command: list[str], seconds: float) -> Result:
    start = time.monotonic()
    try:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
    except FileNotFoundError as error:
        return Result(name, "FAILED", 0, f"{error}\n")
    try:
        log = process.communicate(timeout=max(seconds, 1))[0]
        verdict = "FAILED" if process.returncode else "ok"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        log, verdict = process.communicate()[0], "TIMED OUT"
    print(f"{name}: {verdict}\n", end="", flush=True)  # one write, because stages run side by side
    return Result(name, verdict, time.monotonic() - start, log)


def checks() -> dict[str, list[str]]:
    """These run side by side."""
    python = sys.executable
    pytest = [python, "-m", "pytest", "-q", "-rs", "--tb=short", "-p", "no:cacheprovider"]
    # A test that hangs shows where.
    pytest += ["-p", "bench.gpu_check", "-o", "faulthandler_timeout=90"]
    commands = {
        "self-check": [python, "-c", SELF_CHECK, FAMILIES, "float32 float16 bfloat16 float64"],
        "primitives": [*pytest, "tests/test_cuda_primitives.py"],
        "parity": [*pytest, "tests/test_parity.py", "-k", "gpu"],
        "families": [*pytest, "tests/test_cuda_families.py", "-k", "gpu"],
        "device": [*pytest, "tests/test_cuda_device.py"],
    }
    # The slowest tool takes each family by itself.
    racechecks = {f"racecheck {family}": family for family in FAMILIES.split()}
    for name, families in {"memcheck": FAMILIES, "synccheck": FAMILIES, **racechecks}.items():
        # Without torch's cache each tensor is an allocation, whose bounds the sanitizer knows.
        commands[name] = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
        commands[name] += [f"--tool={name.split()[0]}", "--error-exitcode=1"]
        commands[name] += ["--report-api-errors=no", "--launch-timeout=0"]
        commands[name] += ["--kernel-name", "kns=fused_gru"]
        commands[name] += [python, "-c", SELF_CHECK, families, "float32 float16"]
    return commands


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("results"), help="folder for reports")
    output = parser.parse_args().output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + SECONDS

    def left() -> float:
        return deadline - time.monotonic()

    configure = ["cmake", "-B", str(BUILD), "-G", "Ninja", "-DFUSED_GRU_TESTS=ON"]
    building = {
        "configure": [*configure, f"-DPython_EXECUTABLE={sys.executable}"],
        "build": ["cmake", "--build", str(BUILD), "--target", "all", "_cuda_probe"],
        "install": ["cmake", "--install", str(BUILD), "--prefix", "."],
    }
    results = [run(name, command, left() - 120) for name, command in building.items()]
    with ThreadPoolExecutor(len(checks())) as pool:
        seconds = min(200, left() - 60)
        results += pool.map(lambda check: run(check[0], check[1], seconds), checks().items())
    benchmark = [sys.executable, "-m", "bench.gpu", "--families", f"--output={output}"]
    results.append(run("benchmark", [*benchmark, f"--seconds={left() - 25:.0f}"], left()))

    table = "\n".join(f"{r.name:20}{r.verdict:10}{r.seconds:5.0f} s" for r in results)
    logs = "".join(f"\n===== {result.name} =====\n{result.log}" for result in results)
    (output / "gpu_check.txt").write_text(f"{table}\n{logs}")
    failures = [line[:300] for line in logs.splitlines() if line.startswith("FAILED")]
    print(*failures[:30], *results[-1].log.splitlines()[-20:], sep="\n")
    print(table, output / "gpu_check.txt", sep="\n")
    sys.exit(any(result.verdict != "ok" for result in results))


if __name__ == "__main__":
    main()
