"""Runs a Python script or module unchanged, with every GRU in it on the fused kernels.

python -m fused_gru.run train.py --epochs 3
python -m fused_gru.run -m package.train --epochs 3
"""

import multiprocessing
import os
import runpy
import sys
from typing import Any

from .interception import enable


def _enable_here_and_in_children() -> "_Inherited":
    enable()
    return _Inherited()


class _Inherited:
    """multiprocessing sends a process's configuration on to each child that it spawns."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _enable_here_and_in_children, ()


def main() -> None:
    arguments = sys.argv[1:]
    as_module = arguments[:1] == ["-m"]
    if arguments[:1] in (["-h"], ["--help"]):
        return print(__doc__)
    if len(arguments) <= as_module or arguments[as_module].startswith("-"):
        sys.exit(__doc__)
    sys.argv[:] = arguments[as_module:]
    target = sys.argv[0]
    if not as_module and not os.path.exists(target):
        sys.exit(f"fused_gru.run: there is no file {target!r}")
    process: Any = multiprocessing.current_process()
    process._config[__package__] = _enable_here_and_in_children()
    if as_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return None
    # Where Python itself would have put the script's folder, -m has put the working directory.
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(target))
    runpy.run_path(target, run_name="__main__")
    return None


if __name__ == "__main__":
    # Under its own name, so that a child process can find the function that it is sent.
    from fused_gru import run

    run.main()
