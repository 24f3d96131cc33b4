"""`enable`, with torch's own behaviour as the oracle."""

import copy
import io
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from parity import assert_accurate, cases
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode
from twins import STACK, Model, assert_same, needs_script, outcome, pack, randn, tensors, twins

import fused_gru

OPERATORS = "aten::gru.input", "aten::gru.data", "aten::gru_cell"


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    fused_gru.disable()


def both(function):
    """What it returns or raises, with `enable` and without."""

    def attempt():
        try:
            return function()
        except Exception as error:
            return type(error), str(error)

    with fused_gru.enable():
        found = attempt()
    return found, attempt()


def is_fused(kernels):
    before = kernels.passes["forward"]
    nn.GRU(2, 3)(torch.ones(4, 2))
    return kernels.passes["forward"] > before


class Subclass(nn.GRU):
    def forward(self, input):
        return super().forward(input.flip(0))


@settings(max_examples=40)
@given(case=cases(variants=False))
def test_random_cases(kernels, case):
    case.options["dropout"] = 0
    layer = fused_gru.revert(case.layer())
    oracle, exact = case.results(layer), case.results(copy.deepcopy(layer).double())
    kernels.passes.clear()
    with fused_gru.enable():
        found = case.results(layer)
    assert kernels.passes == {"forward": 1, "backward": 1}
    assert_accurate(found, oracle, exact, case)
    assert all(
        found[name].stride() == oracle[name].stride() or 1 in found[name].shape
        for name in ("output", "h_n")
    )


@pytest.mark.parametrize(
    ("make", "input"),
    [
        (lambda: nn.GRU(3, 5, **STACK, dropout=0.5, batch_first=True), randn(2, 4, 3)),
        (lambda: nn.GRU(3, 5, **STACK, dropout=0.5), pack(randn(4, 2, 3), [2, 4])),
        (lambda: nn.GRU(3, 5, bias=False), randn(4, 3)),
        (lambda: Subclass(3, 5), randn(4, 2, 3)),
        (lambda: nn.GRUCell(3, 5), randn(2, 3)),
        (lambda: nn.GRUCell(3, 5, bias=False), randn(3)),
    ],
)
def test_layers_and_cells(kernels, make, input):
    layer = make().double()
    assert_same(*both(lambda: outcome(layer, input)))
    assert kernels.passes["backward"] == kernels.passes["forward"] > 0
    with torch.inference_mode():
        kernels.passes.clear()
        assert_same(*both(lambda: tensors(layer.eval()(input))))
    assert kernels.passes == {"forward": 1}


@pytest.mark.parametrize("kind", [nn.GRU, nn.GRUCell])
def test_autocast_gives_torchs_dtypes(kernels, kind):
    layer, input = kind(3, 5), torch.randn(4, 3)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(*both(lambda: layer(input)), atol=2e-2, rtol=0)
    assert kernels.passes["forward"] == 1


def operator_calls():
    weights = [*nn.GRU(3, 5, 2).double().parameters()]
    cell, input, hx = weights[:4], randn(4, 2, 3), randn(2, 2, 5)
    sizes, flags = torch.tensor([2, 2, 2, 2]), (0.0, False, False)
    yield torch.gru, input, hx, weights, True, 1, *flags, False  # fewer layers than weights
    yield torch.gru, input, hx[:1], weights, True, 2, *flags, False
    yield torch.gru, input[:, 0], hx[:, 0], weights, True, 2, *flags, False
    yield torch.gru, input.float(), hx, weights, True, 2, *flags, False
    yield torch.gru, input[:0], hx, weights, True, 2, *flags, False
    yield torch.gru, input[..., :2], hx, weights, True, 2, *flags, False
    yield torch.gru, input, hx, weights, True, 2, 1.5, True, False, False
    yield torch.gru, input, hx, weights, False, 2, *flags, False
    yield torch.gru, input, hx, [], True, 0, *flags, False
    yield torch.gru, input.flatten(0, 1), sizes[:3], hx, weights, True, 2, *flags
    yield torch.gru, input.flatten(0, 1), sizes.int(), hx, weights, True, 2, *flags
    yield torch.gru_cell, input[0], hx[0], *cell[:3]
    yield torch.gru_cell, input[0], hx[0], *cell[:2], None, cell[3]
    yield torch.gru_cell, input[0], hx[0, :1], *cell
    yield torch.gru_cell, input[0, 0], hx[0, 0], *cell
    yield torch.gru_cell, input[0].long(), hx[0], *cell
    yield torch.gru_cell, *(t.to(torch.complex128) for t in (input[0], hx[0], *cell))


