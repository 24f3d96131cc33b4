"""Seeded random calls of the native entry points, as tensors by name, and their right results."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from fused_gru import _reference
from fused_gru._call import DIFFERENTIABLE, SCALES, Call, weight_names

FLOATS = [torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16]
PLANS = {
    "split_directions": [False, True],
    "parts": [1, 2, 5],
    "slices": [1, 1, 2, 3, 8],
    "sequences": [0, 1, 3, 64],
    "block_rows": [1, 7, 256],
    "prepacked": [False, True],
    "pipelined": [False, True],
}
plans = st.fixed_dictionaries({name: st.sampled_from(values) for name, values in PLANS.items()})
SHARED = [
    "batch_sizes",
    "lengths",
    "resets",
    "update_scale",
    "state_scale",
    "masks",
    "zoneout_seeds",
]


def random_plan(rng):
    return {name: rng.choice(values) for name, values in PLANS.items()}


@dataclass
class NamedCall:
    """Names are those of the records' fields, with "grad_" before those of Gradients."""

    options: dict
    layers: int
    weights: list[str]
    tensors: dict[str, torch.Tensor]

    def sources(self):
        """The tensors that have a gradient."""
        count = len(weight_names(self.options["bias"], self.options["norm"]))
        learnt = count - 2 * (self.options["norm"] == "batch")
        weights = [name for i, name in enumerate(self.weights) if i % count < learnt]
        return [name for name in DIFFERENTIABLE if name in self.tensors] + weights

    def record(self, tensors):
        shared = {name: tensors.get(name) for name in ("input", "hx", *SHARED)}
        weights = tensors.get("weights", [tensors[name] for name in self.weights])
        return Call(weights=weights, **shared, **tensors.get("options", self.options))

    def results(self, dtype):
        """The outputs and gradients of _reference.py, with all arguments in `dtype`."""
        given = {
            name: tensor.detach().to(dtype) if tensor.is_floating_point() else tensor
            for name, tensor in self.tensors.items()
        }
        sources = {name: given[name].requires_grad_() for name in self.sources()}
        output, h_n, statistics = _reference.run(self.record(given))
        incoming = given["grad_output"], given["grad_h_n"]
        grads = torch.autograd.grad((output, h_n), [*sources.values()], incoming)
        found = {f"grad_{name}": grad for name, grad in zip(sources, grads, strict=True)}
        if statistics is not None:
            found["statistics"] = statistics.detach().to(dtype)
        return {"output": output.detach(), "h_n": h_n.detach(), **found}


def random_call(rng, steps, batch, inputs, hidden):
    """A valid call of this size on contiguous, time-major tensors."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    dtype = rng.choice(FLOATS)

    def random(*shape, scale=1.0):
        return (scale * torch.randn(shape, generator=generator)).to(dtype)

    def chance(probability):
        return rng.random() < probability

    # The norm of a handful of units amplifies rounding errors without bound.
    norm = "layer" if hidden >= 8 and chance(0.25) else "batch" if chance(0.25) else None
    options = {"bidirectional": chance(0.5), "bias": chance(0.7), "reset_after": chance(0.6)}
    options |= {"norm": norm, "coupled_gates": chance(0.2), "training": True}
    options |= {"zoneout": 0.25 * chance(0.2), "nonlinearity": "relu" if chance(0.2) else "tanh"}
    layers, directions = rng.choice([1, 1, 2, 3]), 1 + options["bidirectional"]
    cells = layers * directions

    tensors = {}
    for cell in range(cells):
        columns = {"weight_ih": [inputs if cell < directions else directions * hidden]}
        columns["weight_hh"] = [hidden]
        for name in weight_names(options["bias"], norm):
            shape = (3 - options["coupled_gates"]) * hidden, *columns.get(name, [])
            weight = random(*shape, scale=0.6 * max(inputs, hidden) ** -0.5)
            tensors[f"weights{len(tensors)}"] = weight.abs() if "var" in name else weight
    weights = [*tensors]

    leading = steps, batch
    ragged = rng.choice([None, "batch_sizes", "lengths"])
    lengths = torch.randint(steps + 1, (batch,), generator=generator)
    if ragged == "batch_sizes":
        lengths = lengths.clamp(min=1).index_fill(0, torch.tensor(0), steps)
        tensors[ragged] = (torch.arange(steps).unsqueeze(1) < lengths).sum(1)
        leading = (int(lengths.sum()),)
    elif ragged == "lengths":
        tensors[ragged] = lengths
    if ragged != "batch_sizes" and chance(0.4):
        tensors["resets"] = torch.rand(leading, generator=generator) < 0.2
    if chance(0.3):
        tensors["masks"] = (random(cells, batch, hidden) > -0.7).to(dtype) * 1.25
    if options["zoneout"]:
        tensors["zoneout_seeds"] = torch.randint(1 << 62, (cells,), generator=generator)
    for name in SCALES:
        if chance(0.3):
            tensors[name] = (random(*leading, rng.choice([1, hidden])) + 0.5).clamp(0, 1)
    tensors["input"] = random(*leading, inputs)
    tensors["hx"] = random(cells, batch, hidden)
    tensors["grad_output"] = random(*leading, directions * hidden)
    tensors["grad_h_n"] = random(cells, batch, hidden)
    return NamedCall(options, layers, weights, tensors)
