"""The CUDA planner, which is a pure function."""

import cuda_backends
import pytest
import torch
from cuda_backends import MACHINES
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_gru


def plan(steps, batch, hidden, precision, machine="H100", both=False, backward=False, **choices):
    module = cuda_backends.simulated(machine).module
    return module.plan(steps, batch, hidden, both, precision, backward, module.Choices(**choices))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("problem", "family"),
    [
        ((256, 1, 32, "tf32"), "block"),
        ((256, 2000, 64, "tf32"), "tile"),
        ((256, 1024, 128, "float16"), "tile"),
        ((256, 16, 129, "tf32"), "grid"),
        ((256, 16, 512, "bfloat16"), "grid"),
        ((256, 16, 512, "tf32", "4090"), "grid"),
        ((256, 16, 512, "float32", "4090"), "grid"),
        ((256, 16, 1024, "float16", "4090"), "grid"),
        ((256, 16, 1024, "tf32"), "grid"),
        ((256, 1, 2048, "float16"), "grid"),
        ((256, 16, 2048, "tf32"), "step"),
        ((256, 4096, 1024, "tf32"), "step"),
        ((1, 256, 1024, "tf32"), "step"),
        ((256, 16, 32, "float64"), "step"),
        ((256, 16, 256, "float32", "T4"), "step"),
        ((256, 16, 256, "float16", "T4"), "grid"),
    ],
    ids=str,
)
def test_families(problem, family, backward):
    assert plan(*problem, backward=backward)["family"] == family


@settings(max_examples=300)
@given(
    st.integers(1, 5000),
    st.integers(1, 2500),
    st.sampled_from(["float16", "bfloat16", "tf32", "float32"]),
    st.sampled_from(list(MACHINES)),
    st.booleans(),
    st.booleans(),
)
def test_a_grid_fits_its_device(batch, hidden, precision, machine, both, backward):
    found = plan(100, batch, hidden, precision, machine, both, backward, family="grid")
    _, processors, shared_bytes, _ = MACHINES[machine]
    assert found["shared_bytes"] <= shared_bytes
    if found["family"] == "grid":
        assert 0 < found["blocks"] <= processors
        assert found["units"] >= hidden
    else:
        largest = 1024 if machine == "H100" or "16" in precision else 512
        assert not 16 < hidden <= largest or machine == "T4"


@pytest.mark.parametrize(
    ("excluded", "family"),
    [([], "cluster"), (["cluster"], "grid"), (["cluster", "grid"], "step")],
)
def test_a_family_that_is_turned_off_is_not_planned(excluded, family):
    assert plan(256, 16, 256, "tf32", excluded=excluded, family="cluster")["family"] == family


def test_explain_shows_the_plans(monkeypatch):
    cuda_backends.install_simulated(monkeypatch)
    assert fused_gru.explain(fused_gru.GRU(4, 50), torch.empty(100, 3, 4)).endswith(
        "compute_90 float32 kernels; forward: block (3 blocks of 64 units); "
        "backward: block (3 blocks of 64 units)"
    )
