"""Each CUDA kernel family against nn.GRU and _reference.py, on the executor and on a GPU."""

import copy

import cuda_backends
import pytest
import torch
from cuda_backends import FAMILIES
from hypothesis import given, settings
from parity import Case, by_reference, cases, error
from torch.nn.utils.rnn import pack_padded_sequence

import fused_gru

BOTH = {"bidirectional": True}
MASKED = BOTH | {"recurrent_dropout": 0.5}
each_family = pytest.mark.parametrize("family", FAMILIES)


@each_family
@settings(max_examples=12)
@given(case=cases(variants=True, largest=(18, 10, 9, 40)))
def test_random_cases(cuda_backend, family, case):
    case.options["num_layers"] = min(case.options["num_layers"], 2)
    if family != "step":
        case.dtype, case.hidden = (
            torch.float32,
            max(case.hidden, {"cluster": 33, "grid": 17}.get(family, 3)),
        )
        case.options.update(reset_after=True, norm=None, zoneout=0, nonlinearity="tanh")
        # Coupled gates are rewritten for these families, but only on a real GPU.
        case.options["coupled_gates"] &= cuda_backend.device == "cuda" and case.steps > 1
        case.scales = {}
    with cuda_backend.only(family):
        case.check(cuda_backend)


@pytest.mark.parametrize("hidden", [32, 33, 64, 65, 128])
def test_each_width_of_block(cuda_backend, hidden):
    with cuda_backend.only("block"):
        Case(19, 3, 4, hidden, MASKED, ragged="lengths", resets=True).check(cuda_backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["float32", "float16"])
