"""The Python side of CUDA: the self-check, its fall-back, autocast and TF32. No GPU is needed."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import cuda_backends
import pytest
import torch
from torch._subclasses import FakeTensorMode
from twins import STACK, assert_same, outcome, randn, variant

import fused_gru
from fused_gru import (
    _autocast,
    _dispatch,
    _gpu,
    _gpu_check,
    _lowering,
    _norms,
    _reference,
    _torch_internals,
)
from fused_gru._call import Call

CPU = torch.device("cpu")


@pytest.fixture
def first_use(monkeypatch):
    """A process that sees a GPU, on which nothing has been checked yet."""
    monkeypatch.setattr(_gpu, "_warned", set())
    monkeypatch.setattr(_gpu, "kernels", cuda_backends.simulated())
    monkeypatch.setattr(_gpu, "_sees_gpu", lambda: True)
    # One problem of each family, for speed.
    firsts = {
        p.family: p for p in reversed([*_gpu_check.problems(_gpu.kernels.module.tile_shapes, 4)])
    }
    monkeypatch.setattr(_gpu_check, "problems", lambda *_: firsts.values())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


def routed_on_fake_gpu(dtype, cell=False):
    layer = fused_gru.GRU(3, 4, dtype=torch.promote_types(dtype, torch.float32))
    with FakeTensorMode():
        weights = [torch.empty(w.shape, dtype=w.dtype, device="cuda") for w in layer.parameters()]
        leading = (2,) if cell else (1, 2)
        input, hx = (torch.empty(*leading, size, dtype=dtype, device="cuda") for size in (3, 4))
        return _dispatch.choose(Call(input, hx, weights, cell=cell))[:2]


@pytest.mark.parametrize(("steps", "gates"), [(1, 2), (6, 3)])
def test_coupled_gates_are_written_out_for_the_persistent_kernels(steps, gates):
    with FakeTensorMode():
        input, *weights = (torch.empty(s, device="cuda") for s in ((steps, 2, 3), (8, 3), (8, 4)))
        call = Call(input, None, weights, bias=False, coupled_gates=True)
        assert _lowering.is_needed(call)
        assert _lowering.with_kernel_weights(call).weights[1].shape == (gates * 4, 4)


def test_coupled_gates_written_out_compute_the_same(kernels):
    layer, input = variant(coupled_gates=True, **STACK), randn(6, 2, 3, grad=True)

    def written_out(input):
        return _dispatch.run(_lowering.uncoupled(layer._fused_gru_call(input)))

    assert_same(outcome(layer, input, call=written_out), outcome(layer, input))


def with_wrong(family):
    """Kernels in which one family leaves some rows of weight_hh's gradient at zero."""

    class Wrong(cuda_backends.Simulated):
        def read_backward(self, call, saved, gradients):
            self.gradients = gradients
            return super().read_backward(call, saved, gradients)

        def backward(self, descriptor):
            super().backward(descriptor)
            if self.family == family:
                self.gradients.weights[1][:8] = 0

    return Wrong(_gpu.kernels.module)


def test_the_self_check_runs_every_family_and_leaves_no_trace(first_use):
    def loops():
        return [_gpu.kernels.module.loops_run(name) for name in ("step", "block", "tile", "grid")]

    before, state, packed = loops(), torch.get_rng_state(), []
    with torch.autograd.graph.saved_tensors_hooks(packed.append, id), torch.inference_mode():
        assert _gpu.refusal(torch.empty(0)) is None
    after = loops()
    assert all(new > old for new, old in zip(after, before, strict=True))
    assert torch.equal(torch.get_rng_state(), state) and not packed
    assert _gpu.refusal(torch.empty(0)) is None and loops() == after


