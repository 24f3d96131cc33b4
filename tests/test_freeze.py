"""`freeze`, and frozen layers as modules."""

import copy
import gc
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from frozen_cases import FORMATS, decibels
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from twins import needs_script

import fused_gru
from fused_gru import FrozenGRU, FrozenGRUCell, _frozen_calls, freeze


class Model(nn.Module):
    def __init__(self, gru=None):
        super().__init__()
        self.before, self.cell = nn.Linear(5, 128), nn.GRUCell(72, 8)
        self.gru = gru or nn.GRU(128, 72, 2, batch_first=True, dropout=0.5)

    def forward(self, input):
        self.gru.flatten_parameters()
        return self.cell(self.gru(self.before(input))[0][:, -1])


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def same_state(first, second):
    assert_close(dict(first), dict(second), rtol=0, atol=0)


@pytest.mark.parametrize("weights", [None, *FORMATS], ids=str)
def test_a_model_is_copied_and_its_original_untouched(kernels, weights):
    model, input = Model(), torch.randn(3, 9, 5)
    model.alias, model.listed = model.gru, [model.gru]
    before = copy.deepcopy(model.state_dict())
    fast = freeze(model, weights=weights)
    assert type(fast.gru) is FrozenGRU and type(fast.cell) is FrozenGRUCell
    assert fast.alias is fast.gru is fast.listed[0]
    assert type(model.gru) is nn.GRU and model.training and model.before.weight.requires_grad
    same_state(model.state_dict(), before)
    output = fast(input)
    assert kernels.passes == {"forward": 2} and not output.requires_grad
    assert decibels(output, model.eval()(input).detach()) > (120 if not weights else 38)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert torch.equal(fast(input), output)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("norm", [None, "batch"])
def test_the_default_is_the_layers_dtype(dtype, norm):
    layer = fused_gru.GRU(5, 7, norm=norm, dtype=dtype).eval()
    frozen, input = freeze(layer), torch.randn(4, 2, 5, dtype=dtype)
    assert frozen.weights == frozen.weight_hh_l0.dtype == dtype
    assert decibels(frozen(input)[0].double(), layer(input)[0].detach().double()) > 40
    assert frozen(input)[0].dtype == frozen.stream(2)(input).dtype == dtype


@pytest.mark.parametrize("kind", [nn.GRU, fused_gru.GRU, nn.GRUCell, fused_gru.GRUCell])
@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.spectral_norm,
        lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    ],
)
def test_computed_weights_are_taken_as_in_eval_mode(kind, change):
    layer, input = kind(4, 6), torch.randn(3, 4)
    change(layer, "weight_hh" if "Cell" in kind.__name__ else "weight_hh_l0")
    layer(input)
    with torch.no_grad():  # as an optimiser does, which leaves a hook's weight out of date
        for parameter in layer.parameters():
            parameter += torch.randn_like(parameter) / 4
    before = copy.deepcopy(layer.state_dict())
    frozen = freeze(layer)
    same_state(layer.state_dict(), before)
    assert_close(reloaded(frozen)(input), layer.eval()(input))


def test_hooks_and_attributes_stay():
    layer, input = nn.GRUCell(4, 6), torch.randn(3, 4)
    layer.label = "encoder"
    layer.register_forward_pre_hook(lambda _, args, kwargs: ((args[0] * 2,), {}), with_kwargs=True)
    layer.register_forward_hook(lambda _, __, output: -output)
    frozen = freeze(layer)
    assert frozen.label == "encoder"
    assert_close(frozen(input), layer(input))


def test_a_layer_with_additions_of_its_own_is_left():
    for name, value in ("forward", print), ("h0", nn.Parameter(torch.ones(4))), ("act", nn.ReLU()):
        setattr(layer := nn.GRU(3, 4), name, value)
        with pytest.raises(TypeError, match=f"its own `{name}`"):
            freeze(layer)


def test_a_model_may_hold_a_state_with_a_history():
    model = Model()
    model.register_buffer("last", model(torch.randn(3, 9, 5)))
    assert torch.equal(freeze(model).last, model.last)


def test_a_dict_that_was_cast_keeps_its_scales():
    frozen, other = (freeze(nn.GRU(128, 72), torch.int8) for _ in range(2))
    other.load_state_dict({name: tensor.float() for name, tensor in frozen.state_dict().items()})
    assert_close(other.state_dict(), frozen.state_dict())


def test_edits_in_inference_mode_and_in_shared_memory():
    layer, input = nn.GRUCell(4, 6), torch.randn(3, 4)
    with torch.inference_mode():
        frozen = copy.deepcopy(freeze(nn.GRUCell(4, 6)))
        frozen(input)
        for name, tensor in frozen.named_buffers():
            tensor.copy_(getattr(layer, name))
        assert_close(frozen(input), layer(input))
    with pytest.warns(UserWarning, match="other processes keep the old weights"):
        frozen.share_memory().load_state_dict(layer.state_dict())


