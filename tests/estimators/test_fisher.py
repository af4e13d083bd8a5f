"""Fisher matrices against quadrature of SciPy's densities."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_infoplan.core.runs import stack
from pymc_infoplan.estimators.fisher import STEP, fisher_factors
from pymc_infoplan.planner import study_of
from tests.helpers import planner

REAL, POSITIVE, WHOLE = np.linspace(-60, 60, 24001), np.linspace(1e-4, 60, 24001), np.arange(200)


def censored(a, b):
    inside, law = np.linspace(0, 1.5, 3001), stats.norm(a, np.exp(b))
    return np.r_[law.cdf(0), law.pdf(inside) * 5e-4, law.sf(1.5)]


FAMILIES = {
    "normal": (
        lambda a, b: pm.Normal("y", a, np.exp(b), observed=[]),
        lambda a, b: stats.norm.pdf(REAL, a, np.exp(b)) * 0.005,
    ),
    "censored": (
        lambda a, b: pm.Censored("y", pm.Normal.dist(a, np.exp(b)), 0, 1.5, observed=[]),
        censored,
    ),
    "student": (
        lambda a, b: pm.StudentT("y", nu=4 + 9 * a, mu=b - a, sigma=np.exp(b), observed=[]),
        lambda a, b: stats.t.pdf(REAL, 4 + 9 * a, b - a, np.exp(b)) * 0.005,
    ),
    "poisson": (
        lambda a, b: pm.Poisson("y", np.exp(a + 2 * b), observed=[]),
        lambda a, b: stats.poisson.pmf(WHOLE, np.exp(a + 2 * b)),
    ),
    "binomial": (
        lambda a, b: pm.Binomial("y", 7, logit_p=a - b, observed=[]),
        lambda a, b: stats.binom.pmf(WHOLE, 7, 1 / (1 + np.exp(b - a))),
    ),
    "gamma": (
        lambda a, b: pm.Gamma("y", alpha=3 * np.exp(a), beta=np.exp(b), observed=[]),
        lambda a, b: stats.gamma.pdf(POSITIVE, 3 * np.exp(a), scale=np.exp(-b)) * 0.0025,
    ),
    "ordinal": (
        lambda a, b: pm.OrderedLogistic("y", a + b, [-1, 1, 50], observed=[], compute_p=False),
        lambda a, b: np.diff(stats.logistic.cdf([-np.inf, -1, 1, np.inf], a + b)),
    ),
    "two outcomes": (
        lambda a, b: (
            pm.Poisson("n", np.exp(a + b), observed=[]),
            pm.Exponential("y", np.exp(b), observed=[]),
        ),
        lambda a, b: np.r_[
            stats.poisson.pmf(WHOLE, np.exp(a + b)),
            stats.expon.pdf(POSITIVE, 0, np.exp(-b)) * 0.0025,
        ],
    ),
    "one outcome given another": (
        lambda a, b: pm.Bernoulli(
            "y", logit_p=a + b * pm.Poisson("n", np.exp(a), observed=[]), observed=[]
        ),
        lambda a, b: np.ravel(
            stats.poisson.pmf(WHOLE, np.exp(a)) * stats.logistic.cdf([[1], [-1]] * (a + b * WHOLE))
        ),
    ),
    "negative binomial": (
        lambda a, b: pm.NegativeBinomial("y", n=3 * np.exp(a), p=1 / (1 + np.exp(b)), observed=[]),
        lambda a, b: stats.nbinom.pmf(WHOLE, 3 * np.exp(a), 1 / (1 + np.exp(b))),
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fisher_matrix_is_the_variance_of_the_score(family):
    outcome, mass = FAMILIES[family]
    with pm.Model() as model:
        theta, x = pm.Normal("theta", 0.3, 0.05, shape=2), pm.Data("x", np.zeros(0))
        outcome(theta[0] * x, theta[1] * x)
    problem = study_of(planner(model, {"x": [1.0]}, draws=100)).problem
    point, steps = np.array([0.4, 0.2]), np.r_[np.zeros((1, 2)), np.eye(2), -np.eye(2)]
    points, action = np.tile(point + STEP * steps, (64, 1)), stack([{"x": np.array(1.0)}])
    rows = fisher_factors(problem.predict(points, (), action, whole=True), 64, 2, 0).rows[..., 0]

    roots = np.sqrt([mass(*(point + 1e-4 * step)) for step in steps])
    slopes = (roots[1:3] - roots[3:]) / 1e-4
    np.testing.assert_allclose((rows @ rows.mT).mean(axis=0), slopes @ slopes.T, 0.05, 0.005)
