"""A fused layer beside torch's, and ways to compare what they do.

In float64, so that a tolerance far below any mistake is still far above rounding.
"""

import copy
import shutil
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_leaves

import fused_gru

needs_compiler = pytest.mark.skipif(
    sys.platform == "win32" and not shutil.which("cl"), reason="Inductor needs MSVC"
)
needs_script = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="gone from this torch")

STACK = {"num_layers": 2, "bidirectional": True}
OPTIONS = [
    {"reset_after": False},
    {"recurrent_dropout": 0.5},
    {"norm": "layer"},
    {"norm": "batch"},
    {"coupled_gates": True},
    {"residual": True},
    {"zoneout": 0.25},
    {"nonlinearity": "relu"},
    {"reset_after": False, "norm": "batch", "coupled_gates": True, "residual": True, "bias": False},
]


def randn(*shape, grad=False):
    return torch.randn(shape, dtype=torch.float64, requires_grad=grad)


def twins(kind="GRU", inputs=3, hidden=5, dtype=torch.float64, **options):
    """Ours and torch's, with equal weights."""
    theirs = getattr(nn, kind)(inputs, hidden, dtype=dtype, **options)
    ours = getattr(fused_gru, kind)(inputs, hidden, dtype=dtype, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def variant(kind="GRU", inputs=3, hidden=5, dtype=torch.float64, **options):
    """A layer whose gains and running statistics differ from unit to unit."""
    layer = getattr(fused_gru, kind)(inputs, hidden, dtype=dtype, **options)
    for name, tensor in layer.state_dict().items():
        if name.startswith(("gain", "running")):
            tensor.uniform_(0.5, 1.0)
    return layer


def named_tensors(layer):
    """The state dict without its entry for the options."""
    return dict((*layer.named_parameters(), *layer.named_buffers()))


def pack(input, lengths, batch_first=False):
    return pack_padded_sequence(input, lengths, batch_first, enforce_sorted=False)


def tensors(results):
    return [t for t in tree_leaves(results) if t is not None and t.is_floating_point()]


def loss(results):
    """Gives each value of the results a weight of its own."""
    ramps = ((t, torch.arange(t.numel(), dtype=t.dtype).view(t.shape)) for t in tensors(results))
    return sum((t * ramp.cos()).sum() for t, ramp in ramps)


def outcome(layer, *arguments, call=None, **keywords):
    """The results of a seeded call, and the gradients of its arguments and the layer's weights."""
    torch.manual_seed(1)
    results = (call or layer)(*arguments, **keywords)
    given = [a.data if isinstance(a, PackedSequence) else a for a in arguments]
    sources = [t for t in (*given, *layer.parameters()) if torch.is_tensor(t) and t.requires_grad]
    return tensors(results), torch.autograd.grad(loss(results), sources)


def assert_same(actual, expected, **options):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12, **options)


def assert_twins_agree(pair, *arguments, **keywords):
    assert_same(*(outcome(layer, *arguments, **keywords) for layer in pair))


def assert_agrees_with_eager(wrap, layer, *arguments, **keywords):
    """`wrap` makes a compiled or scripted form of a copy. Running statistics must agree too."""
    wrapped = wrap(copy.deepcopy(layer))
    assert_twins_agree((wrapped, layer), *arguments, **keywords)
    assert_same([*wrapped.buffers()], [*layer.buffers()])


class Model(nn.Module):
    """A layer inside a user's module."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, input):
        return self.layer(input * 2)


class Ragged(Model):
    def forward(self, input, hx, lengths, resets):
        return self.layer(input, hx, lengths, resets)


class Scaled(Model):
    def forward(self, input, update, state):
        return self.layer(input, None, None, None, update, state)
