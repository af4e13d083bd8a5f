"""Catoni's mean, the paper's estimator and the error bars, on plain arrays."""

import numpy as np
import pymc as pm
import pytest
from scipy import optimize, stats

import pymc_infoplan as ip
from pymc_infoplan.estimators.estimate import chance_of_best
from pymc_infoplan.estimators.predictive.families import Normal
from tests.helpers import assert_scores, line_model, linear_model, planner


def psi(x):
    return np.sign(x) * np.log(1 + np.abs(x) + x**2 / 2)


def root(values, weights=None, scale=None):
    weights = np.full(len(values), 1 / len(values)) if weights is None else weights / weights.sum()
    scale = scale or np.sqrt(np.cov(values, aweights=weights, ddof=0))
    alpha = np.sqrt(2 * (weights @ weights)) / scale
    return optimize.brentq(
        lambda m: weights @ psi(alpha * (values - m)), values.min(), values.max(), xtol=1e-300
    )


def test_robust_mean_solves_catonis_equation():
    rng = np.random.default_rng(0)
    values, weights = rng.pareto(2.1, 40), rng.random(40)
    assert ip.robust_mean(values) == pytest.approx(root(values), rel=1e-9)
    assert ip.robust_mean(values, weights) == pytest.approx(root(values, weights), rel=1e-9)
    assert ip.robust_mean(values) < values.mean()
    assert ip.robust_mean(1e200 * values - 1e200) == pytest.approx(1e200 * (root(values) - 1))
    assert ip.robust_mean([3, 3, 3]) == ip.robust_mean([3]) == ip.robust_mean([3, 9], [1, 0]) == 3


@pytest.mark.parametrize(
    "arguments",
    [([],), ([1, np.nan],), ([[1, 2]],), (["a"],), ([1, 2], [1]), ([1, 2], [1, -1]), ([1], [0])],
)
def test_robust_mean_refuses_bad_input(arguments):
    with pytest.raises(ip.InfoplanError):
        ip.robust_mean(*arguments)


def shifted(means, size=1):
    """y ~ Normal(mean, I), for one action."""
    means = np.reshape(means, (-1, size)).T[None]
    return Normal({"y": (size,)}, 1, means.shape[2], means, np.ones((1, size, 1)))


@pytest.mark.parametrize(
    "options", [{}, {"robust": False}, {"scale": "mad"}, {"marginal": "discriminance"}]
)
def test_the_nested_estimator_is_the_papers_equations(options):
    rng = np.random.default_rng(1)
    x, weights = 2 * rng.normal(size=60), rng.dirichlet(np.full(30, 3.0), 2)
    predictive = shifted(x)
    y = predictive.simulate(np.arange(30), 7)[0, :, 0]

    def mean(terms):
        scale = stats.median_abs_deviation(terms, scale="normal") if "scale" in options else None
        return root(terms, scale=scale) if options.get("robust", True) else terms.mean()

    def marginal(own, inner):
        if "marginal" not in options:
            return mean(30 * weights[1] * inner)
        equation = lambda z: own / (own + 30 * z) + 30 * weights[1] @ (inner / (inner + 30 * z)) - 1  # noqa: E731
        return optimize.brentq(equation, 1e-30, 1, xtol=1e-300)

    own = stats.norm.pdf(y, x[:30])
    theta = np.log(
        [o / marginal(o, stats.norm.pdf(value, x[30:])) for o, value in zip(own, y, strict=True)]
    )
    estimate = ip.NestedEstimator(**options).estimate(predictive, weights, 7, None)
    assert estimate.value[0] == pytest.approx(mean(30 * weights[0] * theta), rel=1e-4)


def test_the_nested_estimator_in_a_planner():
    x = np.array([0.0, 1, 2])
    plan = planner(line_model(), {"x": x}, estimator=ip.NestedEstimator(), draws=500).ask()
    assert_scores(plan, np.log(2 + x**2) / 2)
    level, variance = 1 + np.log(100), 1000 * plan.scores["se"] ** 2
    exact = 2 * level * np.sqrt(variance / 2000) / (1 + np.sqrt(1 - 2 * level / 1000))
    np.testing.assert_allclose(plan.deviation_bound(0.01), exact)
    with pytest.raises(ip.InfoplanError, match="needs more than"):
        plan.deviation_bound(1e-300)


def test_an_infinite_nested_estimate_is_reported():
    with pm.Model() as model:
        theta, width = pm.Normal("theta"), pm.Data("width", np.zeros(0))
        pm.Uniform("y", theta - width, theta + width, observed=np.zeros(0))
    with pytest.warns(ip.InfoplanWarning, match="infinite"):
        plan = planner(
            model, {"width": [0.01, 100]}, estimator=ip.NestedEstimator(), draws=20
        ).ask()
    assert plan.mi == np.inf and plan.saturated and plan.scores["p_best"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("size", "spread"), [(1, 2.0), (1, 30.0), (3, 1.0)], ids=["nodes", "strata", "vector"]
)
def test_intervals_cover(size, spread):
    rng, exact, hits = np.random.default_rng(2), size * np.log1p(spread**2) / 2, []
    for seed in range(300):
        predictive = shifted(spread * rng.normal(size=2000 * size), size)
        estimate = ip.PooledEstimator(512).estimate(
            predictive, np.full((4, 500), 1 / 500), seed, None
        )
        hits.append(abs(estimate.value[0] - exact) < 1.96 * estimate.se[0])
    assert 0.91 < np.mean(hits) < 0.99


def test_saturated_scores_are_flagged_and_still_ranked():
    x = np.array([[1.0, 0], [3e4, 0], [1e6, 0], [1e5, 0]])
    with pytest.warns(ip.InfoplanWarning, match="saturated"):
        plan = planner(linear_model(np.eye(2)), {"x": x}).ask()
    assert plan.scores["saturated"].tolist() == [False, True, True, True]
    assert plan.scores["utility"].argsort().tolist() == [0, 1, 3, 2]
    assert np.all(plan.scores["mi"][1:] < np.log(x[1:, 0]))
    assert "at least" in repr(plan)


@pytest.mark.parametrize(("second", "chance"), [(3, 0.967), (4, 0.911), (5, 0.755), (6, 0.499)])
def test_the_chance_of_the_best_pick_is_prop_4(second, chance):
    p_best = chance_of_best(np.array([6.0, second, 3, 2, 1]), np.eye(5))
    assert p_best[0] == pytest.approx(chance, abs=0.03)
