"""Models written with `pymc.dims`."""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from pytensor.compile import get_mode
from scipy import stats

import pymc_infoplan as ip
from pymc_infoplan.model.graph.latents import Latents
from pymc_infoplan.model.graph.snapshot import pickled, unpickled
from tests.helpers import assert_scores, draws, planner, rough_planner, run_density, told_logp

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


def bounded_model():
    """The bounds of an interval are arrays, and in another order than the variable's dims."""
    with pm.Model(coords=COORDS) as model:
        low = pmd.as_xtensor([-1.0, 0.0, 2.0], dims=("arm",))
        high = pmd.as_xtensor([3.0, 5.0], dims=("part",))
        pmd.Uniform("between", low, high, dims=("part", "arm"))
        open_ended = pmd.as_xtensor([-np.inf, 0.5], dims=("part",))
        pmd.TruncatedNormal("above", 1, 2, lower=open_ended, upper=np.inf, dims=("part", "arm"))
        pmd.TruncatedNormal("below", lower=-np.inf, upper=low, dims=("arm", "part"))
    return model


@pytest.mark.parametrize("build", [named_model, bounded_model])
def test_the_density_is_pymcs(build):
    model = build()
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


needs_custom = pytest.mark.skipif(
    not hasattr(pmd, "CustomDist"), reason="this PyMC has no dims.CustomDist"
)
LIMITS = np.array([0.0, 0.25])


def normal(mean, sd, extra_dims):
    return pmd.Normal.dist(mean, sd, dim_lengths=extra_dims)


def normal_logp(value, mean, sd):
    return -0.5 * ((value - mean) / sd) ** 2 - pmd.math.log(sd * np.sqrt(2 * np.pi))


def normal_logcdf(value, mean, sd):
    return pmd.math.log(pmd.math.erfc((mean - value) / (sd * np.sqrt(2))) / 2)


def censored(base, **options):
    limits = pmd.as_xtensor(LIMITS, dims=("part",))
    return pmd.Censored("y", base, lower=limits, upper=None, **options)


def censored_density(y, mean):
    return np.where(y == LIMITS, stats.norm.logcdf(y, mean, 0.7), stats.norm.logpdf(y, mean, 0.7))


def summed(terms, extra_dims):
    return pmd.Normal.dist(terms.sum("arm"), 0.7, dim_lengths=extra_dims)


THIRDS = pmd.as_xtensor(np.full(3, 1 / 3), dims=("arm",))
WRAPPED = {
    "censored": (lambda mean, **x: censored(pmd.Normal.dist(mean, 0.7), **x), censored_density),
    "custom dist": (
        lambda mean, **x: pmd.CustomDist("y", mean, 0.7, dist=normal, **x),
        lambda y, mean: stats.norm.logpdf(y, mean, 0.7),
    ),
    "custom logp": (
        lambda mean, **x: pmd.CustomDist("y", mean, 0.7, dist=normal, logp=normal_logp, **x),
        lambda y, mean: stats.norm.logpdf(y, mean, 0.7),
    ),
    "custom with a core dim": (
        lambda mean, **x: pmd.CustomDist("y", mean * THIRDS, dist=summed, **x),
        lambda y, mean: stats.norm.logpdf(y, mean, 0.7),
    ),
    "custom and censored": (
        lambda mean, **x: censored(
            pmd.CustomDist.dist(
                mean, 0.7, dist=normal, logp=normal_logp, logcdf=normal_logcdf, dim_lengths={}
            ),
            **x,
        ),
        censored_density,
    ),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=needs_custom if "custom" in x else ()) for x in WRAPPED]
)
def test_censored_and_custom_outcomes_have_the_closed_form(kind):
    outcome, density = WRAPPED[kind]
    with pm.Model(coords=COORDS) as model:
        mean = pmd.Normal("slope", dims="part") * pmd.Data("x", X, dims="obs")
        outcome(mean, observed=pmd.as_xtensor(Y, dims=("obs", "part")), dims=("obs", "part"))
    latents = Latents(unpickled(pickled(model)))
    slope = np.array([0.3, -0.4])
    exact = stats.norm.logpdf(slope).sum() + density(Y, np.outer(X, slope)).sum()
    assert latents.log_density(slope[None])[0][0] == pytest.approx(exact)

    study, y = rough_planner(model, {"x": [1.0, 3.0]}, resample_below=0), np.array([0.0, 0.9])
    expected = density(y, 3 * draws(study, "slope")).sum(axis=1)
    np.testing.assert_allclose(run_density(study, {"x": 3.0}, y), expected, 1e-6)
    with warnings.catch_warnings(action="ignore", category=ip.InfoplanWarning):
        study.tell(pd.DataFrame({"x": [3.0, 1.0], "y": [y, y]}))
    exact = density(y, np.outer([3, 1], slope)).sum()
    assert told_logp(study, slope=slope) == pytest.approx(exact)
    simulated = study.predict({"x": [0.0] * 16}, noise=True).to_numpy().reshape(-1, 2)
    lowest = LIMITS if "censored" in kind else -np.inf
    reference = np.maximum(np.random.default_rng(0).normal(0, 0.7, (5000, 2)), lowest)
    assert stats.ks_2samp(simulated, reference).statistic.max() < 0.1


@needs_custom
def test_a_custom_latent_and_a_scalar_action():
    def log_normal(mean, extra_dims):
        return pmd.math.exp(pmd.Normal.dist(mean, 0.5, dim_lengths=extra_dims))

    with pm.Model(coords=COORDS) as model:
        positive = pmd.distributions.transforms.log_transform
        size = pmd.CustomDist("size", 0.0, dist=log_normal, dims="part", default_transform=positive)
        pmd.CustomDist("y", pmd.math.log(size), pmd.Data("noise", 1.0), dist=normal, dims="part")
    study = planner(model, {"noise": [0.5, 2.0]}, outcomes="y")
    assert_scores(study.ask(), np.log1p(0.25 / np.array([0.25, 4])))
    study.tell(pd.DataFrame({"noise": [0.5, 2.0], "y": [np.array([0.2, 0.4])] * 2}))
    exact = stats.norm.logpdf([0.2, 0.4], 0, [[0.5], [2]]).sum()
    assert told_logp(study, size_log__=np.zeros(2)) == pytest.approx(exact)


@needs_custom
def test_a_custom_outcome_that_cannot_be_simulated_says_so():
    with pm.Model(coords=COORDS) as model:
        mean = pmd.Normal("slope") * pmd.Data("x", X, dims="obs")
        pmd.CustomDist("y", mean, 0.7, logp=normal_logp, observed=pmd.as_xtensor(X, dims=("obs",)))
    with pytest.raises(ip.ModelError, match="'y' has no `random`"):
        rough_planner(model, {"x": [1.0]}).ask()
