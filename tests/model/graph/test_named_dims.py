"""Models written with `pymc.dims`."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from pytensor.compile import get_mode
from scipy import stats

import pymc_infoplan as ip
from pymc_infoplan.model.graph.latents import Latents
from pymc_infoplan.model.graph.snapshot import pickled, unpickled
from tests.helpers import draws, rough_planner, run_density

pmd = pytest.importorskip("pymc.dims")

X, Y = np.array([-1.0, 0.0, 0.5, 2.0]), np.arange(8.0).reshape(4, 2) / 4
COORDS = {
    "obs": pd.date_range("2024-01-01", periods=4).to_numpy(),
    "part": ["a", "b"],
    "arm": list("uvw"),
}


def named_model():
    with pm.Model(coords=COORDS) as model:
        x, arm = pmd.Data("x", X, dims="obs"), pmd.Data("which", [0, 1, 2, 0], dims="obs")
        spread = pmd.HalfNormal("spread", dims="part")
        effect = pmd.Normal("effect", 0, spread, dims=("part", "arm"))
        share = pmd.Dirichlet("share", pmd.as_xtensor([2.0, 3.0], dims=("part",)), core_dims="part")
        shift = pmd.ZeroSumNormal("shift", core_dims="part", dims="part")
        mean = pmd.Deterministic("mean", effect.isel(arm=arm) + share * x + shift)
        pmd.Potential("lean", -(effect**2).sum())
        noise = pmd.Beta("noise", 2, 2)
        pmd.Normal(
            "y", mean, noise, observed=pmd.as_xtensor(Y, dims=("obs", "part")), dims=("obs", "part")
        )
    return model


def test_the_density_is_pymcs():
    model = named_model()
    latents = Latents(unpickled(pickled(model)))
    shapes = latents.model.initial_point()
    point = latents.probes[-1]
    parts = (
        point[x].reshape(like.shape)
        for x, like in zip(latents.columns.values(), shapes.values(), strict=True)
    )
    theirs = model.compile_logp(mode=get_mode("FAST_COMPILE"))(
        dict(zip(shapes, parts, strict=True))
    )
    assert latents.log_density(point[None])[0][0] == pytest.approx(theirs)


def test_new_rows_and_rows_by_date_have_the_closed_form():
    for actions, action, x in [
        ({"x": [3.0], "which": ["v"]}, {"x": 3.0, "which": "v"}, 3.0),
        (ip.Rows("y", again=True), {"row": "2024-01-02"}, 0.0),
    ]:
        study = rough_planner(named_model(), actions)
        mean = draws(study, "effect")[..., 1] + draws(study, "share") * x + draws(study, "shift")
        expected = stats.norm.logpdf([1, 2], mean, draws(study, "noise")[:, None]).sum(axis=1)
        np.testing.assert_allclose(run_density(study, action, [1, 2]), expected)