@pytest.mark.parametrize(
    ("dtype", "machine", "families"),
    [
        (torch.float16, "T4", "step block tile grid"),
        pytest.param(
            torch.bfloat16, "H100", "step block tile cluster grid", marks=pytest.mark.slow
        ),
        (torch.float64, "H100", "step"),
        pytest.param(torch.float32, "4090", "step block tile grid", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_right_kernels_pass_the_self_check(dtype, machine, families):
    kernels = cuda_backends.simulated(machine)
    before = {name: kernels.module.loops_run(name) for name in cuda_backends.FAMILIES}
    assert _gpu_check.run(kernels, CPU, dtype, cuda_backends.FAMILIES) == {}
    assert [n for n in before if kernels.module.loops_run(n) > before[n]] == families.split()


def test_the_self_check_stays_clear_of_batch_norms_floor(monkeypatch):
    (problem,) = (p for p in _gpu_check.problems([], 4) if p.options.get("norm") == "batch")
    monkeypatch.setattr(_norms, "scale_of", scale_of := mock.Mock(wraps=_norms.scale_of))
    _reference.run(_gpu_check._drawn(problem)[0])
    assert min(call.args[0].min() for call in scale_of.call_args_list) > 1.1 * 5e-3


def planned(steps, hidden, **options):
    """The families of a call in float16, or why the kernels refuse it."""
    layer = fused_gru.GRU(3, hidden, dtype=torch.float16, **options)
    found = _gpu.kernels.read(layer._fused_gru_call(torch.empty(steps, 2, 3, dtype=torch.float16)))
    return found if isinstance(found, str) else _gpu.kernels.families(found)


def test_a_wrong_family_is_turned_off_alone_with_one_warning(first_use, monkeypatch):
    monkeypatch.setattr(_gpu, "kernels", with_wrong("block"))
    assert planned(100, 20) == {"block"}
    message = r"block family.*weight_hh's gradient is off by 0\.\d+ \(T=10, B=3, H=24, padded\)"
    with pytest.warns(UserWarning, match=message) as caught:
        assert [_gpu.refusal(torch.empty(0, dtype=torch.float16)) for _ in range(2)] == [None, None]
    assert len(caught) == 1
    assert (planned(100, 20), planned(100, 200)) == ({"tile"}, {"grid"})


def test_a_wrong_step_family_leaves_the_others_their_calls(first_use, monkeypatch):
    monkeypatch.setattr(_gpu, "kernels", with_wrong("step"))
    with pytest.warns(UserWarning, match="step family"):
        assert "step family failed" in _gpu.refusal(torch.empty(0, dtype=torch.float16))
    assert planned(100, 200) == {"grid"}
    assert planned(100, 200, reset_after=False) == "the step family failed its self-check"


def test_a_refused_launch_fails_the_self_check(first_use):
    kernels = cuda_backends.simulated(resident_blocks=1)
    verdict = _gpu_check.run(kernels, CPU, torch.float16, cuda_backends.FAMILIES)
    assert [*verdict] == ["grid"] and "refused its launch" in verdict["grid"]


def test_the_self_check_waits_until_a_capture_is_over(first_use, monkeypatch):
    checked = []
    monkeypatch.setattr(_gpu_check, "run", lambda *arguments: checked.append(arguments) or {})
    with monkeypatch.context() as during:
        during.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert _gpu.refusal(torch.empty(0)) is None and not checked
    assert _gpu.refusal(torch.empty(0)) is None and len(checked) == 1


def test_the_compiler_takes_the_verdict_as_a_constant(first_use):
    @torch.compile(backend="eager", fullgraph=True)
    def choose(input):
        return input + (1 if _gpu.refusal(input) is None else 2)

    assert choose(torch.zeros(1, dtype=torch.float64)) == 1
    assert _gpu.kernels.failed == {(CPU, torch.float64): {}}


def test_a_build_without_cuda_warns_once_and_uses_torch(first_use, monkeypatch):
    monkeypatch.setattr(_gpu, "kernels", None)
    with pytest.warns(UserWarning, match="FUSED_GRU_CUDA=1") as caught:
        found = {routed_on_fake_gpu(dtype)[0] for dtype in (torch.float32, torch.float64)}
    assert len(caught) == 1
    assert found == {("torch", "this build has no CUDA kernels")}


@pytest.mark.parametrize(
    ("recent", "cell", "given", "expected"),
    [
        (False, False, torch.float32, torch.float16),
        (False, False, torch.bfloat16, torch.float16),
        (False, True, torch.float32, torch.bfloat16),
        (False, False, torch.float64, torch.float64),
        (True, False, torch.float32, torch.bfloat16),
    ],
    ids=str,
)
def test_autocast_casts_as_for_torch(first_use, monkeypatch, recent, cell, given, expected):
    monkeypatch.setattr(_autocast, "CUDNN_TAKES_AUTOCAST_DTYPE", recent)
    monkeypatch.setattr(_gpu_check, "run", lambda *arguments: {})
    for module in _dispatch, _torch_internals:
        monkeypatch.setattr(module, "is_any_autocast_enabled", lambda: True)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: device == "cuda")
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda device: torch.bfloat16)
    route, call = routed_on_fake_gpu(given, cell)
    assert (route.name, call.input.dtype, call.hx.dtype) == ("operator", expected, expected)


@pytest.mark.parametrize("rnn", ["tf32", "ieee"])
@pytest.mark.parametrize("matmul", ["tf32", "ieee"])
def test_tf32_follows_the_flag_of_torchs_layer(monkeypatch, request, rnn, matmul):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", rnn)
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    torch.backends.cuda.matmul.fp32_precision = matmul
    assert _gpu.allows_tf32(Call(torch.empty(2, 1, 3), None, [])) == (rnn == "tf32")
    packed = Call(torch.empty(2, 3), None, [], batch_sizes=torch.ones(2))
    assert _gpu.allows_tf32(packed) == (rnn == "tf32")
    for one_step in torch.empty(2, 3), torch.empty(1, 2, 3):
        assert _gpu.allows_tf32(Call(one_step, None, [], cell=one_step.dim() == 2)) == (
            rnn == matmul == "tf32"
        )


def test_self_checks_on_several_threads_do_not_disturb_each_other(first_use):
    def check(_):
        return _gpu_check.run(_gpu.kernels, CPU, torch.float16, ["step", "block"])

    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(check, range(2))] == [{}, {}]


def test_a_runtime_that_cannot_start_leaves_every_call_to_torch(first_use, monkeypatch):
    broken = mock.Mock(side_effect=RuntimeError("CUDA driver version is insufficient"))
    monkeypatch.setattr(_gpu.kernels.module, "explain", broken)
    with pytest.warns(UserWarning, match="driver version"):
        assert _gpu.refusal(torch.empty(0, dtype=torch.float16)) is not None
    assert planned(100, 20) == "the step family failed its self-check"