@pytest.mark.parametrize("index", range(len([*operator_calls()])))
def test_odd_calls_are_torchs_own(kernels, index):
    function, *arguments = [*operator_calls()][index]
    found, expected = both(lambda: function(*arguments))
    assert (
        found == expected if isinstance(expected[0], type) else assert_same(found, expected) is None
    )
    assert not kernels.passes


def test_a_cell_without_the_optional_arguments(kernels):
    arguments = randn(2, 3), randn(2, 5), randn(15, 3), randn(15, 5)
    assert_same(*both(lambda: torch.gru_cell(*arguments)))
    assert kernels.passes["forward"] == 1


def test_whatever_watches_sees_torchs_operations(kernels):
    layer, input = twins(**STACK)[1], randn(4, 2, 3)

    def flops():
        with FlopCounterMode(display=False) as counter:
            layer(input)
        return counter.get_total_flops()

    def tangent():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(forward_ad.make_dual(input, input))[0]).tangent

    def exported():
        program = torch.export.export(Model(layer), (input,))
        return str(program.graph), str(program.run_decompositions().graph)

    def on_meta():
        return copy.deepcopy(layer).to("meta")(input.to("meta"))[0].shape

    for function in flops, exported, on_meta:
        found, expected = both(function)
        assert found == expected and not (type(found) is tuple and isinstance(found[0], type))
    assert_same(*both(tangent))
    assert_same(*both(lambda: torch.func.grad(lambda x: layer(x)[0].sum())(input)))
    assert not kernels.passes


def test_second_derivatives(kernels):
    layer, input = twins()[1], randn(4, 2, 3, grad=True)

    def second():
        (grad,) = torch.autograd.grad(layer(input)[0].sum(), input, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), layer.weight_hh_l0)

    assert_same(*both(second))
    assert kernels.passes["forward"] == 1


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_compiled_model_runs_the_kernels_at_its_graph_break(kernels):
    model, input = Model(twins()[1]), randn(4, 2, 3, grad=True)
    expected = outcome(model, input)
    with fused_gru.enable():
        assert_same(outcome(torch.compile(model, backend="aot_eager"), input), expected)
    assert kernels.passes == {"forward": 1, "backward": 1}


@needs_script
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_loaded_torchscript_file(kernels):
    model, input, file = Model(twins()[1]), randn(4, 2, 3), io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert_same(*both(lambda: loaded(input)))
    assert kernels.passes["forward"] == 1
    with pytest.warns(UserWarning, match=r"layer \(a scripted GRU\)"):
        fused_gru.convert(loaded)


def test_our_own_route_to_torch_does_not_come_back(kernels):
    ours, theirs = twins(dtype=torch.complex128)
    input = randn(4, 3).to(torch.complex128)
    with fused_gru.enable():
        assert_same(ours(input), theirs(input))
    assert not kernels.passes


def test_it_nests_and_leaves_nothing_behind(kernels):
    def tables():
        return [torch._C._dispatch_dump(name) for name in OPERATORS], [*warnings.filters]

    before = tables()
    assert not is_fused(kernels)
    with warnings.catch_warnings(), pytest.raises(KeyError):
        warnings.simplefilter("error")
        with fused_gru.enable():
            with fused_gru.enable():
                assert is_fused(kernels)
            assert is_fused(kernels)
            raise KeyError
    assert not is_fused(kernels) and tables() == before

    fused_gru.enable()
    with fused_gru.enable():
        pass
    assert is_fused(kernels)
    with fused_gru.enable():
        fused_gru.disable()
        assert not is_fused(kernels)
    fused_gru.disable()
    assert not is_fused(kernels) and tables() == before


