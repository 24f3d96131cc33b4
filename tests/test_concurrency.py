"""Threads and processes."""

import copy
import os
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from twins import STACK, assert_same, loss, outcome, randn, twins

import fused_gru


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_python_threads_share_one_layer(kernels, two_threads):
    ours, theirs = twins(inputs=16, hidden=48, **STACK)
    inputs = [randn(3 + i % 7, 1 + i % 5 * 4, 16) for i in range(32)]

    def step(layer, input):
        results = layer(input)
        return results, torch.autograd.grad(loss(results), [*layer.parameters()])

    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(step, [ours] * 32, inputs)]
    assert_same(found, [step(theirs, input) for input in inputs])
    assert kernels.passes["backward"] > 0


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="not free-threaded")
def test_the_gil_stays_off():
    assert not sys._is_gil_enabled()


def test_threads_share_a_frozen_layer_from_its_first_call(kernels):
    layer, inputs = twins(inputs=16, hidden=64)[0], [randn(5, 2, 16) for _ in range(8)]
    together = threading.Barrier(len(inputs))

    def use(frozen, input, wait=together.wait):
        wait()
        with torch.no_grad():
            return frozen(input), torch.from_numpy(frozen.stream(2)(input.numpy()))

    with ThreadPoolExecutor(len(inputs)) as pool:
        for _ in range(20):
            frozen = copy.deepcopy(fused_gru.freeze(layer))  # a copy packs at its first call
            found = [*pool.map(use, [frozen] * len(inputs), inputs)]
            assert_same(found, [use(frozen, input, lambda: None) for input in inputs])
    assert kernels.passes["forward"] > 0


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_loader_workers_after_the_parent_used_its_threads(two_threads):
    ours, theirs = twins(inputs=32, hidden=128)
    inputs = [randn(20, 16, 32) for _ in range(4)]
    ours(inputs[0])
    encode = torch.no_grad()(lambda input: ours(input)[1])
    workers = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    loader = DataLoader(inputs, batch_size=None, collate_fn=encode, **workers)
    assert_same([*loader], [theirs(input)[1] for input in inputs])


def start(job, *arguments, **environment):
    """Runs a function of this file in a new process."""
    path = [str(Path(fused_gru.__file__).parents[1]), str(Path(__file__).parent)]
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(path)}
    code = f"import {Path(__file__).stem} as jobs; jobs.{job.__name__}(*{arguments!r})"
    return subprocess.Popen([sys.executable, "-c", code], env=environment)


def assert_succeed(*processes):
    try:
        assert [process.wait(240) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


def train_as_rank(rank, store):
    distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(0)
    ours, theirs = twins(**STACK)
    model = DistributedDataParallel(ours, gradient_as_bucket_view=True)
    for shards in randn(3, 2, 4, 2, 3):
        loss(model(shards[rank])).backward()
        (sum(loss(theirs(shard)) for shard in shards) / 2).backward()
        for weight in (*ours.parameters(), *theirs.parameters()):
            weight.data -= 0.1 * weight.grad
            weight.grad.zero_()
    assert_same(ours.state_dict(), theirs.state_dict())
    distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_distributed_data_parallel(tmp_path):
    store = (tmp_path / "store").as_uri()
    assert_succeed(*(start(train_as_rank, r, store, GLOO_SOCKET_IFNAME="lo") for r in range(2)))


def train_on_one_core():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for steps, batch, hidden in (4000, 1, 256), (20, 64, 64):
        layer, input = twins(inputs=16, hidden=hidden)[0], randn(steps, batch, 16)
        torch.set_num_threads(1)
        alone = outcome(layer, input)
        torch.set_num_threads(8)
        assert_same(outcome(layer, input), alone)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
@pytest.mark.parametrize("granted", [8, 3])
def test_eight_threads_on_one_core(granted):
    """A wait that spins through its time slice at each step would take many minutes here."""
    assert_succeed(start(train_on_one_core, OMP_THREAD_LIMIT=str(granted)))
