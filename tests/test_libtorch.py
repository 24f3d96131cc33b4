"""The operators for libtorch: called one by one, and by an AOTInductor package without Python."""

import os
import subprocess
import sys
from pathlib import Path

import backends
import libtorch_host
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._python_dispatch import TorchDispatchMode

import fused_gru
from fused_gru._call import Call
from fused_gru._operators import forward_shapes

LIBRARY = (backends.BUILD / "csrc" / "torch" / "libfused_gru_torch.so").resolve()
TESTS = Path(__file__).parent
STEPS, BATCH, INPUTS, HIDDEN = 5, 3, 8, 64

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not LIBRARY.exists(), reason="it is not built; `make test-slow` builds it"),
]


def gru(**options):
    return fused_gru.GRU(INPUTS, HIDDEN, **options).eval()


def frozen(weights, **options):
    layer = fused_gru.freeze(gru(**options), weights)
    assert layer.weight_hh_l0.dtype == weights
    return layer


def sequence(width=INPUTS):
    return torch.randn(STEPS, BATCH, width)


def extras():
    return {
        "lengths": torch.tensor([2, STEPS, 0]),
        "resets": sequence(1)[..., 0] > 0.5,
        "update_scale": sequence(1).sigmoid(),
        "state_scale": sequence(HIDDEN).sigmoid(),
    }


def packed():
    return pack_padded_sequence(sequence(), [STEPS, 3, 1])


def under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        gru()(sequence())


STACK = {"num_layers": 2, "bidirectional": True}
VARIANT = {"reset_after": False, "coupled_gates": True, "zoneout": 0.25, "nonlinearity": "relu"}
# Each of these calls an operator once.
USES = {
    "plain": lambda: gru()(sequence()),
    "stack": lambda: gru(**STACK, bias=False)(sequence(), torch.randn(4, BATCH, HIDDEN)),
    "batch_first": lambda: gru(batch_first=True)(sequence()),
    "unbatched": lambda: gru(batch_first=True)(sequence()[:, 0]),
    "no sequences": lambda: gru()(sequence()[:, :0]),
    "extras": lambda: gru(**STACK)(sequence(), **extras()),
    "packed": lambda: gru(**STACK)(packed()),
    "variant": lambda: gru(**VARIANT)(sequence()),
    "layer norm": lambda: gru(norm="layer")(sequence()),
    "folded batch norm": lambda: gru(norm="batch")(sequence()),
    "batch statistics": lambda: gru(norm="batch").train()(sequence()),
    "random choices": lambda: gru(recurrent_dropout=0.5, zoneout=0.5).train()(sequence()),
    "cell": lambda: fused_gru.GRUCell(INPUTS, HIDDEN)(sequence()[0], sequence(HIDDEN)[0]),
    "float16": lambda: gru().half()(sequence().half()),
    "bfloat16": lambda: gru().bfloat16()(sequence().bfloat16()),
    "float64": lambda: gru().double()(sequence().double()),
    "autocast": under_autocast,
    "frozen float32": lambda: frozen(torch.float32, **STACK)(sequence(), **extras()),
    "frozen float16": lambda: frozen(torch.float16, **VARIANT)(sequence()),
    "frozen bfloat16": lambda: frozen(torch.bfloat16)(sequence().bfloat16()),
    "frozen int8": lambda: frozen(torch.int8, **STACK, norm="layer")(packed()),
    "frozen residual": lambda: frozen(torch.float32, **STACK, residual=True)(sequence()),
    "frozen cell": lambda: fused_gru.freeze(fused_gru.GRUCell(INPUTS, HIDDEN), torch.int8)(
        sequence()[0]
    ),
}
# A use, what to change in its call, and the reason for refusing that.
MISUSES = {
    "hx": ("plain", {"hx": torch.zeros(2, 2)}, "hx must have shape (1, 3, 64), not (2, 2)"),
    "weights": ("plain", {"weights": []}, "there are too few weights for one layer"),
    "dtype": ("plain", {"input": sequence().int()}, "input has a dtype that the kernels do not"),
    "device": ("plain", {"input": sequence().to("meta")}, "input is on a device that has no"),
    "lengths": ("extras", {"lengths": torch.tensor([1, 9, 1])}, "lengths must lie between 0 and"),
    "norm": ("layer norm", {"norm": "group"}, "norm must be layer, batch or None"),
    "nonlinearity": ("plain", {"nonlinearity": "gelu"}, "nonlinearity must be tanh or relu"),
    "save": ("plain", {"save": True}, "without Python there is no backward pass"),
    "scales": ("frozen int8", {"scales": []}, "an int8 matrix needs a float32 scale for each row"),
}


