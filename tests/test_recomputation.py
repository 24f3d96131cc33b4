"""Past a limit on memory, forward saves only the states, and backward forms the gates again."""

import os

import pytest
import torch
from hypothesis import given, settings
from native_calls import plans
from parity import Case, cases, error
from torch.utils.checkpoint import checkpoint

import fused_gru
from fused_gru import _kernels

AGAIN = "forming the gates again"


def saved_size(layer, input, **extras):
    return layer(input, **extras)[0].grad_fn.saved_tensors[-1].numel()


def gradients(layer, input, forward=None):
    output, h_n = (forward or layer)(input)
    return torch.autograd.grad(output.square().sum() + h_n.sum(), [input, *layer.parameters()])


@pytest.fixture
def limited(kernels):
    kernels.force_most_saved_bytes(0)
    return kernels


@settings(max_examples=25)
@given(cases(variants=True, largest=(7, 19, 40, 70)), plans)
def test_any_plan_on_any_case(cpu_backend, case, plan):
    case.options.update(reset_after=True, norm=None)
    case.scales.pop("state_scale", None)
    # Enough rows that the copy of the weights takes less room than the gates, even when packed.
    case.steps += 4 * (case.inputs + 3 * case.hidden + 32) // case.batch // 3
    cpu_backend.force_most_saved_bytes(0)
    cpu_backend.force_plan(**plan)
    shape = [case.steps, case.batch][:: -1 if case.options["batch_first"] else 1]
    input = torch.zeros(*shape, case.inputs, dtype=case.dtype)
    assert AGAIN in fused_gru.explain(case.layer(), input)
    case.check(cpu_backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("steps", "batch"), [(120, 1), (4, 40)])
def test_the_planners_own_plans(cpu_backend, steps, batch, dtype):
    cpu_backend.force_most_saved_bytes(0)
    case = Case(steps, batch, 5, 48, dtype=dtype)
    assert AGAIN in fused_gru.explain(case.layer(), torch.zeros(steps, batch, 5, dtype=dtype))
    case.check(cpu_backend)


def test_what_is_saved_stays_at_the_limit_until_the_states_pass_it(limited):
    layer, limit = fused_gru.GRU(16, 16), 80_000
    limited.force_most_saved_bytes(4 * limit)
    of_weights = sum(weight.numel() for weight in layer.parameters())
    for steps, size in (1000, limit), (1001, limit), (4000, limit), (9000, 144_000 + of_weights):
        input = torch.zeros(steps, 1, 16)
        assert saved_size(layer, input) == size
        assert (AGAIN in fused_gru.explain(layer, input)) == (steps > 1000)


@pytest.mark.skipif(not hasattr(os, "sysconf"), reason="Windows")
def test_the_limit_is_half_of_the_memory():
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    assert 0 <= memory // 2 - _kernels.cpu.most_saved_bytes() < 256 << 20


@pytest.mark.parametrize(
    "options", [{"reset_after": False}, {"norm": "layer"}, {"norm": "batch"}, {}], ids=str
)
def test_some_variants_always_save_their_gates(limited, options):
    layer, input = fused_gru.GRU(4, 8, **options), torch.randn(50, 4, 4)
    extras = {} if options else {"state_scale": torch.rand(50, 4, 1)}
    assert saved_size(layer, input, **extras) >= 5 * 50 * 4 * 8


def test_weights_may_be_edited_where_they_may_without_the_limit(limited):
    layer, input = fused_gru.GRU(4, 8), torch.randn(50, 4, 4)
    assert AGAIN in fused_gru.explain(layer, input)
    weights = [*layer.parameters()]
    expected = torch.autograd.grad(layer(input)[0].sum(), weights)
    loss = layer(input)[0].sum()
    with torch.no_grad():
        for weight in layer.weight_ih_l0, layer.bias_ih_l0, layer.bias_hh_l0:
            weight.add_(1)
    assert all(map(torch.equal, torch.autograd.grad(loss, weights), expected))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_both_sides_of_the_limit(limited, backend):
    layer = fused_gru.GRU(4, 8, 2, bidirectional=True)
    limited.force_most_saved_bytes(100_000)
    torch._dynamo.reset()
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    with (
        torch._dynamo.config.patch(allow_rnn=True, error_on_recompile=True),
        torch.compiler.config.patch(force_disable_caches=True),  # they would keep this limit
    ):
        for steps in 5, 90, 900:
            input = torch.randn(steps, 3, 4, requires_grad=True)
            assert (AGAIN in fused_gru.explain(layer, input)) == (steps > 5)
            limited.passes.clear()
            found = gradients(layer, input, compiled)
            assert limited.passes == {"forward": 1, "backward": 1}
            torch.testing.assert_close(found, gradients(layer, input))


def test_checkpoints_and_second_derivatives(limited):
    layer, input = fused_gru.GRU(4, 8).double(), torch.randn(30, 4, 4).double().requires_grad_()
    assert AGAIN in fused_gru.explain(layer, input)
    found = gradients(layer, input, lambda input: checkpoint(layer, input, use_reentrant=False))
    assert all(map(torch.equal, found, gradients(layer, input)))

    def second(layer):
        (grad,) = torch.autograd.grad(layer(input)[0].sum(), input, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), layer.weight_hh_l0)[0]

    ours = second(layer)
    assert error(ours, second(fused_gru.revert(layer))) < 1e-12
