"""Rival models against conjugate evidence."""

import pickle

import arviz as az
import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import pymc_infoplan as ip
from tests.helpers import assert_scores, conjugate, draws, planner, table_mi

PRIOR = np.array([0.2, 0.5, 0.3])
LEVELS = np.array([0.0, 1.0, 2.0])


def polynomial(terms, outcome=pm.Normal):
    with pm.Model() as model:
        x, c = pm.Data("x", np.zeros(0)), pm.Normal("c", shape=terms)
        mean = c[0] + sum(c[k] * x**k for k in range(1, terms))
        outcome("y", mean if outcome is pm.Normal else mean**2, observed=np.zeros(0))
    return model


@pytest.fixture(scope="module")
def rivals():
    models = {"flat": polynomial(1), "line": polynomial(2), "curve": polynomial(3)}
    return planner(ip.compare_models(models, PRIOR), {"x": LEVELS})


def exact_probabilities(x, y):
    designs = [np.vander(x, terms, increasing=True) for terms in (1, 2, 3)]
    evidence = [stats.multivariate_normal(cov=d @ d.T + np.eye(len(x))).logpdf(y) for d in designs]
    return special.softmax(evidence + np.log(PRIOR)), special.logsumexp(evidence, b=PRIOR)


def test_the_score_is_information_about_the_model(rivals):
    y = np.arange(-30, 30, 0.1)[:, None]
    sds = [np.sqrt(1 + np.cumsum(x ** np.array([0, 2, 4]))) for x in LEVELS]
    assert_scores(rivals.ask(), [table_mi(0.1 * stats.norm.pdf(y, 0, sd), PRIOR) for sd in sds])


def test_probabilities_follow_the_evidence(rivals):
    study, rng = rivals.copy(), np.random.default_rng(0)
    study.run(lambda x: 0.3 + 0.6 * x + rng.normal(), 12)
    exact, evidence = exact_probabilities(study.history["x"].to_numpy(), study.history["y"])
    np.testing.assert_allclose(study.model_probabilities, exact, atol=0.03)
    np.testing.assert_allclose(np.bincount(draws(study, "model")) / 4000, exact, atol=0.03)
    assert study.log_evidence == pytest.approx(evidence, abs=0.15)
    assert {"model", "flat::c[0]", "curve::c[2]"} <= set(az.summary(study.to_arviz()).index)
    restored = pickle.loads(cloudpickle.dumps(study))
    pd.testing.assert_frame_equal(restored.ask().scores, study.ask().scores)


def test_a_model_out_of_favour_keeps_its_particles(rivals):
    study, x = rivals.copy(), np.tile([-2.0, 0, 2], 6)
    study.tell(pd.DataFrame({"x": x, "y": 2 * x}))
    assert study.model_probabilities["flat"] < 1e-20
    mean, covariance = conjugate(np.eye(1), np.ones((18, 1)), 2 * x)
    assert draws(study, "flat::c").mean() == pytest.approx(mean[0], abs=0.03)
    assert draws(study, "flat::c").std() == pytest.approx(covariance[0, 0] ** 0.5, rel=0.07)
    assert (
        study.run(lambda x: 2 * x, 5, stop=ip.stop.model_probability(0.8)).reason
        == "model_probability"
    )


def test_bad_comparisons():
    pair = {"a": polynomial(2), "b": polynomial(3)}
    for call, message in [
        (lambda: ip.compare_models({"a": pair["a"]}), "two or more"),
        (lambda: ip.compare_models(pair, [0.5, 0.6]), "sum to 1"),
        (lambda: ip.compare_models(pair, {"a": 0.5, "c": 0.5}), "prior names"),
        (lambda: planner(ip.compare_models(pair), {"x": [1], "z": [1]}), "No model uses 'z'"),
        (lambda: planner(ip.compare_models(pair), {"x": [1]}, target="c"), "one scalar"),
        (lambda: planner(ip.compare_models(pair), {"x": [1]}).to_model(), "for each model"),
        (
            lambda: planner(
                ip.compare_models({**pair, "b": polynomial(2, pm.Poisson)}), {"x": [1]}
            ),
            "whole numbers",
        ),
        (
            lambda: planner(
                ip.compare_models({"a": polynomial(1), "b": polynomial(1)}), {"x": [1]}
            ),
            "depends on 'x'",
        ),
    ]:
        with pytest.raises(ip.InfoplanError, match=message):
            call()