class Recorder(TorchDispatchMode):
    """Keeps each call of our operators, with its arguments by name."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "fused_gru":
            names = [parameter.name for parameter in operator._schema.arguments]
            self.calls.append((operator._opname, dict(zip(names, arguments, strict=False))))
        return operator(*arguments, **keywords or {})


@pytest.fixture(scope="module")
def calls():
    torch.manual_seed(0)
    found = {}
    for name, use in USES.items():
        with torch.no_grad(), Recorder() as recorder:
            use()
        (found[name],) = recorder.calls
    for name, (use, changes, _) in MISUSES.items():
        operator, arguments = found[use]
        found[name] = operator, arguments | changes
    return found


@pytest.fixture(scope="module")
def report(calls, tmp_path_factory):
    """What the C++ operators make of the calls. One process cannot have both sets of operators."""
    folder = tmp_path_factory.mktemp("calls")
    torch.save(calls, folder / "calls")
    command = [sys.executable, libtorch_host.__file__, LIBRARY, folder / "calls", folder / "report"]
    subprocess.run(command, check=True)
    return torch.load(folder / "report")


def test_registering_waits_for_libtorch_and_may_be_repeated(report):
    assert report["messages"] == ["libtorch_cpu.so is not loaded", None, None]


def test_registering_leaves_the_python_operators_alone(kernels):
    assert b"defined already" in libtorch_host.registration(LIBRARY)()
    with torch.no_grad():
        torch.ops.fused_gru.gru(sequence(), None, [*gru().parameters()])
    assert kernels.passes["forward"] == 1


@pytest.mark.parametrize("name", ["gru", "frozen_gru"])
def test_the_schemas_are_those_of_python(report, name):
    expected = str(getattr(torch.ops.fused_gru, name).default._schema)
    assert report["schemas"][name] == expected


@pytest.mark.parametrize("name", USES)
def test_results_are_those_of_python(calls, report, name):
    operator, arguments = calls[name]
    with torch.no_grad():
        expected = getattr(torch.ops.fused_gru, operator)(**arguments)
    # These two run as live calls, whose sums may have another order.
    tolerance = 1e-6 if name in ("frozen float32", "frozen float16") else 0
    found = report["results"][name]
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    # Compiled code relies on the strides that the fake kernel gives.
    fakes = forward_shapes(*Call(**{k: v for k, v in arguments.items() if k != "scales"}))
    for result, fake in zip(found, fakes, strict=True):
        assert (result.shape, result.dtype) == (fake.shape, fake.dtype)
        assert result.stride() == fake.stride()


@pytest.mark.parametrize("name", MISUSES)
def test_a_bad_call_raises_its_reason(report, name):
    reason = MISUSES[name][-1]
    assert f"fused_gru's kernels cannot take this call: {reason}" in report["results"][name]


def test_no_call_leaks(report):
    """The smallest block of the heap has 32 bytes."""
    assert {name: size for name, size in report["leaks"].items() if size > 16} == {}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.live = gru(**STACK, batch_first=True, norm="layer", zoneout=0.1, residual=True)
        self.int8 = frozen(torch.int8, num_layers=2, residual=True, batch_first=True)
        self.float16 = frozen(torch.float16, nonlinearity="relu")
        self.cell = fused_gru.GRUCell(2 * HIDDEN, HIDDEN)

    def forward(self, input, lengths):
        output, h_n = self.live(input, lengths=lengths)
        narrow, state = self.int8(input, resets=input[..., 0] > 1)
        step = self.cell(output[:, 0], state[-1])
        return output, h_n, narrow, step, self.float16(input.transpose(0, 1))[0] + 1


def model_inputs(steps, batch=BATCH):
    return torch.randn(batch, steps, INPUTS), torch.randint(steps + 1, (batch,))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Model().eval()


@pytest.fixture(scope="module")
def run_package(model, tmp_path_factory):
    """Runs the model's package in tests/native/libtorch_runner.cpp, on each of some inputs."""
    folder, root = tmp_path_factory.mktemp("package"), Path(torch.__file__).parent
    runner, package = folder / "runner", folder / "model.pt2"
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-Wall", "-Wextra", "-Werror"]
    command += ["-isystem", root / "include", "-I", TESTS.parent / "csrc" / "include"]
    command += [TESTS / "native" / "libtorch_runner.cpp", "-o", runner, "-Wl,--as-needed", LIBRARY]
    command += ["-L", root / "lib", "-ltorch_cpu", "-lc10"]
    # The old kind of search path also serves the package, which may need more of torch's libraries.
    command += [f"-Wl,--disable-new-dtags,-rpath,{root / 'lib'}:{LIBRARY.parent}"]
    with subprocess.Popen(command) as compiler:
        sizes = [{0: Dim("batch"), 1: Dim("steps")}, {0: Dim("batch")}]
        program = torch.export.export(model, model_inputs(STEPS), dynamic_shapes=sizes)
        torch._inductor.aoti_compile_and_package(program, package_path=str(package))
    assert compiler.returncode == 0

    def run(cases, mode="register"):
        """The process, and each case's outputs or None."""
        own = tmp_path_factory.mktemp("cases")
        paths = [own / str(index) for index in range(len(cases))]
        for case, path in zip(cases, paths, strict=True):
            torch.save([*case], path)
        process = subprocess.run([runner, mode, package, *paths], capture_output=True, text=True)
        written = [path.with_suffix(".out") for path in paths]
        return process, [torch.load(p, weights_only=False) if p.exists() else None for p in written]

    run.package = str(package)
    return run


