"""What a frozen layer should compute, in plain torch."""

import copy
from unittest import mock

import torch
from hypothesis import strategies as st
from parity import by_reference, cases

import fused_gru

FORMATS = [torch.float32, torch.float16, torch.bfloat16, torch.int8]


def decibels(value, exact):
    """The ratio of signal to error."""
    return float(20 * torch.log10(exact.norm() / (value - exact).norm()))


def matrices(frozen):
    """Each matrix by name, with the values that it stands for, and whether it is int8."""
    state = frozen.state_dict()
    return {
        name: (tensor.double() * state.get(f"{name}_scale", torch.ones(1))[:, None], int8)
        for name, tensor in state.items()
        if tensor.dim() == 2
        for int8 in [tensor.dtype == torch.int8]
    }


def live_twin(frozen):
    """A live layer with the frozen one's options and rounded weights."""
    names = ["num_layers", "bias", "batch_first", "bidirectional"]
    names += ["reset_after", "norm", "coupled_gates", "residual", "zoneout", "nonlinearity"]
    options = {name: getattr(frozen, name) for name in names}
    layer = fused_gru.GRU(frozen.input_size, frozen.hidden_size, **options).double().eval()
    state = {k: v for k, v in frozen.state_dict().items() if not k.endswith("_scale")}
    layer.load_state_dict(state | {name: found[0] for name, found in matrices(frozen).items()})
    return layer


def quantized_rows(values):
    """Each row on 255 levels from its least value to its greatest."""
    low, high = values.aminmax(dim=-1, keepdim=True)
    middle, step = (high + low) / 2, ((high - low) / 254).clamp(min=1e-300)
    return middle + step * ((values - middle) / step).round()


def int8_step(frozen, input, hx):
    """One step of a plain frozen cell in float64, with the roundings of int8."""
    terms = []
    for side, values in ("ih", input.double()), ("hh", hx.double()):
        weight, int8 = matrices(frozen)[f"weight_{side}"]
        product = (quantized_rows(values) if int8 else values) @ weight.T
        terms.append((product + getattr(frozen, f"bias_{side}")).chunk(3, -1))
    x, h = terms
    reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    return torch.lerp((x[2] + reset * h[2]).tanh(), hx.double(), update)


def results(case, layer, dtype=torch.float32):
    """The case's output and h_n, from a live or a frozen layer."""
    if not isinstance(layer, fused_gru.FrozenGRU):
        with by_reference():
            found = case.results(copy.deepcopy(layer).to(dtype), gradients=False)
        return {name: found[name] for name in ("output", "h_n")}
    # A case takes its dtype from a weight, and puts back buffers that a call may have changed.
    caller = mock.Mock(wraps=layer, weight_hh_l0=torch.empty(0, dtype=dtype))
    for name in "batch_first", "num_layers", "bidirectional":
        setattr(caller, name, getattr(layer, name))
    caller.buffers = caller.named_buffers = list
    return case.results(caller, gradients=False)


@st.composite
def frozen_cases(draw, largest=(7, 19, 150, 70)):
    case = draw(cases(variants=True, largest=largest))
    case.training, case.dtype = False, torch.float32
    case.hidden += case.hidden < 3
    return case


def prune_blocks(layer, density):
    """Leaves this share of each matrix's blocks of 8 rows by 4 columns."""
    with torch.no_grad():
        for weight in (w for w in layer.parameters() if w.dim() == 2):
            kept = torch.rand(-(-weight.size(0) // 8), -(-weight.size(1) // 4)) < density
            mask = kept.repeat_interleave(8, 0).repeat_interleave(4, 1)
            weight *= mask[: weight.size(0), : weight.size(1)]
    return layer
