"""Times contenders in interleaved rounds, each in a process of its own.

A process is suspended between its turns, because idle thread pools spin.
"""

import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from . import runtimes
from .suites import FLOAT_PEERS, Row


def samples(run: runtimes.Run, seconds: float) -> list[float]:
    """Seconds for one call, from batches of at least 200 us that follow a warm-up."""

    def timed(calls: int) -> float:
        start = time.perf_counter()
        run(calls)
        return (time.perf_counter() - start) / calls

    warm = time.perf_counter() + seconds / 5
    estimate = timed(1)
    while time.perf_counter() < warm:
        estimate = timed(1)
    calls = max(1, round(200e-6 / estimate))
    end = time.perf_counter() + seconds
    found = [timed(calls)]
    while time.perf_counter() < end:
        found.append(timed(calls))
    return found


def _prepare(row: Row, contender: str, threads: int) -> runtimes.Run | None:
    if "/" in contender:
        return runtimes.external(row, contender)
    name, *dtype = contender.split("-")
    if name in (*FLOAT_PEERS, "c"):
        return getattr(runtimes, name)(row, threads, *dtype)
    from . import layers  # only here, so that torch's threads stay out of the other processes

    return layers.prepare(row, contender, threads)


def _serve(connection: Connection, contender: str, threads: int) -> None:
    """Takes a row to prepare, or a number of seconds to time it for."""
    request = connection.recv()
    while True:
        try:
            run = _prepare(request, contender, threads)
            if run:
                run(1)
        except ImportError as error:
            connection.send(str(error))
            return
        connection.send(None)
        while not isinstance(request := connection.recv(), Row):
            connection.send(samples(run, request) if run else [])


class Contenders:
    def __init__(self, threads: int, report: Callable[[str], None]) -> None:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        self.threads, self.report = threads, report
        self.workers: dict[str, tuple[Any, Connection]] = {}
        self.missing: dict[str, str] = {}

    def _ask(self, contender: str, request: Row | float) -> Any:
        if contender not in self.workers:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            started = context.Process(target=_serve, args=(theirs, contender, self.threads))
            started.start()
            theirs.close()
            self.workers[contender] = started, ours
        process, connection = self.workers[contender]
        os.kill(process.pid, signal.SIGCONT)
        connection.send(request)
        reply = connection.recv()
        os.kill(process.pid, signal.SIGSTOP)
        return reply

    def time(self, row: Row, rounds: int, seconds: float) -> dict[str, float]:
        """The median seconds for one call of each contender that is installed."""
        for contender in row.contenders:
            if contender not in self.missing and (problem := self._ask(contender, row)):
                self.missing[contender] = problem
                self.report(f"{contender} is missing: {problem}")
        found: dict[str, list[float]] = {c: [] for c in row.contenders if c not in self.missing}
        for _ in range(rounds):
            for contender, times in found.items():
                times += self._ask(contender, seconds)
        return {contender: statistics.median(times) for contender, times in found.items() if times}

    def close(self) -> None:
        for process, _ in self.workers.values():
            process.kill()
            process.join()