def test_threads_run_while_others_switch():
    layer, input, done = twins()[1], randn(2, 1, 3), threading.Event()
    expected = layer(input)

    def switch():
        while not done.is_set():
            with fused_gru.enable():
                layer(input)

    with ThreadPoolExecutor(4) as pool:
        switching = [pool.submit(switch) for _ in range(2)]
        try:
            for found in pool.map(layer, [input] * 1000):
                assert_same(found, expected)
        finally:
            done.set()
        assert [future.result() for future in switching] == [None, None]
    assert "see fused_gru.enable" in fused_gru.explain(layer, input)


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_explain_takes_torchs_classes(kind):
    (ours, theirs), input = twins(kind), randn(4, 3)
    assert fused_gru.explain(theirs, input).startswith("torch route (the layer is torch's own")
    with fused_gru.enable():
        assert fused_gru.explain(theirs, input) == fused_gru.explain(ours, input)
        with FlopCounterMode(display=False):
            assert fused_gru.explain(theirs, input).startswith("torch route (a compiler")
    assert type(theirs) is getattr(nn, kind)


def test_convert_names_what_it_leaves_slow():
    class Cell(nn.GRUCell):
        pass

    class Ours(fused_gru.GRU):
        pass

    model = nn.ModuleDict(
        {"a": Subclass(2, 3), "b": nn.GRU(2, 3), "c": Cell(2, 3), "d": Ours(2, 3)}
    )
    with pytest.warns(UserWarning, match=r"of a \(Subclass\), c \(Cell\)\. .*enable\(\)") as caught:
        fused_gru.convert(model)
    assert len(caught) == 1 and caught[0].filename == __file__
    lines = [line.strip() for line in repr(model).splitlines()[1:-1]]
    assert lines == [
        "(a): Subclass(2, 3)",
        "(b): fused_gru.GRU(2, 3)",
        "(c): Cell(2, 3)",
        "(d): Ours[fused_gru.GRU](2, 3)",
    ]
    with fused_gru.enable(), warnings.catch_warnings():
        warnings.simplefilter("error")
        fused_gru.convert(model)


SCRIPT = """
import multiprocessing, sys
import torch
import neighbour

def report(who):
    output = torch.nn.GRU(2, 3)(torch.ones(4, 1, 2))[0]
    print(who, type(output.grad_fn).__name__, flush=True)

if __name__ == "__main__":
    print(sys.argv, neighbour.NAME)
    report("parent")
    if "--spawn" in sys.argv:
        child = multiprocessing.get_context("spawn").Process(target=report, args=["child"])
        child.start()
        child.join()
    sys.exit(int(sys.argv[1]))
"""


def launch(tmp_path, *arguments, cwd=""):
    (tmp_path / "project").mkdir(exist_ok=True)
    (tmp_path / "project/train.py").write_text(SCRIPT)
    (tmp_path / "project/neighbour.py").write_text("NAME = 'neighbour'")
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=tmp_path / cwd, capture_output=True, text=True)


def test_the_runner_passes_on_arguments_the_folder_and_the_status(tmp_path):
    result = launch(tmp_path, "fused_gru.run", "project/train.py", "7", "-m", "--spawn")
    assert (result.returncode, result.stderr) == (7, "")
    assert result.stdout.splitlines() == [
        "['project/train.py', '7', '-m', '--spawn'] neighbour",
        "parent FusedStackBackward",
        "child FusedStackBackward",
    ]


@pytest.mark.slow
def test_the_runner_takes_a_module_and_explains_bad_use(tmp_path):
    result = launch(tmp_path, "fused_gru.run", "-m", "train", "0", cwd="project")
    assert result.returncode == 0
    assert result.stdout.splitlines() == [
        f"{[str(tmp_path / 'project/train.py'), '0']} neighbour",
        "parent FusedStackBackward",
    ]
    for arguments, message in ([], "train.py --epochs"), (["absent.py"], "no file 'absent.py'"):
        result = launch(tmp_path, "fused_gru.run", *arguments)
        assert result.returncode == 1 and message in result.stderr


@pytest.mark.slow
def test_the_runner_under_torchrun(tmp_path):
    torchrun = (
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    result = launch(tmp_path, *torchrun, "-m", "fused_gru.run", "project/train.py", "0")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("parent FusedStackBackward") == 2
