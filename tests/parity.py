"""The accuracy rule, and cases to hold a backend to it.

Against a float64 result, the relative L2 error of every output and gradient is at most 4 times that
of the oracle in the same dtype, or 2e-6. The oracle is nn.GRU, or _reference.py for other options.
"""

import copy
from dataclasses import dataclass, field
from unittest import mock

import torch
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence

import fused_gru
from fused_gru import _zoneout
from fused_gru._call import SCALES, cell_count
from fused_gru._options import changed_options


def error(value, exact):
    difference = (value.detach().cpu().double() - exact.detach().cpu()).flatten()
    difference = difference.masked_fill(difference.abs() < 1e-30, 0).norm().item()
    return difference and difference / max(exact.norm().item(), 1e-300)


def error_limit(oracle, exact):
    return max(4 * error(oracle, exact), 1e-12 if oracle.dtype == torch.float64 else 2e-6)


def assert_accurate(ours, oracle, exact, context=""):
    """Each argument maps names to tensors."""
    assert ours.keys() == exact.keys()
    for name, value in ours.items():
        assert (value.shape, value.dtype) == (oracle[name].shape, oracle[name].dtype), name
        limit = error_limit(oracle[name], exact[name])
        found = error(value, exact[name])
        assert found <= limit, f"{name}: error {found:.3g} over {limit:.3g} {context}"


def by_reference():
    """Every call takes the reference route while forward AD is on."""
    return torch.autograd.forward_ad.dual_level()


@dataclass
class Case:
    steps: int
    batch: int
    inputs: int
    hidden: int
    options: dict = field(default_factory=dict)  # of the constructor
    dtype: torch.dtype = torch.float32
    h0: bool = True
    ragged: str | None = None  # "packed" or "lengths"
    resets: bool = False
    training: bool = True
    scales: dict = field(default_factory=dict)  # for each that is given, whether units share it

    def layer(self):
        torch.manual_seed(1)
        layer = fused_gru.GRU(self.inputs, self.hidden, **self.options)
        with torch.no_grad():
            for name, tensor in layer.state_dict().items():
                if name.startswith(("gain", "running")):
                    tensor.uniform_(0.5, 1.0)
        return layer.to(self.dtype).train(self.training)

    def results(self, layer, device="cpu", gradients=True):
        """The outputs, and the gradients of a random loss. The data depend on the case alone."""
        generator = torch.Generator().manual_seed(2)
        dtype = layer.weight_hh_l0.dtype

        def random(*shape):
            return torch.randn(shape, generator=generator).to(self.dtype).to(device, dtype)

        leading = (self.batch, self.steps) if layer.batch_first else (self.steps, self.batch)
        cells = layer.num_layers * (1 + layer.bidirectional)
        sources = {"input": random(*leading, self.inputs).requires_grad_()}
        if self.h0:
            sources["h0"] = random(cells, self.batch, self.hidden).requires_grad_()
        sources.update(layer.named_parameters())
        input, extras = sources["input"], {}
        shortest = int(self.ragged == "packed")
        lengths = torch.randint(shortest, self.steps + 1, (self.batch,), generator=generator)
        for name, shared in self.scales.items():
            # From 0 to 1, and often exactly so.
            scale = (random(*leading, 1 if shared else self.hidden) / 2 + 0.5).clamp(0, 1)
            extras[name] = sources[name] = scale.to(self.dtype).to(dtype).requires_grad_()
        if self.ragged == "packed":
            input, *scales = (
                pack_padded_sequence(tensor, lengths, layer.batch_first, enforce_sorted=False)
                for tensor in (input, *extras.values())
            )
            extras = dict(zip(extras, scales, strict=True))
        elif self.ragged == "lengths":
            extras["lengths"] = lengths
        if self.resets:
            extras["resets"] = (torch.rand(leading, generator=generator) < 0.2).to(device)

        before = [buffer.clone() for buffer in layer.buffers()]
        with (
            torch.set_grad_enabled(gradients),
            mock.patch.object(torch, "dropout", _dropout),
            mock.patch.object(_zoneout, "draw_seeds", _draw_seeds),
        ):
            torch.manual_seed(3)
            output, h_n = layer(input, sources.get("h0"), **extras)
        found = {"output": output.data if self.ragged == "packed" else output, "h_n": h_n}
        if gradients:
            incoming = [random(*tensor.shape) for tensor in found.values()]
            grads = torch.autograd.grad([*found.values()], [*sources.values()], incoming)
            found.update(zip((f"gradient of {name}" for name in sources), grads, strict=True))
        for (name, buffer), old in zip(layer.named_buffers(), before, strict=True):
            found[name] = buffer.clone()
            buffer.copy_(old)
        return found

    def oracle(self, layer):
        """The results of nn.GRU, or else of _reference.py, with a copy of the layer's weights."""
        layer = copy.deepcopy(layer)
        extras = self.resets or self.ragged == "lengths" or self.scales
        if not (extras or changed_options(layer) or layer.dropout):
            return self.results(fused_gru.revert(layer))
        with by_reference():
            return self.results(layer)

    def check(self, backend):
        """Holds training and inference to the accuracy rule, and proves that the kernels ran."""
        layer = self.layer()
        oracle, exact = self.oracle(layer), self.oracle(copy.deepcopy(layer).double())
        layer = layer.to(backend.device)
        for gradients in (True, False):
            backend.passes.clear()
            ours = self.results(layer, backend.device, gradients)
            assert backend.passes["forward"] > 0
            assert backend.passes["backward"] == backend.passes["forward"] * gradients
            assert_accurate(ours, oracle, {name: exact[name] for name in ours}, self)


def _dropout(tensor, p, training):
    """Dropout with the same mask on every device and in every dtype."""
    kept = torch.rand(tensor.shape) >= p
    return tensor * (kept / (1 - p)).to(tensor)


def _draw_seeds(call):
    """The same on every device."""
    return torch.randint(1 << 62, [cell_count(call)]).to(call.input.device)


@st.composite
def cases(draw, variants, largest=(9, 19, 20, 40)):
    """Random cases; with `variants`, over the options that torch lacks as well."""
    steps, batch, inputs, hidden = (draw(st.integers(1, limit)) for limit in largest)
    layers = draw(st.integers(1, 3))
    flags = ["bias", "batch_first", "bidirectional"]
    flags += ["reset_after", "coupled_gates", "residual"] if variants else []
    options = {name: draw(st.booleans()) for name in flags}
    options.update(num_layers=layers, dropout=draw(st.sampled_from([0, 0, 0.5])) * (layers > 1))
    case = Case(steps, batch, inputs, hidden, options, h0=draw(st.booleans()))
    case.dtype = draw(st.sampled_from([torch.float32, torch.float64]))
    case.ragged = draw(st.sampled_from([None, "packed", "lengths"][: 2 + variants]))
    if variants:
        options["recurrent_dropout"] = draw(st.sampled_from([0, 0.5]))
        options["norm"] = draw(st.sampled_from([None, "layer", "batch"]))
        case.resets = case.ragged != "packed" and draw(st.booleans())
        options["zoneout"] = draw(st.sampled_from([0, 0, 0.25]))
        options["nonlinearity"] = draw(st.sampled_from(["tanh", "tanh", "relu"]))
        case.scales = draw(st.dictionaries(st.sampled_from(SCALES), st.booleans()))
        case.training = draw(st.sampled_from([True, True, False]))
        # The norm of a handful of units amplifies rounding errors without bound.
        case.hidden += 7 * (options["norm"] == "layer")
    # So does a gradient that is one number, when its terms cancel.
    case.hidden += case.hidden < 3 and case.dtype != torch.float64
    return case
