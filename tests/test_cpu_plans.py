"""Every CPU plan gives the same results, and the planner chooses sensible ones."""

import itertools
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from native_calls import plans
from parity import Case, cases

import fused_gru
from fused_gru import _kernels


@settings(max_examples=120)
@given(cases(variants=True, largest=(7, 19, 40, 70)), plans)
def test_any_plan_on_any_case(cpu_backend, case, plan):
    cpu_backend.force_plan(**plan)
    case.check(cpu_backend)


@pytest.mark.parametrize("team", ["alone", "slices", "pipeline"])
@pytest.mark.parametrize(("split", "parts", "packed"), [*itertools.product((0, 1), (1, 3), (0, 1))])
def test_each_kind_of_plan(cpu_backend, split, parts, packed, team):
    slices = 3 if team == "slices" else 1
    cpu_backend.force_plan(split, parts, slices, 4, 12, packed, team == "pipeline")
    case = Case(6, 11, 48, 48, {"bidirectional": True}, ragged="packed")
    line = fused_gru.explain(case.layer(), torch.zeros(6, 11, 48))
    expected = {"2 directions": split, "3 parts": parts > 1, "packed": packed}
    expected |= {"3 slices": team == "slices", "pipeline": team == "pipeline"}
    assert {words: words in line for words in expected} == expected
    case.check(cpu_backend)


@pytest.mark.parametrize(
    "shape",
    [(3, 150, 300, 270), (300, 1, 5, 130), (40, 33, 8, 4), (1, 1, 520, 300), (2, 30, 1100, 8)],
    ids=str,
)
def test_shapes_that_need_blocking(cpu_backend, shape):
    Case(*shape).check(cpu_backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("batch", [35, 131])
def test_many_rows_by_unpacked_weights(cpu_backend, batch, dtype):
    cpu_backend.force_plan(False, 1, 1, 256, 256, False)
    Case(2, batch, 21, 53, {"reset_after": batch == 35}, dtype).check(cpu_backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("batch", [1, 2, 7])
def test_few_rows_by_16_bit_weights_in_place(cpu_backend, batch, dtype):
    cpu_backend.force_plan(False, 1, 2, 64, 64, False)
    Case(1, batch, 48, 83, {"num_layers": 2}, dtype).check(cpu_backend)


class Transposed(Case):
    """With weights that are stored by columns, as Keras stores them. Their gradients are too."""

    def layer(self):
        layer = super().layer()
        for weight in layer.parameters():
            weight.data = weight.data.t().contiguous().t()
        return layer


@settings(max_examples=50)
@given(
    st.sampled_from([Case, Transposed]),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]),
    st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 7, 35])),
    st.tuples(*[st.sampled_from([16, 21, 34, 48, 83, 112])] * 2),
    st.fixed_dictionaries(
        {name: st.booleans() for name in ("reset_after", "bidirectional", "coupled_gates")}
    ),
    st.tuples(st.integers(1, 3), st.sampled_from([4, 128]), st.just(128), st.booleans()),
)
def test_weights_and_gradients_of_any_layout(cpu_backend, kind, dtype, rows, sizes, options, plan):
    cpu_backend.force_plan(False, 1, *plan)
    kind(*rows, *sizes, options, dtype).check(cpu_backend)


@settings(max_examples=30)
@given(cases(variants=True, largest=(3, 7, 40, 70)), st.integers(1, 3))
def test_transposed_weights_in_any_case(cpu_backend, case, slices):
    cpu_backend.force_plan(False, 1, slices, 32, 32, False)
    Transposed(**vars(case)).check(cpu_backend)