def test_subclasses():
    class Initialised(nn.GRU):
        def reset_parameters(self):
            super().reset_parameters()

    class Doubled(nn.GRU):
        def forward(self, input):
            return super().forward(2 * input)

    assert type(freeze(Initialised(3, 4))) is FrozenGRU
    with pytest.raises(TypeError, match="Doubled has its own `forward`"):
        freeze(Doubled(3, 4))
    with pytest.warns(UserWarning, match="leaves gru as it is"):
        fast = freeze(Model(Doubled(128, 72)))
    assert type(fast.gru) is Doubled and type(fast.cell) is FrozenGRUCell


@pytest.mark.parametrize("weights", FORMATS, ids=str)
def test_stored_layers_hold_plain_tensors(weights):
    layer, input = fused_gru.GRU(128, 72, 2, reset_after=False), torch.randn(5, 2, 128)
    frozen = freeze(layer, weights)
    state = reloaded(frozen.state_dict())
    assert (state["weight_hh_l1"].dtype, state["weight_hh_l1"].shape) == (weights, (216, 72))
    assert ("weight_hh_l1_scale" in state) == (weights == torch.int8)
    loaded = freeze(fused_gru.GRU(128, 72, 2, reset_after=False), weights)
    assert not torch.equal(loaded(input)[0], frozen(input)[0])
    loaded.load_state_dict(state)
    with torch.inference_mode():
        in_inference_mode = freeze(layer, weights)
    for other in loaded, reloaded(frozen), copy.deepcopy(frozen), freeze(frozen), in_inference_mode:
        assert torch.equal(other(input)[0], frozen(input)[0]) and repr(other) == repr(frozen)
    with pytest.raises(RuntimeError, match="options_reset_after_False"):
        freeze(nn.GRU(128, 72, 2), weights).load_state_dict(state)


@pytest.mark.parametrize("start", [torch.int8, torch.float32], ids=str)
def test_a_dict_decides_which_matrices_are_int8(start):
    uneven, input = nn.GRU(128, 72), torch.randn(5, 2, 128)
    with torch.no_grad():
        uneven.weight_ih_l0[:, 0] *= 100
    frozen = [freeze(layer, torch.int8) for layer in (uneven, nn.GRU(128, 72))]
    assert [layer.weight_ih_l0.dtype for layer in frozen] == [torch.float16, torch.int8]
    other = freeze(nn.GRU(128, 72), start)
    for source, state in *((f, f.state_dict()) for f in frozen), (frozen[0], uneven.state_dict()):
        other.load_state_dict(state)
        same_state(other.state_dict(), source.state_dict())
        assert torch.equal(other(input)[0], source(input)[0])
    with pytest.raises(RuntimeError, match="size mismatch"):
        other.load_state_dict(freeze(nn.GRU(128, 73), torch.int8).state_dict())
    state = frozen[1].state_dict()
    del state["weight_hh_l0_scale"]
    with pytest.raises(RuntimeError, match="a scale for each row"):
        other.load_state_dict(state)
    assert torch.equal(other(input)[0], frozen[0](input)[0])


def test_weights_are_packed_once_and_again_after_a_change(kernels, monkeypatch):
    packs, prepack = [], kernels.prepack
    monkeypatch.setattr(kernels, "prepack", lambda *a: packs.append(1) or prepack(*a), False)
    layer, input = nn.GRUCell(4, 6), torch.randn(3, 4)
    frozen = freeze(layer)
    frozen(input), frozen(input), frozen.stream(3)(input)
    assert len(packs) == 1
    with torch.no_grad():
        for cell in layer, frozen:
            cell.weight_ih.neg_()
    assert_close(frozen(input), layer(input))
    other = nn.GRUCell(4, 6)
    assert_close(torch.func.functional_call(frozen, other.state_dict(), input), other(input))
    assert_close(frozen(input), layer(input))
    key = id(frozen.weight_ih)
    assert key in _frozen_calls._packed
    del frozen, cell
    gc.collect()
    assert key not in _frozen_calls._packed


def test_a_cast_keeps_the_format():
    frozen = freeze(nn.GRU(128, 72), torch.int8)
    before = copy.deepcopy(frozen.state_dict())
    same_state(frozen.half().double().state_dict(), before)


