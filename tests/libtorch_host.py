"""Calls the C++ operators, in a process of its own that never imports fused_gru.

    python libtorch_host.py LIBRARY CALLS REPORT

CALLS has a name for each call, and with it the name of an operator and its arguments by keyword.
"""

import ctypes
import sys


class HeapUse(ctypes.Structure):
    """glibc's mallinfo2."""

    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in NAMES.split()]


def heap_bytes():
    measure = ctypes.CDLL(None).mallinfo2
    measure.restype = HeapUse
    use = measure()
    return use.uordblks + use.hblkhd


def registration(library):
    register = ctypes.CDLL(str(library)).fused_gru_register_torch_operators
    register.restype = ctypes.c_char_p
    return register


def main(library, calls_path, report_path):
    register = registration(library)
    messages = [register()]
    import torch

    messages += [register(), register()]
    operators = {n: getattr(torch.ops.fused_gru, n).default for n in ("gru", "frozen_gru")}

    def attempt(name, arguments):
        try:
            return operators[name](**arguments)
        except RuntimeError as error:
            return str(error)

    def leaked_per_call(call, repeats=200):
        """The least of a few rounds, since caches fill in the first ones."""
        growth = []
        for _ in range(3):
            before = heap_bytes()
            for _ in range(repeats):
                attempt(*call)
            growth.append(heap_bytes() - before)
        return min(growth) / repeats

    calls = torch.load(calls_path)
    report = {
        "messages": [message and message.decode() for message in messages],
        "schemas": {name: str(operator._schema) for name, operator in operators.items()},
        "results": {name: attempt(*call) for name, call in calls.items()},
        "leaks": {name: leaked_per_call(call) for name, call in calls.items()},
    }
    torch.save(report, report_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