@settings(max_examples=60)
@given(cases(variants=False, largest=(1, 3, 40, 70)), st.sampled_from([1, 2, 3, 8]))
def test_a_streams_step(cpu_backend, case, slices):
    cpu_backend.force_plan(False, 1, slices, 0, 0, False)
    case.options["bidirectional"] = False
    with torch.no_grad():
        input = torch.zeros(1, case.inputs, dtype=case.dtype)
        assert "a single step" in fused_gru.explain(case.layer(), input)
    case.check(cpu_backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("batch", [1, 3, 8])
def test_a_step_has_the_same_bits_with_and_without_gradients(cpu_backend, batch, dtype):
    case = Case(1, batch, 21, 53, {"num_layers": 2}, dtype)
    inferred, trained = (case.results(case.layer(), gradients=wanted) for wanted in (False, True))
    assert all(torch.equal(inferred[name], trained[name]) for name in inferred)


def test_a_streams_team_repeats_bit_for_bit_under_contention(kernels):
    case = Case(1, 2, 16, 128, {"num_layers": 5})
    layer, threads = case.layer(), torch.get_num_threads()
    kernels.force_plan(False, 1, 8, 0, 0, False)
    try:
        first = case.results(layer, gradients=False)
        for count in (1, 2, 3, 8) * 50:
            torch.set_num_threads(count)
            again = case.results(layer, gradients=False)
            assert all(torch.equal(first[name], again[name]) for name in first)
    finally:
        kernels.release_plan()
        torch.set_num_threads(threads)


@pytest.mark.parametrize("slices", [1, 8], ids=["pipeline", "slices"])
def test_a_team_repeats_bit_for_bit_under_contention(kernels, slices):
    case = Case(60, 3, 16, 128, {"reset_after": False})
    layer, threads = case.layer(), torch.get_num_threads()
    kernels.force_plan(False, 1, slices, 64, 16, True, True)
    try:
        torch.set_num_threads(1)
        alone = case.results(layer)
        for count in (2, 3, 8) * 10:
            torch.set_num_threads(count)
            together = case.results(layer)
            assert all(torch.equal(alone[name], together[name]) for name in alone)
    finally:
        kernels.release_plan()
        torch.set_num_threads(threads)


def workers(plan):
    return (1 + plan["split_directions"]) * plan["parts"] * plan["slices"] * (1 + plan["pipelined"])


def plan_for(shape, threads, backward=False, bidirectional=False):
    return _kernels.cpu.plan(*shape, bidirectional, backward, threads, 1 << 20)


@given(st.tuples(*[st.integers(1, 2000)] * 4), st.integers(1, 128), st.booleans(), st.booleans())
def test_plans_are_valid(shape, threads, backward, bidirectional):
    plan = plan_for(shape, threads, backward, bidirectional)
    assert 1 <= workers(plan) <= threads
    assert plan["parts"] <= shape[1]
    assert 1 <= plan["sequences"] <= plan["block_rows"]
    assert bidirectional or not plan["split_directions"]


@pytest.mark.parametrize("shape", [(1, 1, 16, 16), (1, 4, 32, 32), (2048, 1, 1, 32), (5, 2, 8, 8)])
def test_small_problems_stay_on_one_thread(shape):
    assert workers(plan_for(shape, 64)) == 1


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("shape", [(32, 64, 512, 1024), (100, 2000, 8, 16), (100, 256, 256, 256)])
def test_large_problems_fill_64_cores(shape, backward):
    assert workers(plan_for(shape, 64, backward)) >= 48


@pytest.mark.parametrize(("hidden", "least", "most"), [(16, 1, 1), (128, 1, 1), (1024, 16, 64)])
def test_a_stream_takes_threads_as_its_weights_grow(hidden, least, most):
    layer, threads = fused_gru.GRU(hidden, hidden, 2).requires_grad_(False), torch.get_num_threads()
    torch.set_num_threads(64)
    try:
        line = fused_gru.explain(layer, torch.zeros(1, 1, hidden))
    finally:
        torch.set_num_threads(threads)
    assert least <= int(re.search(r"a single step, (\d+)", line)[1]) <= most


@pytest.mark.parametrize("backward", [False, True])
def test_parts_copy_no_weights_that_dwarf_the_call(backward):
    """The weights take 25 MB, and the output 10."""
    plan = plan_for((10, 256, 1024, 1024), 16, backward)
    assert workers(plan) == 16
    assert plan["parts"] <= (1 if backward else 2)


def test_layer_norm_keeps_its_parts_with_large_weights():
    layer, threads = fused_gru.GRU(512, 1024, norm="layer"), torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        line = fused_gru.explain(layer, torch.zeros(32, 64, 512))
    finally:
        torch.set_num_threads(threads)
    assert line.count("4 parts") == 2


def test_one_sequence_with_large_weights_splits_its_units():
    assert plan_for((200, 1, 64, 1024), 64)["slices"] >= 16