def test_ordinary_inputs():
    layer = nn.GRU(5, 7, batch_first=True)
    frozen, input = freeze(layer), torch.randn(5, 4, 3).permute(2, 1, 0)
    negated = torch.complex(input, -input).conj().imag
    for given in input, input[0], negated, input[:0]:
        assert_close(frozen(given), layer(given))
        assert frozen(given)[0].stride() == layer(given)[0].stride() or given.numel() == 0
    packed = pack_sequence([input[0, :2], input[1]], enforce_sorted=False)
    assert_close(frozen(packed), layer(packed))
    with torch.no_grad():
        assert_close(frozen(input.clone().requires_grad_()), layer(input))


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ([torch.ones(3, 2, 127)], RuntimeError, "input_size"),
        ([torch.ones(1, 3, 2, 128)], ValueError, "2D or 3D"),
        ([torch.ones(3, 2, 128), torch.ones(1, 3, 72)], RuntimeError, "hidden size"),
        ([torch.ones(3, 2, 128).double()], ValueError, "input is torch.float64"),
        ([torch.ones(3, 2, 128), torch.ones(1, 2, 72).long()], ValueError, "hx is torch.int64"),
        ([torch.ones(3, 2, 128, device="meta")], RuntimeError, "runs on the CPU"),
        ([torch.ones(3, 2, 128, requires_grad=True)], RuntimeError, "no gradients"),
        ([torch.ones(3, 2, 128), None, [4, 1]], ValueError, "lengths"),
    ],
)
def test_bad_calls(arguments, kind, words):
    with pytest.raises(kind, match=words):
        freeze(nn.GRU(128, 72), torch.int8)(*arguments)


def test_bad_arguments_of_freeze():
    layer = nn.GRU(128, 72)
    for arguments, kind, words in [
        (("model",), TypeError, "nn.Module"),
        ((layer, torch.int32), ValueError, "weights must be one of"),
        ((layer, "int8"), TypeError, "weights must be one of"),
        ((freeze(layer), torch.int8), ValueError, "frozen in torch.float32 already"),
        ((nn.GRU(2, 2, dtype=torch.cfloat),), ValueError, "real"),
    ]:
        with pytest.raises(kind, match=words):
            freeze(*arguments)
    for value, weights in (1e5, torch.float16), (torch.nan, torch.int8):
        with torch.no_grad():
            layer.weight_hh_l0[0, 0] = value
        with pytest.raises(ValueError, match="cannot freeze gru: weight_hh_l0"):
            freeze(Model(layer), weights)
    frozen = freeze(nn.GRU(128, 72), torch.int8)
    frozen.weight_hh_l0[0, 0] = -128
    with pytest.raises(ValueError, match="between -127 and 127"):
        frozen(torch.ones(1, 128))


@needs_script
def test_it_traces_and_does_not_script():
    frozen, input = freeze(nn.GRU(128, 72), torch.int8), torch.randn(5, 2, 128)
    assert_close(torch.jit.trace(frozen, input)(input), frozen(input), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.script(frozen)


def test_threads_share_a_layer():
    frozen = freeze(nn.GRU(128, 96, 2), torch.int8)
    inputs = [torch.randn(20, 1 + i, 128) for i in range(8)] * 10
    expected = [frozen(input)[0] for input in inputs]
    unpacked = copy.deepcopy(frozen)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda input: unpacked(input)[0], inputs)
        assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("weights", [torch.float16, torch.int8], ids=str)
def test_it_exports_as_one_operator(kernels, weights, tmp_path):
    fast = freeze(Model(fused_gru.GRU(128, 72, 2, batch_first=True, residual=True)), weights)
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("steps")}
    program = torch.export.export(fast, (torch.randn(3, 9, 5),), dynamic_shapes=[sizes])
    targets = [str(node.target) for node in program.run_decompositions().graph.nodes]
    assert targets.count("fused_gru.frozen_gru.default") == 2
    torch.export.save(program, tmp_path / "model.pt2")
    module, input = torch.export.load(tmp_path / "model.pt2").module(), torch.randn(2, 30, 5)
    kernels.passes.clear()
    assert torch.equal(module(input), fast(input)) and kernels.passes == {"forward": 4}
    with pytest.raises(RuntimeError, match="no gradients"):
        module(input.requires_grad_())


def test_compilers_and_modes_see_the_operator():
    frozen, input = freeze(nn.GRU(128, 72), torch.int8), torch.randn(5, 2, 128)
    compiled = torch.compile(frozen, fullgraph=True, backend="aot_eager")
    with FlopCounterMode(display=False) as counter:
        counted = frozen(input)
    assert counter.get_total_flops() == 2 * 10 * 216 * 200
    for found in compiled(input), counted:
        assert_close(found, frozen(input), rtol=0, atol=0)
    call = frozen._fused_gru_call(input)
    torch.library.opcheck(_frozen_calls.frozen_gru, (frozen._fused_gru_scales(), *call))
    with pytest.raises(RuntimeError, match="no gradients"):
        torch.func.jvp(frozen, (input,), (input,))
