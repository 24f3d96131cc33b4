"""Bad input raises what torch's classes raise, or else an error that names the cause."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence
from torch.utils.flop_counter import FlopCounterMode
from twins import STACK, pack, randn, twins

import fused_gru
from fused_gru.functional import Weights, gru

X, H = randn(4, 2, 3), randn(4, 2, 5)
PACKED = pack(X, [3, 4])


def packed(rows, sizes, *order):
    return PackedSequence(randn(rows, 3), torch.as_tensor(sizes), *map(torch.tensor, order))


SAME_MESSAGE = {
    "1-D": (X[0, 0],),
    "4-D": (X[None],),
    "features": (randn(4, 2, 4),),
    "no features": (randn(4, 2, 0),),
    "no steps": (X[:0],),
    "no steps, unbatched": (X[:0, 0],),
    "dtype": (X.float(),),
    "integers": (X.long(),),
    "list": (X.tolist(),),
    "None": (None,),
    "array": (X.numpy(),),
    "hx rank": (X, H[0]),
    "hx rank, unbatched": (X[:, 0], H),
    "hx layers": (X, H[:2]),
    "hx batch": (X, H[:, :1]),
    "hx units": (X, H[..., :4]),
    "hx units, unbatched": (X[:, 0], H[:, 0, :4]),
    "hx of an LSTM": (X, (H, H)),
    "hx array": (X, H.numpy()),
    "hx dtype": (X, H.float()),
    "packed dtype": (PACKED.float(),),
    "packed features": (pack(randn(4, 2, 4), [3, 4]),),
    "packed rank": (pack(randn(4, 2, 1, 3), [3, 4]),),
    "packed hx batch": (packed(4, [2, 2]), H[:, :1]),
    "packed hx rank": (packed(4, [2, 2]), H[0]),
    "packed hx too small to sort": (PACKED, H[:, :1]),
    "packed without steps": (packed(0, torch.zeros(0, dtype=torch.int64)),),
    "packed order": (packed(4, [2, 2], [0, 7], [0, 1]), H),
    "packed inverse order": (packed(4, [2, 2], [0, 1], [0, 7]),),
}
SAME_TYPE = {
    "hx device": (X, H.to("meta")),
    "sparse": (X.to_sparse(),),
    "sparse hx": (X, H.to_sparse()),
    "too few rows": (packed(3, [2, 2]),),
    "rising sizes": (packed(3, [1, 2]),),
    "negative size": (packed(1, [2, -1]),),
    "negative first size": (packed(1, [-1, 2]),),
    "int32 sizes": (packed(4, torch.tensor([2, 2], dtype=torch.int32)),),
}
BAD_STEPS = {
    "0-D": (X[0, 0, 0],),
    "3-D": (X,),
    "features": (randn(2, 4),),
    "dtype": (X[0].float(),),
    "hx 3-D": (X[0], H),
    "hx batch": (X[0], H[0, :1]),
    "hx units": (X[0], H[0, :, :4]),
    "hx unbatched": (X[0], H[0, 0]),
    "hx batched": (X[0, 0], H[0, :1]),
    "hx dtype": (X[0], H[0].float()),
    "hx of an LSTM": (X[0], (H[0], H[0])),
}


def raised(pair, *arguments):
    errors = []
    for layer in pair:
        with pytest.raises(Exception) as caught:
            layer(*arguments)
        errors.append(caught.value)
    assert type(errors[0]) is type(errors[1])
    return [str(error) for error in errors]


@pytest.fixture(params=[False, True], ids=["inference", "training"])
def grad_mode(request):
    with torch.set_grad_enabled(request.param):
        yield


@pytest.mark.parametrize("case", SAME_MESSAGE)
def test_same_exception_and_message(grad_mode, case):
    ours, theirs = raised(twins(**STACK), *SAME_MESSAGE[case])
    assert ours == theirs


@pytest.mark.parametrize("case", SAME_TYPE)
def test_same_exception(grad_mode, case):
    raised(twins(**STACK), *SAME_TYPE[case])


@pytest.mark.parametrize("case", BAD_STEPS)
def test_cell_same_exception_and_message(grad_mode, case):
    ours, theirs = raised(twins("GRUCell"), *BAD_STEPS[case])
    assert ours == theirs or case.endswith("batched")  # whose words depend on torch's version


@pytest.mark.parametrize("input", [packed(5, [2, 2]), packed(4, [[2], [2]])])
def test_malformed_batch_sizes_that_torch_overlooks(input):
    with pytest.raises(RuntimeError, match="batch_sizes must"):
        twins()[0](input)


@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l0", "bias_hh_l0", "weight_ih_l1"])
@pytest.mark.parametrize("spoil", [lambda w: w[1:], lambda w: w[..., 1:], torch.Tensor.float])
def test_irregular_weight(grad_mode, name, spoil):
    pair = twins(**STACK)
    for layer in pair:
        setattr(layer, name, nn.Parameter(spoil(getattr(layer, name))))
    raised(pair, X, H)


@pytest.mark.parametrize("name", ["bias_ih_l0", "bias_hh_l1_reverse", "weight_hh_l1"])
@pytest.mark.parametrize("input", [X, X[0], PACKED], ids=["batched", "unbatched", "packed"])
@pytest.mark.parametrize("options", [{}, {"dropout": 0.5}, {"norm": "batch"}], ids=str)
def test_a_weight_of_none_raises_on_every_route(grad_mode, options, input, name):
    pair = fused_gru.GRU(3, 5, **STACK, **options).double(), twins(**STACK)[1]
    for layer in pair:
        setattr(layer, name, None)
    for mode in nullcontext, forward_ad.dual_level, lambda: FlopCounterMode(display=False):
        with mode():
            assert name.partition("_l")[0] in raised(pair, input)[0]


def test_irregular_weight_of_a_variant_is_named():
    layer = fused_gru.GRU(3, 5, norm="layer").double()
    layer.gain_hh_l0 = nn.Parameter(randn(5))
    with pytest.raises(RuntimeError, match=r"gain_hh must have shape \(15,\)"):
        layer(X)


@pytest.mark.parametrize(
    "options",
    [{"num_layers": 0}, {"dropout": 2}, {"dropout": True}, {"proj_size": 2}, {"unknown": 1}],
    ids=str,
)
def test_bad_constructor_argument(options):
    raised([lambda cls=cls: cls(3, 5, **options) for cls in (fused_gru.GRU, nn.GRU)])


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("norm", "group", ValueError),
        ("norm", True, ValueError),
        ("recurrent_dropout", 1.5, ValueError),
        ("recurrent_dropout", float("nan"), ValueError),
        ("recurrent_dropout", "0.5", ValueError),
        ("recurrent_dropout", True, ValueError),
        ("reset_after", None, TypeError),
        ("coupled_gates", "yes", TypeError),
        ("residual", 1, TypeError),
        ("zoneout", -0.1, ValueError),
        ("zoneout", float("nan"), ValueError),
        ("zoneout", "0.5", ValueError),
        ("nonlinearity", "gelu", ValueError),
        ("nonlinearity", torch.relu, ValueError),
    ],
)
def test_bad_option_is_named(name, value, error):
    with pytest.raises(error, match=name):
        fused_gru.GRU(3, 5, **{name: value})
    with pytest.raises(error, match=name):
        gru(X, None, [Weights(*twins()[0].parameters())], **{name: value})
    with pytest.raises((error, TypeError), match=name):
        fused_gru.GRUCell(3, 5, **{name: value})


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("lengths", [5, 1], ValueError),
        ("lengths", torch.tensor([-1, 1]), ValueError),
        ("lengths", [4], ValueError),
        ("lengths", [[4, 4]], ValueError),
        ("lengths", 4, ValueError),
        ("lengths", [1.5, 2], TypeError),
        ("lengths", torch.ones(2, dtype=torch.bool), TypeError),
        ("lengths", "42", TypeError),
        ("resets", torch.zeros(2, 4, dtype=torch.bool), ValueError),
        ("resets", torch.zeros(4, 2, 1), ValueError),
        ("resets", torch.zeros(4), ValueError),
        ("resets", np.full((4, 2), 0.5), ValueError),
        ("resets", torch.full((4, 2), 2), ValueError),
        ("resets", [[0, 1], [0]], TypeError),
    ],
)
@pytest.mark.parametrize("options", [{}, {"norm": "batch", "recurrent_dropout": 0.5}], ids=str)
def test_bad_lengths_or_resets_are_named_and_change_nothing(options, name, value, error):
    layer = fused_gru.GRU(3, 5, **options).double()
    before = [t.clone() for t in (*layer.buffers(), torch.get_rng_state())]
    with pytest.raises(error, match=name):
        layer(X, **{name: value})
    assert all(map(torch.equal, before, (*layer.buffers(), torch.get_rng_state())))


@pytest.mark.parametrize("extras", [{"lengths": [3, 4]}, {"resets": torch.zeros(4, 2)}], ids=len)
def test_packed_input_takes_neither_lengths_nor_resets(extras):
    with pytest.raises(ValueError, match="PackedSequence"):
        twins()[0](PACKED, **extras)


def test_bad_functional_weights():
    cell = Weights(*twins()[0].parameters())
    for weights, options, error in [
        ([], {}, ValueError),
        (cell, {}, TypeError),
        ([cell._replace(bias_hh=None)], {}, ValueError),
        ([cell], {"norm": "layer"}, ValueError),
        ([cell], {"bidirectional": True}, ValueError),
    ]:
        with pytest.raises(error, match=r"[wW]eights"):
            gru(X, None, weights, **options)
