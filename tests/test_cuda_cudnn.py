"""Which calls on a GPU go to torch's own GRU, and the promises that hold when they do.

The simulated GPU decides, and torch's CPU layer stands in for cuDNN.
"""

import cuda_backends
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from twins import STACK, assert_same, assert_twins_agree, pack, randn, twins

import fused_gru
from fused_gru import _cudnn, _torch_gru


@pytest.fixture
def gpu(monkeypatch):
    backend = cuda_backends.install_simulated(monkeypatch, machine="4090")
    backend.kernels.takes_all = False
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")
    return backend


@pytest.fixture
def cudnn(gpu, monkeypatch):
    """The calls that reach torch's layer. In float64 those are all but the shortest."""
    calls, run_layer = [], _torch_gru.run_layer
    monkeypatch.setattr(_torch_gru, "run_layer", lambda c: calls.append(c) or run_layer(c))
    yield calls
    assert calls and not gpu.passes


def route(steps, batch, hidden, dtype=torch.float32, options=None, **extras):
    layer = fused_gru.GRU(1, hidden, dtype=dtype, **options or {})
    return fused_gru.explain(layer, torch.ones((), dtype=dtype).expand(steps, batch, 1), **extras)


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        ((256, 16, 64), "autograd"),
        ((256, 2000, 128), "autograd"),
        ((256, 16, 512), "autograd"),
        ((256, 16, 1024, torch.float16), "autograd"),
        ((256, 16, 1024), "cudnn"),
        ((256, 1024, 512), "cudnn"),
        ((256, 16, 64, torch.float64), "cudnn"),
        # cuDNN cannot take these.
        ((65536, 1, 1024), "autograd"),
        ((1024, 1024, 1024), "autograd"),
        ((256, 0, 1024), "autograd"),
        ((256, 16, 1024, torch.float32, {"reset_after": False}), "autograd"),
    ],
    ids=str,
)
def test_routes(gpu, shape, name):
    assert route(*shape).split()[0] == name


def test_explain_says_why(gpu):
    assert route(256, 16, 1024) == "cudnn route (the step family would not clearly be faster)"
    assert fused_gru.explain(fused_gru.GRUCell(3, 4), torch.ones(3)).startswith("torch route (")
    variant = fused_gru.GRUCell(3, 4, reset_after=False)
    assert fused_gru.explain(variant, torch.ones(3)).startswith("autograd")


def test_what_keeps_a_call_from_cudnn(gpu, request):
    assert route(256, 1, 1024, lengths=[3]).startswith("autograd")
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        assert route(256, 1, 1024).startswith("autograd")
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert route(256, 1, 1024).startswith("autograd")


@pytest.mark.parametrize("options", [{}, STACK | {"batch_first": True, "dropout": 0.5}], ids=str)
def test_the_results_are_torchs(cudnn, options):
    pair = twins(**options)
    assert_twins_agree(pair, randn(20, 20, 3, grad=True))
    assert_twins_agree(pair, randn(20, 3, grad=True))
    packed = pack(randn(20, 20, 3), [20] * 19 + [4])
    assert_twins_agree(pair, packed)
    with torch.no_grad():
        assert_same(*(layer.eval()(packed)[1] for layer in pair))


def test_eval_mode_asks_cudnn_for_what_its_backward_needs(cudnn):
    pair = [layer.eval() for layer in twins(**STACK, dropout=0.5)]
    assert_twins_agree(pair, randn(20, 2, 3, grad=True), randn(4, 2, 5, grad=True))
    assert all(call.training and call.dropout == 0 for call in cudnn)


def test_second_derivatives_never_reach_its_backward(cudnn, monkeypatch):
    monkeypatch.delattr(_cudnn.Graph, "backward")
    input, found = randn(20, 2, 3, grad=True), []
    for layer in twins():
        output = layer(input)[0]
        (grad,) = torch.autograd.grad(output.sum(), input, create_graph=True)
        found.append(
            torch.autograd.grad(grad.square().sum(), layer.weight_hh_l0, retain_graph=True)
        )
    assert_same(*found)


def test_results_may_be_edited_and_the_graph_kept(cudnn):
    input, found = randn(20, 2, 3, grad=True), []
    for layer in twins():
        layer.bias_ih_l0.requires_grad_(False)
        output, h_n = layer(input)
        loss = output.mul_(2).sum() + h_n.mul_(3).sum()
        found.append(
            [torch.autograd.grad(loss, input, retain_graph=keep) for keep in (True, False)]
        )
        with pytest.raises(RuntimeError, match="second time"):
            torch.autograd.grad(loss, input)
    assert_same(*found)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_computes_again_once(cudnn, reentrant):
    (ours, theirs), input = twins(**STACK, dropout=0.5), randn(20, 2, 3, grad=True)
    for layer in ours, theirs:
        torch.manual_seed(0)
        checkpoint(layer, input, use_reentrant=reentrant)[0].square().sum().backward()
    assert_same(*([p.grad for p in layer.parameters()] for layer in (ours, theirs)))
    assert len(cudnn) == 2 * ours.num_layers


def test_cudnn_gets_tensors_that_it_can_take(cudnn):
    """It refuses a strided state, and would read biases from behind a layer's matrices."""
    pair = twins(**STACK, bias=False, dropout=0.5)
    assert_twins_agree(pair, randn(20, 2, 3), randn(4, 1, 5).expand(4, 2, 5))
    own = {weight.data_ptr() for weight in pair[0].parameters()}
    assert all(c.hx.is_contiguous() and c.weights[0].data_ptr() not in own for c in cudnn)