def test_a_package_also_runs_from_python(model, run_package):
    inputs = model_inputs(11)
    with torch.no_grad():
        found = torch._inductor.aoti_load_package(run_package.package)(*inputs)
        torch.testing.assert_close(found, model(*inputs))


def test_a_package_runs_without_python_at_any_length(model, run_package):
    cases = [model_inputs(STEPS), model_inputs(1, 1), model_inputs(2, 9), model_inputs(300)]
    process, outputs = run_package(cases)
    assert (process.returncode, process.stderr) == (0, "")
    libraries = [Path(line).name for line in process.stdout.splitlines()]
    assert "libtorch_cpu.so" in libraries
    assert not [name for name in libraries if "python" in name]
    with torch.no_grad():
        for case, found in zip(cases, outputs, strict=True):
            torch.testing.assert_close(found, [*model(*case)])


def test_the_package_needs_our_operators(run_package):
    process, outputs = run_package([model_inputs(STEPS)], mode="skip")
    assert (process.returncode, outputs) == (1, [None])
    assert "Could not find schema for fused_gru::" in process.stderr


def test_a_package_goes_on_after_a_bad_call(model, run_package):
    input, lengths = model_inputs(STEPS)
    process, (bad, good) = run_package([(input, lengths + STEPS + 1), (input, lengths)])
    assert (process.returncode, bad) == (0, None)
    assert "lengths must lie between 0 and the number of steps" in process.stderr
    with torch.no_grad():
        torch.testing.assert_close(good, [*model(input, lengths)])
