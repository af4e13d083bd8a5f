"""Rival models that come with data, against marginal likelihoods in closed form."""

import pickle
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import pymc_infoplan as ip
from tests.helpers import conjugate, fit, planner, rough_planner

X = np.linspace(0, 2, 12)
Y = 0.5 + 0.6 * X + np.random.default_rng(3).normal(size=12)
ACTIONS = {"x": [0.0, 3.0]}
ORDERED = {"transform": pm.distributions.transforms.ordered, "initval": [0, 1]}


def polynomial(terms, x=X, y=Y, prior=None, outcome=pm.Normal):
    with pm.Model() as model:
        c = pm.Normal("c", shape=terms) if prior is None else prior()
        data = pm.Data("x", x)
        outcome("y", c[0] + sum(c[k] * data**k for k in range(1, terms)), observed=y)
    return model


def exact_draws(covariance, x, y):
    rng = np.random.default_rng(0)
    return rng.multivariate_normal(*conjugate(covariance, x, y), 4000)


def polynomial_fit(terms, y=Y):
    return fit(c=exact_draws(np.eye(terms), np.vander(X, terms, increasing=True), y))


def log_evidence(x, y, covariance):
    return stats.multivariate_normal(cov=x @ covariance @ x.T + np.eye(len(y))).logpdf(y)


def evidences(x=X, y=Y):
    return np.array([log_evidence(np.vander(x, k, increasing=True), y, np.eye(k)) for k in (1, 2)])


def pair(prior=None, y=Y):
    return ip.compare_models({"flat": polynomial(1, y=y), "line": polynomial(2, y=y)}, prior)


def started(prior=None, y=Y, **options):
    fits = {"flat": polynomial_fit(1, y), "line": polynomial_fit(2, y)}
    return planner(pair(prior, y), ACTIONS, idata=fits, **options)


def assert_probabilities(study, log_masses, slack=0.004):
    gap = np.abs(study.model_probabilities - special.softmax(log_masses))
    assert (gap < 4 * study.model_probabilities_se + slack).all(), special.softmax(log_masses)
    assert study.model_probabilities_se.max() < 0.03


@pytest.fixture(scope="module")
def study():
    return started()


def test_own_data_count_once_and_with_their_error(study):
    assert_probabilities(study, evidences())
    assert 0 < study.model_probabilities_se["line"] < 0.01
    assert study.log_evidence == 0

    later, x, y = study.copy(), np.array([3.0, -3, 4]), np.array([1.0, 1.2, 0.9])
    later.tell(pd.DataFrame({"x": x, "y": y}))
    both = evidences(np.r_[X, x], np.r_[Y, y])
    assert_probabilities(later, both, slack=0.02)
    gain = special.logsumexp(both) - special.logsumexp(evidences())
    assert later.log_evidence == pytest.approx(gain, abs=0.15)


@pytest.mark.filterwarnings("ignore:.*(very surprising|contradict the model)")
def test_a_rival_that_is_far_behind_can_come_back():
    study = started(y=9 * (X - 1))
    odds = np.diff(np.log(study.model_probabilities))
    assert odds == pytest.approx(np.diff(evidences(y=9 * (X - 1))), abs=0.05)
    assert odds > 100
    study.tell(pd.DataFrame({"x": X, "y": -9 * (X - 1)}))
    both = evidences(np.r_[X, X], 9 * np.r_[X - 1, 1 - X])
    assert_probabilities(study, both, slack=0.03)


def test_an_explicit_prior_holds_after_the_data():
    np.testing.assert_allclose(started([0.5, 0.5]).model_probabilities, 0.5)


def test_the_start_survives_saving_copying_and_undoing(study, tmp_path):
    later = study.copy()
    for y in (0.3, 0.8):
        later.tell({"x": 3.0}, y)
    later.save(tmp_path / "study.nc")
    for other in (
        ip.Planner.load(tmp_path / "study.nc", pair(), autosave=False),
        pickle.loads(cloudpickle.dumps(later)),
    ):
        pd.testing.assert_series_equal(other.model_probabilities, later.model_probabilities)
        other.undo()
        other.undo()
        pd.testing.assert_series_equal(other.model_probabilities, study.model_probabilities)
        pd.testing.assert_series_equal(other.model_probabilities_se, study.model_probabilities_se)
    with pytest.raises(ip.ModelError, match="its priors or its own data"):
        ip.Planner.load(tmp_path / "study.nc", pair([0.5, 0.5]))


def test_a_study_that_started_level_stays_so():
    """The file must never be written again."""
    path = Path(__file__).parent / "saved" / "format1-rivals-with-data.nc"
    study = ip.Planner.load(path, pair(), autosave=False)
    assert_probabilities(study, evidences(np.r_[X, 3], np.r_[Y, 1]) - evidences(), slack=0.05)
    study.undo()
    np.testing.assert_allclose(study.model_probabilities, 0.5)


def test_rows_in_another_order_are_the_same_data():
    rivals = ip.compare_models({"flat": polynomial(1), "line": polynomial(2, X[::-1], Y[::-1])})
    fits = {"flat": polynomial_fit(1), "line": polynomial_fit(2)}
    assert_probabilities(planner(rivals, ACTIONS, idata=fits), evidences())


