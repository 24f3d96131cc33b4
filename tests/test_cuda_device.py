"""What only a GPU can show: full sizes, streams, graphs, autocast and races."""

import copy
from concurrent.futures import ThreadPoolExecutor

import cuda_backends
import pytest
import torch
from cuda_backends import FAMILIES
from parity import Case, error
from torch.nn.utils.rnn import pack_padded_sequence

import fused_gru

each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture
def gpu(monkeypatch):
    return cuda_backends.install_gpu(monkeypatch)


def train(layer, input, **extras):
    output, h_n = layer(input, **extras)
    output = output if isinstance(output, torch.Tensor) else output.data
    grads = torch.autograd.grad(output.square().sum() + h_n.sum(), [*layer.parameters()])
    return output.detach(), h_n.detach(), *grads


def same(first, second):
    return all(map(torch.equal, first, second))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("batch", "hidden"), [(300, 32), (200, 128), (1, 256), (256, 256), (70, 500), (17, 1024)]
)
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_full_sizes_beside_cudnn(gpu, monkeypatch, dtype, batch, hidden, precision):
    case = Case(24, batch, 40, hidden, {"bidirectional": batch != 256}, dtype, ragged="packed")
    layer = case.layer().cuda()
    theirs = fused_gru.revert(copy.deepcopy(layer))
    exact = case.results(copy.deepcopy(theirs).double(), "cuda")
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", precision)
    oracle, ours = case.results(theirs, "cuda"), case.results(layer, "cuda")
    assert gpu.passes == {"forward": 1, "backward": 1}
    for name in exact:
        assert error(ours[name], exact[name]) <= max(4 * error(oracle[name], exact[name]), 2e-6)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("ragged", [None, "packed"])
def test_calls_that_go_to_cudnn(gpu, bias, ragged):
    """Dropout makes them one call for each layer, on a part of the flat weights."""
    gpu.kernels.takes_all = False
    options = {"num_layers": 2, "bias": bias, "dropout": 1e-30, "bidirectional": True}
    case = Case(40, 30, 8, 24, options, torch.float64, ragged=ragged)
    layer = case.layer()
    exact, ours = case.oracle(layer), case.results(layer.cuda(), "cuda")
    assert not gpu.passes
    assert all(error(ours[name], exact[name]) < 1e-12 for name in exact)


@each_family
def test_a_thousand_repeats_agree(gpu, family):
    layer = fused_gru.GRU(8, 120, bidirectional=True).cuda()
    input = torch.randn(20, 70, 8, device="cuda")
    with gpu.only(family):
        first = train(layer, input)
        assert all(same(train(layer, input), first) for _ in range(1000))


@each_family
def test_threads_on_their_own_streams(gpu, family):
    layer, input = fused_gru.GRU(8, 100).cuda(), torch.randn(50, 140, 8, device="cuda")

    def on_a_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(input)
            torch.cuda._sleep(10**7)  # a kernel on another stream would read the zeros
            found = train(copy.deepcopy(layer), late.copy_(input))
            torch.cuda.current_stream().synchronize()
        return found

    with gpu.only(family), ThreadPoolExecutor(4) as pool:
        expected = train(layer, input)
        torch.cuda.synchronize()
        assert all(same(found, expected) for found in pool.map(on_a_stream, range(12)))


@each_family
@pytest.mark.parametrize("ragged", [None, "packed", "lengths"])
def test_a_graph_replays_on_new_data(gpu, family, ragged):
    layer = fused_gru.GRU(8, 72, 2, bidirectional=True).cuda()
    input = data = torch.randn(12, 4, 8, device="cuda")
    lengths = torch.tensor([12, 9, 9, 1])
    if ragged == "packed":
        input = pack_padded_sequence(input, lengths)
        data = input.data
    extras = {"lengths": lengths.cuda()} if ragged == "lengths" else {}
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with gpu.only(family):
        with torch.cuda.stream(stream):
            train(layer, input, **extras)
        with torch.cuda.graph(graph, stream=stream):
            captured = train(layer, input, **extras)
        data.normal_()
        graph.replay()
        torch.testing.assert_close(captured, train(layer, input, **extras))


@each_family
def test_a_call_never_waits_for_the_device(gpu, family):
    layer, input = fused_gru.GRU(8, 72).cuda(), torch.randn(5, 3, 8, device="cuda")
    packed, done = pack_padded_sequence(input, [5, 4, 2]), torch.cuda.Event()
    with gpu.only(family):
        train(layer, packed)
        torch.cuda._sleep(10**9)
        done.record()
        train(layer, packed)
        assert not done.query()


def test_pinned_lengths_and_resets_may_be_refilled_at_once(gpu):
    layer, input = fused_gru.GRU(8, 72).cuda(), torch.randn(5, 3, 8, device="cuda")
    extras = {"lengths": torch.tensor([5, 4, 2]), "resets": torch.eye(5, 3, dtype=torch.bool)}
    expected = train(layer, input, **extras)
    pinned = {name: tensor.pin_memory() for name, tensor in extras.items()}
    torch.cuda._sleep(10**8)
    found = train(layer, input, **pinned)
    for tensor in pinned.values():
        tensor.zero_()
    assert same(found, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.GRUCell])
def test_autocast_is_torchs(gpu, kind, dtype):
    theirs = kind(8, 40).cuda()
    ours, input = fused_gru.convert(copy.deepcopy(theirs)), torch.randn(6, 8, device="cuda")
    with torch.autocast("cuda", dtype):
        found, expected = ours(input), theirs(input)
    torch.testing.assert_close(found, expected, atol=2e-2, rtol=0)
    assert gpu.passes["forward"] == 1


def test_compiled_calls_run_the_kernels(gpu):
    layer, input = fused_gru.GRU(8, 40).cuda(), torch.randn(6, 3, 8, device="cuda")
    with torch._dynamo.config.patch(allow_rnn=True):
        found = train(torch.compile(layer, backend="aot_eager", fullgraph=True), input)
    assert gpu.passes == {"forward": 1, "backward": 1}
    torch.testing.assert_close(found, train(layer, input))


def test_offsets_past_32_bits(gpu):
    if torch.cuda.mem_get_info()[0] < 50 << 30:
        pytest.skip("needs 50 GB of GPU memory")
    layer, input = fused_gru.GRU(4, 128).cuda(), torch.randn(900, 1, 4, device="cuda")
    alone = train(layer, input)
    for family in FAMILIES:
        with gpu.only(family):
            found = train(layer, input.expand(900, 4096, 4))
        assert error(found[0][:, -1], alone[0][:, 0].double()) < 1e-5
        for ours, one in zip(found[2:], alone[2:], strict=True):
            assert error(ours / 4096, one.double()) < 1e-2


def test_running_out_of_memory_raises_torchs_error(gpu):
    layer = fused_gru.GRU(2**20, 1).cuda()
    input = torch.ones((), device="cuda").expand(1024, 1024, 2**20)
    with pytest.raises(torch.OutOfMemoryError):
        layer(input)


def test_a_device_that_is_not_current(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layer, input = fused_gru.GRU(8, 200).cuda(), torch.randn(20, 3, 8, device="cuda")
    expected = train(layer, input)
    found = train(layer.to("cuda:1"), input.to("cuda:1"))
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(found, expected, check_device=False)
