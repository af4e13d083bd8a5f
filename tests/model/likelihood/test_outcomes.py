"""Each kind of outcome against enumeration or quadrature, with one standard Normal latent."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

from pymc_infoplan.model.graph.evaluate import python_only
from tests.helpers import assert_scores, draws, fit, normal_nodes, planner, table_mi, told_logp

DESIGNS = [0.3, 1.2]
THETA, WEIGHTS = normal_nodes(121)
COUNTS = np.arange(3000)[:, None]
SPLITS = np.array([c for c in itertools.product(range(5), repeat=3) if sum(c) == 4])
COVARIANCE = np.array([[1, 0.6], [0.6, 2]])


def cells(cdf, low=-12, high=12):
    """The probabilities of narrow bins, finer in the middle, and of the two tails."""
    edges = np.sinh(np.linspace(np.arcsinh(low), np.arcsinh(high), 1500))[:, None]
    return np.diff(cdf(edges), axis=0, prepend=0, append=1)


def logits(m):
    return pt.stack([m, -m, 0 * m], axis=-1)


def three(m):
    return special.softmax([m, -m, 0 * m], axis=0)


# name: (the outcome given m = theta * x, its table of probabilities, a value)
CASES = {
    "Bernoulli": (
        lambda m, **k: pm.Bernoulli("y", logit_p=3 * m - 1, **k),
        lambda m: stats.bernoulli.pmf(COUNTS[:2], special.expit(3 * m - 1)),
        1,
    ),
    "Binomial": (
        lambda m, **k: pm.Binomial("y", 20, logit_p=m, **k),
        lambda m: stats.binom.pmf(COUNTS[:21], 20, special.expit(m)),
        14,
    ),
    "Binomial of many": (
        lambda m, **k: pm.Binomial("y", 400, logit_p=m, **k),
        lambda m: stats.binom.pmf(COUNTS[:401], 400, special.expit(m)),
        250,
    ),
    "Poisson": (
        lambda m, **k: pm.Poisson("y", pt.exp(1.5 + m), **k),
        lambda m: stats.poisson.pmf(COUNTS, np.exp(1.5 + m)),
        7,
    ),
    "NegativeBinomial": (
        lambda m, **k: pm.NegativeBinomial("y", mu=pt.exp(m), alpha=3, **k),
        lambda m: stats.nbinom.pmf(COUNTS, 3, 3 / (3 + np.exp(m))),
        4,
    ),
    "ZeroInflatedPoisson": (
        lambda m, **k: pm.ZeroInflatedPoisson("y", 0.7, pt.exp(1 + m), **k),
        lambda m: 0.3 * (COUNTS == 0) + 0.7 * stats.poisson.pmf(COUNTS, np.exp(1 + m)),
        5,
    ),
    "OrderedLogistic": (
        lambda m, **k: pm.OrderedLogistic("y", 2 * m, np.array([-1.0, 0.5]), **k),
        lambda m: np.diff(special.expit([[-1], [0.5]] - 2 * m), axis=0, prepend=0, append=1),
        2,
    ),
    "Categorical": (lambda m, **k: pm.Categorical("y", logit_p=logits(m), **k), three, 1),
    "Multinomial": (
        lambda m, **k: pm.Multinomial("y", 4, pt.special.softmax(logits(m), axis=-1), **k),
        lambda m: np.array([stats.multinomial.pmf(SPLITS, 4, p) for p in three(m).T]).T,
        [3, 0, 1],
    ),
    "StudentT": (
        lambda m, **k: pm.StudentT("y", nu=2.5, mu=m, sigma=0.4, **k),
        lambda m: cells(stats.t(2.5, m, 0.4).cdf, -300, 300),
        0.8,
    ),
    "Normal of unknown scale": (
        lambda m, **k: pm.Normal("y", 0, pt.exp(m), **k),
        lambda m: cells(lambda y: stats.norm.cdf(y / 100, 0, np.exp(m)), -1e5, 1e5),
        0.8,
    ),
    "Gamma": (
        lambda m, **k: pm.Gamma("y", 4, pt.exp(m), **k),
        lambda m: cells(lambda y: stats.gamma.cdf(y / 10, 4, scale=np.exp(-m)), 0, 1e5),
        2.0,
    ),
    "Uniform": (
        lambda m, **k: pm.Uniform("y", 0, pt.exp(m), **k),
        lambda m: cells(lambda y: stats.uniform.cdf(y / 100, 0, np.exp(m)), 0, 1e5),
        0.8,
    ),
    "Censored Normal": (
        lambda m, **k: pm.Censored("y", pm.Normal.dist(m, 0.4), -0.2, 1.0, **k),
        lambda m: cells(stats.norm(m, 0.4).cdf, -0.2, 1.0),
        1.0,
    ),
    "Censored Weibull": (
        lambda m, **k: pm.Censored("y", pm.Weibull.dist(2, pt.exp(m)), None, 1.5, **k),
        lambda m: cells(stats.weibull_min(2, scale=np.exp(m)).cdf, 0, 1.5),
        1.5,
    ),
    "Truncated": (
        lambda m, **k: pm.Truncated("y", pm.Logistic.dist(m, 0.3), lower=0, **k),
        lambda m: cells(
            lambda y: 1 - stats.logistic.sf(y, m, 0.3) / stats.logistic.sf(0, m, 0.3), 0
        ),
        0.8,
    ),
    "Truncated by rejection": (
        lambda m, **k: pm.Truncated("y", pm.Poisson.dist(1 + pt.exp(m)), lower=1, **k),
        lambda m: (
            stats.poisson.pmf(COUNTS, 1 + np.exp(m)) * (COUNTS > 0) / -np.expm1(-1 - np.exp(m))
        ),
        3,
    ),
    "Mixture": (
        lambda m, **k: pm.Mixture(
            "y", [0.8, 0.2], [pm.Normal.dist(m, 0.3), pm.Normal.dist(0, 3)], **k
        ),
        lambda m: cells(lambda y: 0.8 * stats.norm.cdf(y, m, 0.3) + 0.2 * stats.norm.cdf(y, 0, 3)),
        0.8,
    ),
    "NormalMixture": (
        lambda m, **k: pm.NormalMixture("y", [0.2, 0.3, 0.5], logits(m), 0.5, **k),
        lambda m: cells(
            lambda y: sum(
                w * stats.norm.cdf(y, s * m, 0.5) for w, s in [(0.2, 1), (0.3, -1), (0.5, 0)]
            )
        ),
        0.8,
    ),
    "MvNormal": (
        lambda m, **k: pm.MvNormal("y", logits(m)[..., :2], COVARIANCE, **k),
        lambda m: cells(
            stats.norm(m * np.sqrt([1, -1] @ np.linalg.solve(COVARIANCE, [1, -1]))).cdf
        ),
        [0.8, -0.4],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_outcome(name):
    outcome, table, value = CASES[name]
    own = np.array([value] * 3)
    with pm.Model() as model:
        # The model's own rows, at x = 0, say nothing, but the wrapped density must match theirs.
        outcome(pm.Normal("theta") * pm.Data("x", np.zeros(3)), observed=own)
    prior = fit(theta=np.random.default_rng(0).normal(size=4000))
    study = planner(model, {"x": DESIGNS}, idata=prior)
    assert_scores(study.ask(), [table_mi(table(THETA * x), WEIGHTS) for x in DESIGNS], 0.005)

    # After a tell, the particles follow the density that PyMC gives the told run.
    study.tell({"x": 1.2}, value)
    with pm.Model(), python_only():
        m = pt.dvector("m")
        logp = pm.logp(outcome(m), np.array([value])).eval({m: THETA * 1.2}, mode="FAST_COMPILE")
    posterior = WEIGHTS * np.exp(logp)
    assert study.log_evidence == pytest.approx(np.log(posterior.sum()), abs=0.12)
    assert draws(study, "theta").mean() == pytest.approx(
        THETA @ posterior / posterior.sum(), abs=0.07
    )
    assert told_logp(study, theta=THETA[70]) == pytest.approx(logp[70])