def test_a_constant_that_a_prior_leaves_out_does_not_count():
    def prior():
        def random(mean, rng=None, size=None):
            return rng.normal(mean, size=size)

        return pm.CustomDist("c", 0, logp=lambda c, _: -(c**2) / 2, random=random, shape=2)

    rivals = ip.compare_models({"flat": polynomial(1), "line": polynomial(2, prior=prior)})
    fits = {"flat": polynomial_fit(1), "line": polynomial_fit(2)}
    assert_probabilities(planner(rivals, ACTIONS, idata=fits), evidences())


def test_an_ordered_prior_is_normalised():
    """The Bayes factor of a constraint is its posterior probability over its prior one."""
    ordered = polynomial(2, prior=lambda: pm.Normal("c", shape=2, **ORDERED))
    mean, covariance = conjugate(np.eye(2), np.vander(X, 2, increasing=True), Y)
    holds = stats.norm.sf(0, mean @ [-1, 1], np.sqrt(covariance @ [-1, 1] @ [-1, 1]))
    sample = np.random.default_rng(0).multivariate_normal(mean, covariance, 40_000)
    fits = {"free": polynomial_fit(2), "ordered": fit(c=sample[np.diff(sample)[:, 0] > 0][:4000])}
    rivals = ip.compare_models({"free": polynomial(2), "ordered": ordered})
    assert_probabilities(planner(rivals, ACTIONS, idata=fits), np.log([1, holds / 0.5]))


def test_counts_with_a_simplex_and_a_discrete_latent():
    counts, tables = np.array([5, 2, 1]), np.array([[0.6, 0.3, 0.1], [0.3, 0.3, 0.4]])
    with pm.Model() as free:
        pm.Multinomial("y", 8, pm.Dirichlet("p", [1, 1, 1]), observed=counts)
    with pm.Model() as listed:
        p = pm.math.constant(tables)[pm.Bernoulli("which", 0.5)]
        pm.Multinomial("y", 8, p, observed=counts)
    each, rng = stats.multinomial.pmf(counts, 8, tables), np.random.default_rng(0)
    fits = {
        "free": fit(p=rng.dirichlet(1 + counts, 4000)),
        "listed": fit(which=rng.binomial(1, each[1] / each.sum(), 4000)),
    }
    rivals = ip.compare_models({"free": free, "listed": listed})
    exact = [stats.dirichlet_multinomial.pmf(counts, [1, 1, 1], 8), each.mean()]
    assert_probabilities(planner(rivals, {"measure": ["y"]}, idata=fits), np.log(exact))


def test_many_groups_and_then_a_new_one():
    groups = np.arange(60) % 30
    y = np.random.default_rng(1).normal(0, 1.1, 60)
    models, fits, exact = {}, {}, []
    for name, sd in {"alike": 0.3, "apart": 0.6}.items():
        with pm.Model(coords={"groups": range(30)}) as models[name]:
            effect = pm.Normal("effect", 0, sd, dims="groups")
            pm.Normal("y", effect[pm.Data("group", groups)], observed=y)
        fits[name] = fit(effect=exact_draws(sd**2 * np.eye(30), np.eye(30)[groups], y))
        exact.append(log_evidence(np.eye(30)[groups], y, sd**2 * np.eye(30)))
    study = planner(ip.compare_models(models), {"group": [0]}, idata=fits)
    assert_probabilities(study, exact)
    before = study.model_probabilities
    study.add_levels(groups=[30])
    pd.testing.assert_series_equal(study.model_probabilities, before)


def test_only_the_measured_rows_count():
    known = np.arange(12) < 8
    fits = {}
    for terms in (1, 2):
        fits[terms] = fit(c=exact_draws(np.eye(terms), np.vander(X[:8], terms, True), Y[:8]))

    def sampler(model, **_):
        return fits[model["c"].type.shape[0]]

    other = np.where(known, Y, 0.0)
    rivals = ip.compare_models({"flat": polynomial(1), "line": polynomial(2, y=other)})
    study = planner(rivals, ip.Rows("y", measured=known), sampler=sampler)
    assert_probabilities(study, evidences(X[:8], Y[:8]))


def with_potential():
    pm.Potential("rising", pm.math.log((c := pm.Normal("c", shape=2))[1] > -5))
    return c


def with_side_data():
    pm.Normal("pilot", (c := pm.Normal("c", shape=2))[0], observed=0.2)
    return c


def censored(name, mean, observed):
    return pm.Censored(name, pm.Normal.dist(mean), lower=Y.min(), observed=observed)


REFUSED = {
    "different observations of 'y'": {"y": Y + 1},
    "different observations of 'y'.": {"x": X[::-1]},
    "'y' against none": {"x": X[:0], "y": Y[:0]},
    "'y' against 'pilot', 'y'": {"prior": with_side_data},
    "counts or censored": {"outcome": censored},
    "improper prior on 'c'": {"prior": lambda: pm.Flat("c", shape=2)},
    "the Potential 'rising'": {"prior": with_potential},
    "improper, or cannot be drawn": {"prior": lambda: pm.ICAR("c", W=np.array([[0, 1], [1, 0]]))},
    "too little of its mass": {"prior": lambda: pm.Normal("c", [9, -9], **ORDERED)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_evidence_that_cannot_be_compared_needs_a_prior(message):
    models = {"usual": polynomial(2), "odd": polynomial(2, **REFUSED[message])}
    with pytest.raises(ip.ModelError, match=f"{message}.*Pass prior="):
        rough_planner(ip.compare_models(models), ACTIONS)
    study = rough_planner(ip.compare_models(models, [0.2, 0.8]), ACTIONS)
    np.testing.assert_allclose(study.model_probabilities, [0.2, 0.8])
