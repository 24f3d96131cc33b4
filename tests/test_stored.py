"""What earlier releases stored. Never write the files in data/ again."""

import copy
from itertools import product
from pathlib import Path

import pytest
import torch
from twins import assert_same, outcome, randn, tensors

import fused_gru

DATA = Path(__file__).parent / "data"


def stored(name):
    return torch.load(DATA / name, weights_only=False)


def test_layers_stored_by_release_0_1_still_open():
    layers = stored("layers-0.1.pt")
    assert len(layers) == 4
    for layer, description, input, results in layers:
        assert repr(layer) == f"fused_gru.{description}"
        assert_same(layer(input), results)


@pytest.mark.parametrize(("format", "index"), [*product([1], range(6)), *product([2], range(3))])
def test_modules_and_state_dicts(format, index):
    case = stored(f"format-{format}.pt")[index]
    built = getattr(fused_gru, case["kind"])(2, 3, dtype=torch.float64, **case["options"]).eval()
    built.load_state_dict(case["state"])
    for layer in case["module"], copy.deepcopy(case["module"]), built:
        assert repr(layer) == repr(built)
        assert vars(layer).keys() == vars(built).keys() or torch.__version__[:4] != "2.13"
        assert_same(layer(case["input"]), case["results"])


@pytest.mark.parametrize(
    ("name", "written_by", "modules", "index"),
    [
        ("format-1-plain", "2.13", "format-1", 3),
        ("format-1-variant", "2.13", "format-1", 0),
        ("format-2-variant", "2.13", "format-2", 0),
        ("format-3-plain", "2.16", "format-1", 3),
    ],
)
def test_exported_programs(kernels, name, written_by, modules, index):
    if torch.__version__ < written_by:
        pytest.skip("a newer torch wrote it")
    case = stored(f"{modules}.pt")[index]
    program = torch.export.load(DATA / f"{name}.pt2")
    longer = randn(9, 3, 2, grad=True)
    for module in program.module(), program.run_decompositions().module():
        kernels.passes.clear()
        assert_same(tensors(module(case["input"])), tensors(case["results"]))
        assert kernels.passes["forward"] > 0
        found, expected = outcome(module, longer), outcome(case["module"], longer)
        assert_same((found[0], found[1][0]), (expected[0], expected[1][0]))


def test_frozen_layers_and_streams():
    case = stored("format-2-frozen.pt")
    input, (output, _) = case["input"], case["results"]
    built = fused_gru.freeze(fused_gru.GRU(3, 64, reset_after=False, coupled_gates=True))
    built.load_state_dict(case["state"])
    modules = [case["module"], built]
    if torch.__version__ >= "2.13":
        modules.append(torch.export.load(DATA / "format-2-frozen.pt2").module())
    for module in modules:
        torch.testing.assert_close(module(input), case["results"])
    torch.testing.assert_close(case["stream"](input[1]), output[1])