@pytest.mark.parametrize("large", [False, True], ids=["many_sequences", "many_units"])
@pytest.mark.parametrize("shape", range(cuda_backends.TILE_SHAPES))
def test_each_tile_shape(cuda_backend, shape, large, dtype):
    shapes = cuda_backend.kernels.module.tile_shapes
    assert len(shapes) == cuda_backends.TILE_SHAPES
    family, units, most = shapes[shape]
    many = 260 if units * dtype.itemsize <= 128 else 200  # as fits in shared memory
    hidden = (units // 2 + 1, units)[large] if family == "tile" else (2 * units + 1, many)[large]
    cuda_backend.kernels.shape, cuda_backend.kernels.sequences = shape, 1 if large else most
    batch = 2 if large else most + 3
    case = Case(6, batch, 4, hidden, MASKED, dtype, ragged="lengths", resets=True)
    with cuda_backend.only(family):
        layer = case.layer().to(cuda_backend.device)
        plan = fused_gru.explain(layer, layer.weight_ih_l0.new_empty(6, batch, 4))
        assert plan.count(f"blocks of {units} units") == 2
        case.check(cuda_backend)


def test_a_batch_that_takes_several_grids(cuda_backend):
    cuda_backend.kernels.processors, cuda_backend.kernels.sequences = 8, 2
    case = Case(6, 9, 4, 20, BOTH, ragged="packed")
    with cuda_backend.only("grid"):
        layer = case.layer().to(cuda_backend.device)
        plan = fused_gru.explain(layer, layer.weight_ih_l0.new_empty(6, 9, 4))
        assert "3 launches of 8 blocks" in plan
        case.check(cuda_backend)


@pytest.mark.parametrize("norm", [None, "layer"])
def test_step_with_more_units_than_threads(cuda_backend, norm):
    with cuda_backend.only("step"):
        Case(3, 2, 4, 300, {"norm": norm}).check(cuda_backend)


@each_family
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_tensors(cuda_backend, family, dtype):
    with cuda_backend.only(family):
        Case(10, 9, 6, 45, BOTH | {"num_layers": 2}, dtype, ragged="packed").check(cuda_backend)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_relu_with_enough_values_that_some_lie_at_its_kink(cuda_backend, dtype):
    Case(30, 32, 32, 64, {"nonlinearity": "relu", "num_layers": 2}, dtype).check(cuda_backend)


@each_family
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_variants(cuda_backend, family, dtype):
    options = MASKED | {"reset_after": family != "step"}
    with cuda_backend.only(family):
        Case(10, 5, 6, 38, options, dtype, ragged="lengths", resets=True).check(cuda_backend)


@each_family
def test_tf32_is_as_accurate_as_float16(cuda_backend, family, monkeypatch):
    """Both have 11 significant bits. The error also shows that TF32 was used at all."""
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")
    case = Case(10, 9, 64, 48, BOTH)
    layer = case.layer()
    exact = case.oracle(copy.deepcopy(layer).double())
    half = case.oracle(copy.deepcopy(layer).half())
    with cuda_backend.only(family):
        ours = case.results(layer.to(cuda_backend.device), cuda_backend.device)
    for name in exact:
        assert error(ours[name], exact[name]) <= error(half[name], exact[name]) * 2, name
    if cuda_backend.device == "cpu":  # the real cuBLAS may decline to use it on so small a product
        assert error(ours["output"], exact["output"]) > 1e-5


@each_family
def test_padding_and_resets_hold_nan_back(cuda_backend, family):
    layer = fused_gru.GRU(3, 36, bidirectional=True, device=cuda_backend.device)
    clean = torch.randn(11, 4, 3, device=cuda_backend.device)
    lengths, resets = torch.tensor([11, 0, 6, 11]), torch.zeros(11, 4, dtype=torch.bool)
    resets[[4, 7], 3] = True
    padding = (torch.arange(11)[:, None] >= lengths).to(clean.device)

    def run(input, grad):
        output, h_n = layer(input.requires_grad_(), None, lengths, resets)
        return output, h_n, *torch.autograd.grad(output, [input, *layer.parameters()], grad)

    grad = torch.randn(11, 4, 72, device=clean.device)
    with cuda_backend.only(family):
        expected = run(clean.clone(), grad)
        padded = run(*(t.masked_fill(padding[..., None], torch.nan) for t in (clean, grad)))
        clean[5, 3] = torch.nan
        output, h_n, grad_input, *_ = run(clean, grad)
    assert all(map(torch.equal, padded, expected))
    spoiled = torch.zeros_like(padding)
    spoiled[4:7, 3] = True
    assert torch.equal(output.isnan().any(2), spoiled)
    assert torch.equal(h_n, expected[1])
    assert torch.equal(grad_input[~spoiled], expected[2][~spoiled])


@each_family
def test_strided_and_expanded_tensors(cuda_backend, family):
    layer = fused_gru.GRU(5, 34, 2, bidirectional=True, device=cuda_backend.device)
    like = {"device": cuda_backend.device, "requires_grad": True}
    input, h0 = torch.randn(5, 3, 12, **like), torch.randn(4, 1, 34, **like)

    def run(lay_out):
        sources = input, h0, *layer.parameters()
        output, h_n = layer(lay_out(input.permute(2, 1, 0)[::2]), lay_out(h0.expand(4, 3, 34)))
        grads = [lay_out(h0.detach()[0, 0, 0].expand_as(result)) for result in (output, h_n)]
        return output, h_n, *torch.autograd.grad((output, h_n), sources, grads)

    with cuda_backend.only(family):
        expected = run(torch.Tensor.contiguous)
        for weight in layer.parameters():
            weight.data = torch.stack([weight.data.t()] * 2, -1)[..., 0].t()
        torch.testing.assert_close(run(lambda tensor: tensor), expected)


@each_family
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_float32_weights_beside_16_bit_input(cuda_backend, family, dtype):
    """As under autocast: the results are narrow, and the weights' gradients wide."""
    device = cuda_backend.device
    layer = fused_gru.GRU(6, 36, 2, bidirectional=True, device=device)
    input = torch.randn(5, 3, 6, device=device).to(dtype)
    exact = fused_gru.revert(copy.deepcopy(layer).cpu().double())
    exact(input.cpu().double())[0].square().sum().backward()
    with cuda_backend.only(family), torch.autocast(device, dtype):
        output = layer(input)[0]
    with cuda_backend.only(family):
        output.float().square().sum().backward()
    assert output.element_size() == 2
    for ours, theirs in zip(layer.parameters(), exact.parameters(), strict=True):
        assert error(ours.grad, theirs.grad) < 2 * torch.finfo(dtype).eps


@each_family
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"reset_after": False, "norm": "layer"}])
def test_cell(cuda_backend, family, options):
    cell = fused_gru.GRUCell(7, 40, **options)
    sources = torch.randn(5, 7), torch.randn(5, 40)

    def run(cell, device):
        inputs = [source.to(device, cell.weight_hh.dtype).requires_grad_() for source in sources]
        state = cell(*inputs)
        return state, *torch.autograd.grad(state.square().sum(), [*inputs, *cell.parameters()])

    with by_reference():
        exact = run(copy.deepcopy(cell).double(), "cpu")
    with cuda_backend.only("step" if "norm" in options else family):
        ours = run(cell.to(cuda_backend.device), cuda_backend.device)
    assert max(map(error, ours, exact)) < 2e-6


