"""Which missing or future time of a series to observe."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_infoplan as ip
from tests.helpers import assert_scores, draws, planner, rough_planner, run_density

Y, START = np.array([0.3, 0.8, 0.0, 1.1, 0.6, 0.0, 0.0, 0.0]), pm.Normal.dist(0.5, 2)
KNOWN = Y != 0


def test_the_last_time_of_a_random_walk_teaches_most_about_its_drift():
    with pm.Model() as model:
        pm.GaussianRandomWalk("y", pm.Normal("drift"), 0.5, init_dist=START, steps=7)
    study = planner(model, ip.Rows("y"))
    times = np.arange(8)
    assert_scores(study.ask(), 0.5 * np.log1p(times**2 / (4 + 0.25 * times)))
    study.tell({"row": 2}, 1.0)
    variance = 1 / (1 + 4 / 4.5)
    scores = study.ask().scores["mi"]
    np.testing.assert_allclose(
        scores[3:], 0.5 * np.log1p(variance * (times[3:] - 2) / 0.25), atol=0.06
    )


def test_an_autoregression_is_conditioned_on_both_sides_of_a_gap():
    with pm.Model() as model:
        rho, sd = pm.Normal("rho", 0, 0.3, shape=3), pm.HalfNormal("sd")
        pm.AR("y", rho, sd, constant=True, init_dist=START, observed=Y)
    study = rough_planner(model, ip.Rows("y", measured=KNOWN))
    (c, a, b), sd = draws(study, "rho").T, draws(study, "sd")
    ahead = stats.norm.logpdf(0.9, c + a * Y[4] + b * Y[3], sd)
    np.testing.assert_allclose(run_density(study, {"row": 5}, 0.9), ahead)

    def joint(gap):
        y = [*Y[:2], gap, *Y[3:5]]
        return np.prod(
            [stats.norm.pdf(y[t], c + a * y[t - 1] + b * y[t - 2], sd) for t in (2, 3, 4)], axis=0
        )

    total = 0.02 * joint(np.arange(-12, 12, 0.02)[:, None]).sum(axis=0)
    np.testing.assert_allclose(run_density(study, {"row": 2}, 0.9), np.log(joint(0.9) / total))


def test_other_series_are_refused_with_a_form_that_works():
    with pm.Model() as model:
        steps = pm.StudentT.dist(4, sigma=pm.HalfNormal("sd"))
        pm.RandomWalk("heavy", init_dist=START, innovation_dist=steps, observed=Y)
        pm.AR("long", [0.5], model["sd"], init_dist=START, observed=np.zeros(501))
    with pytest.raises(ip.ModelError, match=r"(?s)of Normal terms.*measured with noise"):
        planner(model, ip.Rows("heavy", measured=KNOWN))
    with pytest.raises(ip.ModelError, match="the limit is 500"):
        planner(model, ip.Rows("long"))
    with pytest.raises(ip.ModelError, match="measured=is_known"):
        planner(model, ip.Rows("long", again=True))
