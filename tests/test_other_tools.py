"""Other people's tools: on torch's classes under `enable`, and on programs exported from ours."""

import copy
import sys

import pytest
import torch
from torch import nn

import fused_gru

pytestmark = pytest.mark.slow


class Classifier(nn.Module):
    def __init__(self, library=nn):
        super().__init__()
        self.gru, self.head = library.GRU(3, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, input):
        return self.head(self.gru(input)[0][:, -1])


def test_thop_counts_the_same(kernels):
    import thop

    arguments = Classifier(), (torch.randn(2, 5, 3),)
    expected = thop.profile(*arguments, verbose=False)
    with fused_gru.enable():
        assert thop.profile(*arguments, verbose=False) == expected
    assert expected[0] > 1000 and kernels.passes == {"forward": 1}


def test_opacus_gets_the_same_gradients_for_each_sample():
    from opacus import GradSampleModule
    from opacus.validators import ModuleValidator

    model, input = Classifier(), torch.randn(4, 5, 3)

    def gradients():
        wrapped = GradSampleModule(ModuleValidator.fix(copy.deepcopy(model)))
        wrapped(input).square().sum().backward()
        return [weight.grad_sample for weight in wrapped.parameters()]

    expected = gradients()
    with fused_gru.enable():
        torch.testing.assert_close(gradients(), expected)


def test_openvino_takes_our_exported_program(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # no usage reports
    import openvino

    model, input = Classifier(fused_gru).eval(), torch.randn(2, 5, 3)
    converted = openvino.convert_model(torch.export.export(model, (input,)).run_decompositions())
    compiled = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    torch.testing.assert_close(torch.from_numpy(compiled(input.numpy())[0]), model(input))