def test_more_distinct_lengths_than_one_upload_holds(cuda_backend):
    layer = fused_gru.GRU(1, 2)
    packed = pack_padded_sequence(torch.randn(200, 200, 1), torch.arange(200, 0, -1))
    with torch.no_grad():
        expected = fused_gru.revert(copy.deepcopy(layer))(packed)
        with cuda_backend.only("block"):
            output, h_n = layer.to(cuda_backend.device)(packed.to(cuda_backend.device))
    torch.testing.assert_close((output.data.cpu(), h_n.cpu()), (expected[0].data, expected[1]))


def test_more_steps_than_cudnn_takes(cuda_backend):
    layer, input = fused_gru.GRU(1, 3), torch.randn(66000, 1, 1)
    with torch.no_grad():
        with cuda_backend.only("block"):
            output = copy.deepcopy(layer).to(cuda_backend.device)(input.to(cuda_backend.device))[0]
        expected = fused_gru.revert(layer)(input[-20:], output[-21:-20].cpu())[0]
    torch.testing.assert_close(output[-20:].cpu(), expected)


@each_family
def test_backward_in_eval_mode(cuda_backend, family):
    with cuda_backend.only(family):
        Case(3, 2, 3, 34, {"num_layers": 2, "dropout": 0.5}, training=False).check(cuda_backend)


@each_family
def test_no_schedule_changes_a_bit(monkeypatch, family):
    options = MASKED | ({"norm": "layer"} if family == "step" else {})
    case = Case(18, 3, 4, 40, options, ragged="lengths", resets=True)
    found = []
    for schedule in cuda_backends.SCHEDULES:
        backend = cuda_backends.install_simulated(monkeypatch, schedule=schedule)
        with backend.only(family):
            found.append(case.results(case.layer()))
    for name, first in found[0].items():
        assert torch.equal(first, found[1][name]) and torch.equal(first, found[2][name]), name
    case.check(backend)


@pytest.mark.parametrize(
    ("dtype", "hidden", "family"),
    [
        (torch.float32, 128, "block"),
        (torch.float32, 130, "step"),
        (torch.bfloat16, 130, "step"),
        (torch.float16, 130, "grid"),
    ],
)
def test_the_oldest_gpu(monkeypatch, dtype, hidden, family):
    """A T4 has little shared memory, no asynchronous copy, and mma for float16 alone."""
    backend = cuda_backends.install_simulated(monkeypatch, machine="T4")
    with backend.only(family):
        backend.kernels.family = ""
        Case(10, 2, 4, hidden, {"num_layers": 2}, dtype).check(backend)


@pytest.mark.parametrize(("resident_blocks", "family"), [(10, "grid"), (1, "step")])
def test_a_refused_grid_tries_fewer_blocks(monkeypatch, resident_blocks, family):
    backend = cuda_backends.install_simulated(
        monkeypatch, machine="4090", resident_blocks=resident_blocks
    )
    with backend.only(family):
        backend.kernels.family = "grid"
        Case(4, 3, 4, 130, ragged="packed").check(backend)
