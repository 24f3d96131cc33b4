"""Past a limit on memory, forward saves only the states, and backward forms the gates again."""

import pytest
import torch
from hypothesis import given, settings
from native_calls import plans
from parity import Case, cases, error
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fused_gru

AGAIN = "forms the gates again"


def saved_sizes(layer, input, **extras):
    """Of each of the kernels' own saved tensors."""
    sizes, biases = [], {weight.data_ptr() for weight in layer.state_dict().values()}

    def note(tensor):
        if tensor.dim() == 1 and tensor.data_ptr() not in biases:
            sizes.append(tensor.numel())

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        layer(input, **extras)
    return sizes


def gradients(layer, input, forward=None):
    output, h_n = (forward or layer)(input)
    return torch.autograd.grad(output.square().sum() + h_n.sum(), [input, *layer.parameters()])


@pytest.fixture
def limited(kernels):
    kernels.limit_saved_bytes(0)
    return kernels


@settings(max_examples=60)
@given(cases(variants=True, largest=(7, 19, 40, 70)), plans)
def test_any_plan_on_any_case(cpu_backend, case, plan):
    case.options.update(reset_after=True, norm=None)
    case.scales.pop("state_scale", None)
    cpu_backend.limit_saved_bytes(0)
    cpu_backend.force_plan(**plan)
    shape = [case.steps, case.batch][:: -1 if case.options["batch_first"] else 1]
    input = torch.zeros(*shape, case.inputs, dtype=case.dtype)
    assert AGAIN in fused_gru.explain(case.layer(), input)
    case.check(cpu_backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("steps", "batch"), [(120, 1), (4, 40)])
def test_the_planners_own_plans(cpu_backend, steps, batch, dtype):
    cpu_backend.limit_saved_bytes(0)
    case = Case(steps, batch, 5, 48, dtype=dtype)
    assert AGAIN in fused_gru.explain(case.layer(), torch.zeros(steps, batch, 5, dtype=dtype))
    case.check(cpu_backend)


@pytest.mark.parametrize("options", [{}, {"dropout": 0.5}, {"residual": True}], ids=str)
def test_the_limit_is_for_all_layers_together(limited, options):
    layer = fused_gru.GRU(8, 8, 3, **options)
    between = 0 if options else 2  # these options leave the layers' outputs to autograd
    limited.limit_saved_bytes(4 * 100 * 8 * (3 * 5 + 2))
    for steps, values in (100, 5), (101, 1):
        input = torch.zeros(steps, 1, 8)
        assert sum(saved_sizes(layer, input)) == steps * 8 * (3 * values + between)
        assert (AGAIN in fused_gru.explain(layer, input)) == (values == 1)


def test_the_default_limit_follows_the_memory(kernels):
    layer, row = fused_gru.GRU(1, 64), torch.zeros(1, 1, 1)
    assert AGAIN not in fused_gru.explain(layer, row.expand(1000, 100, 1))  # 128 MB
    assert AGAIN in fused_gru.explain(layer, row.expand(100_000, 100_000, 1))  # 13 TB


@pytest.mark.parametrize(
    "options", [{"reset_after": False}, {"norm": "layer"}, {"norm": "batch"}, {}], ids=str
)
def test_some_variants_always_save_their_gates(limited, options):
    layer, input = fused_gru.GRU(4, 8, **options), torch.randn(50, 4, 4)
    extras = {} if options else {"state_scale": torch.rand(50, 4, 1)}
    assert max(saved_sizes(layer, input, **extras)) >= 5 * 50 * 4 * 8


@pytest.mark.parametrize("name", ["weight_ih_l0", "bias_ih_l0", "bias_hh_l0"])
def test_backward_never_uses_an_edited_weight(limited, name):
    layer, input = fused_gru.GRU(4, 8), torch.randn(5, 4, 4)
    weight = getattr(layer, name)
    expected, first, second = (layer(input)[0].sum() for _ in range(3))
    (expected,) = torch.autograd.grad(expected, layer.weight_hh_l0)
    old, weight.data = weight.data, weight.data + 1
    assert torch.equal(torch.autograd.grad(first, layer.weight_hh_l0)[0], expected)
    weight.data = old
    with torch.no_grad():
        weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()


def test_the_operator_takes_a_backward_pass_too(limited):
    layer, input = fused_gru.GRU(4, 8, 2), torch.randn(9, 3, 4)
    weights = [*layer.parameters()]
    expected, loss = torch.autograd.grad(layer(input)[0].sum(), weights), layer(input)[0].sum()
    with FlopCounterMode(display=False) as counter:
        assert all(map(torch.equal, torch.autograd.grad(loss, weights), expected))
    assert [*counter.get_flop_counts()["Global"]] == [torch.ops.fused_gru.gru_backward]


def test_a_reset_takes_no_product_with_an_infinite_weight(limited):
    layer, input = fused_gru.GRU(5, 19), torch.randn(6, 4, 5, requires_grad=True)
    layer.weight_hh_l0.data[0, 0] = torch.inf
    output = layer(input, resets=torch.ones(6, 4, dtype=torch.bool))[0]
    assert torch.autograd.grad(output.sum(), input)[0].isfinite().all()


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
