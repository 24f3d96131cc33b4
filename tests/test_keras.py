"""GRU.from_keras, with Keras as the oracle."""

import os

import numpy as np
import pytest
import torch

import fused_gru

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def keras():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    return keras


def randomised(layer, input):
    layer.build(input.shape)
    layer.set_weights([0.5 * torch.randn(w.shape).numpy() for w in layer.get_weights()])
    return layer


@pytest.mark.parametrize("reset_after", [False, True])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_from_keras(kernels, keras, reset_after, bidirectional, bias):
    theirs = keras.layers.GRU(5, use_bias=bias, reset_after=reset_after, return_sequences=True)
    theirs = keras.layers.Bidirectional(theirs) if bidirectional else theirs
    input = torch.randn(4, 6, 3)
    weights = randomised(theirs, input).get_weights()
    for ours in (
        fused_gru.GRU.from_keras(theirs),
        fused_gru.GRU.from_keras(weights, **theirs.get_config()),
        fused_gru.GRU.from_keras(weights, reset_after=reset_after),
    ):
        torch.testing.assert_close(ours(input)[0], theirs(input).cpu())
    assert kernels.passes["forward"] == 3


@pytest.mark.parametrize("reset_after", [False, True])
def test_a_relu_candidate(keras, reset_after):
    theirs = keras.layers.GRU(5, activation="relu", reset_after=reset_after, return_sequences=True)
    input = torch.randn(4, 6, 3)
    ours = fused_gru.GRU.from_keras(randomised(theirs, input))
    assert ours.nonlinearity == "relu"
    torch.testing.assert_close(ours(input)[0], theirs(input).cpu())


def test_a_mask_with_gaps_is_an_update_scale(keras):
    input, mask = torch.randn(4, 6, 3), torch.rand(4, 6) < 0.6
    theirs = randomised(keras.layers.GRU(5, return_sequences=True, return_state=True), input)
    output, h_n = fused_gru.GRU.from_keras(theirs)(input, update_scale=mask.unsqueeze(2))
    torch.testing.assert_close([output, h_n[0]], [t.cpu() for t in theirs(input, mask=mask)])


def test_from_keras_names_what_is_wrong():
    weights = [np.zeros((3, 15)), np.zeros((5, 15)), np.zeros(15)]
    assert fused_gru.GRU.from_keras(weights, reset_after=False).weight_ih_l0.dtype == torch.float64
    with pytest.raises(ValueError, match="reset_after=True"):
        fused_gru.GRU.from_keras(weights)
    with pytest.raises(ValueError, match="got 1 arrays"):
        fused_gru.GRU.from_keras(weights[:1])
    with pytest.raises(ValueError, match="the kernel must have shape"):
        fused_gru.GRU.from_keras([np.zeros((3, 20)), np.zeros((5, 20))])


@pytest.mark.parametrize("inputs", [2, 3, 5])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_a_stack(keras, inputs, bidirectional, bias):
    input = output = torch.randn(4, 6, inputs)
    weights = []
    for _ in range(2):
        layer = keras.layers.GRU(5, use_bias=bias, return_sequences=True)
        layer = randomised(keras.layers.Bidirectional(layer) if bidirectional else layer, output)
        weights, output = weights + layer.get_weights(), layer(output).cpu()
    for told in {"num_layers": 2}, {"bidirectional": bidirectional}:
        torch.testing.assert_close(fused_gru.GRU.from_keras(weights, **told)(input)[0], output)
    if inputs == 5 and not bidirectional:
        with pytest.raises(ValueError, match=r"num_layers=2.* or .*bidirectional=True"):
            fused_gru.GRU.from_keras(weights)
    else:
        torch.testing.assert_close(fused_gru.GRU.from_keras(weights)(input)[0], output)


def test_a_cell_inside_an_rnn_and_a_bidirectional_layer_of_equal_widths(keras):
    input, layers = torch.randn(4, 6, 5), keras.layers
    for theirs in (
        layers.RNN(layers.GRUCell(5, reset_after=False), return_sequences=True),
        layers.Bidirectional(layers.GRU(5, return_sequences=True, recurrent_dropout=0.5)),
    ):
        ours = fused_gru.GRU.from_keras(randomised(theirs, input))
        torch.testing.assert_close(ours(input)[0], theirs(input).cpu())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("go_backwards", True),
        ("activation", "softsign"),
        ("activation", None),
        ("recurrent_activation", "hard_sigmoid"),
        ("stateful", True),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(keras, name, value):
    layer = randomised(keras.layers.GRU(5, **{name: value}), torch.zeros(4, 6, 3))
    with pytest.raises(ValueError, match=name):
        fused_gru.GRU.from_keras(layer)
    with pytest.raises(ValueError, match=name):
        fused_gru.GRU.from_keras(layer.get_weights(), **{name: value})


def test_other_layers_and_contradictions_are_named(keras):
    input, layers = torch.zeros(4, 6, 3), keras.layers
    backward = layers.GRU(5, go_backwards=True, reset_after=False, use_bias=False)
    for layer, told, name in [
        (layers.LSTM(5), {}, "LSTM"),
        (layers.Bidirectional(layers.LSTM(5)), {}, "LSTM"),
        (layers.Bidirectional(layers.GRU(5), merge_mode="sum"), {}, "merge_mode"),
        (layers.Bidirectional(layers.GRU(5, use_bias=False), backward_layer=backward), {}, "backw"),
        (layers.GRU(5), {"reset_after": False}, "reset_after"),
        (layers.GRU(5), {"num_layers": 2}, "num_layers"),
        (layers.GRU(5), {"unit": 5}, "unit"),
    ]:
        with pytest.raises(ValueError, match=name):
            fused_gru.GRU.from_keras(randomised(layer, input), **told)
