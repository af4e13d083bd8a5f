"""First particles follow the prior's density, however vague it is and however it is written."""

import math

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.logprob.abstract import _logprob
from pytensor.tensor.random.op import RandomVariable
from scipy import special, stats

import pymc_infoplan as ip
from pymc_infoplan.model.graph.latents import Latents
from pymc_infoplan.model.start import prior
from pymc_infoplan.model.start.sampling import prior_points
from pymc_infoplan.planner import study_of
from tests.helpers import assert_scores, draws, fit, planner

NONE = np.zeros(0)
CHAIN = np.eye(5, k=1) + np.eye(5, k=-1)


def first_points(build):
    with pm.Model() as model:
        build()
    return prior_points(Latents(model), 4000, np.random.default_rng(1))


def log_gamma_cdf(x, shape):
    """The law of the log of a standard Gamma. Its series has one term that matters below -30."""
    tail = np.exp(shape * np.minimum(x, 0) - special.gammaln(shape + 1))
    return np.where(x < -30, tail, special.gammainc(shape, np.exp(np.minimum(x, 700))))


def log_odds_cdf(x, a):
    """The law of the log odds of a Beta(a, a), likewise."""
    lower = np.exp(-a * np.abs(x) - np.log(a) - special.betaln(a, a))
    lower = np.where(np.abs(x) > 30, lower, special.betainc(a, a, special.expit(-np.abs(x))))
    return np.where(x < 0, lower, 1 - lower)


@pytest.mark.parametrize(
    ("build", "cdf"),
    [
        (lambda: pm.Gamma("v", 0.001, 0.001), lambda x: log_gamma_cdf(x + np.log(0.001), 0.001)),
        (lambda: pm.Gamma("v", 3, 2), lambda x: stats.gamma.cdf(np.exp(x), 3, scale=0.5)),
        (lambda: pm.InverseGamma("v", 0.001, 5), lambda x: 1 - log_gamma_cdf(np.log(5) - x, 0.001)),
        (lambda: pm.Beta("v", 0.01, 0.01), lambda x: log_odds_cdf(x, 0.01)),
        (lambda: pm.Beta("v", 2, 5), lambda x: stats.beta.cdf(special.expit(x), 2, 5)),
        (lambda: pm.Dirichlet("v", [0.001, 0.001]), lambda x: log_odds_cdf(2 * x, 0.001)),
        (lambda: pm.LogNormal("v", 7, 1000), stats.norm(7, 1000).cdf),
    ],
    ids=["gamma", "plain gamma", "inverse gamma", "beta", "plain beta", "dirichlet", "lognormal"],
)
def test_vague_priors_keep_their_mass_beyond_the_range_of_floats(build, cdf):
    assert stats.kstest(first_points(build)[:, 0], cdf).pvalue > 0.001


def test_a_hierarchy_under_a_vague_precision():
    points = first_points(lambda: pm.Normal("v", 0, tau=pm.Gamma("t", 0.001, 0.001), shape=2))
    assert np.isfinite(points.var(axis=0)).all()
    held = points[points[:, 0] > -400]
    assert len(held) == pytest.approx(4000 * (1 - log_gamma_cdf(-406.9, 0.001)), rel=0.1)
    assert stats.kstest(held[:, 1] * np.exp(held[:, 0] / 2), "norm").pvalue > 0.001


@pytest.mark.filterwarnings("ignore:The outcome .* is very surprising")
@pytest.mark.parametrize("counts", [[3], [0, 0, 0, 1, 3]])
def test_the_evidence_counts_all_of_a_vague_prior(counts):
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 0.001, 0.001) * pm.Data("x", NONE), observed=NONE)
    study, shape, rate, evidence = planner(model, {"x": [1.0]}, draws=2000), 0.001, 0.001, 0
    for count in counts:
        study.tell({"x": 1.0}, count)
        evidence += stats.nbinom.logpmf(count, shape, rate / (rate + 1))
        shape, rate = shape + count, rate + 1
    assert study.log_evidence == pytest.approx(evidence, abs=0.35)
    assert draws(study, "rate").mean() == pytest.approx(shape / rate, rel=0.05)


def normal_logp(value, mu, sd):
    return pm.logp(pm.Normal.dist(mu, sd), value)


def normal_random(mu, sd, rng=None, size=None):
    return mu + sd * rng.standard_normal(size)


def scalar_random(mu, sd, rng=None, size=None):
    return np.asarray(mu).item() + math.fabs(np.asarray(sd).item()) * rng.standard_normal()


def sizeless_random(mu, sd, rng=None, size=None):
    return mu + sd * rng.standard_normal()


def wide_random(mu, sd, rng=None, size=None):
    return mu + 1.3 * sd * rng.standard_normal(size)


def custom(*parameters, logp=normal_logp, random=normal_random, name="v", **options):
    return pm.CustomDist(name, *parameters, logp=logp, random=random, **options)


@pytest.mark.parametrize("random", [normal_random, scalar_random, sizeless_random])
def test_a_custom_prior_is_drawn_anew_for_each_particle(random):
    points = first_points(lambda: custom(pm.Normal("mu"), 2.0, random=random))
    assert stats.kstest(points[:, 1] - points[:, 0], stats.norm(0, 2).cdf).pvalue > 0.001


@pytest.mark.parametrize("random", [normal_random, scalar_random, sizeless_random])
def test_a_custom_outcome_is_simulated_anew_for_each_particle(random):
    def likelihood(model, x):
        return pm.CustomDist.dist(model["b"] * x, 1.0, logp=normal_logp, random=random)

    with pm.Model() as model:
        pm.Normal("b")
    plan = planner(model, {"x": [1.5]}, likelihood=likelihood, draws=500).ask()
    assert_scores(plan, 0.5 * np.log1p(1.5**2))


def test_a_custom_outcome_that_contradicts_its_density_warns():
    with pm.Model() as model:
        mean = pm.Normal("b") * pm.Data("x", NONE)
        custom(mean, 1.0, name="y", random=wide_random, observed=NONE)
    with pytest.warns(ip.InfoplanWarning, match="'y' do not follow its log density"):
        planner(model, {"x": [1.0, 2.0]}, draws=50)


RIGHT = {
    "no parameters": lambda: custom(
        logp=lambda x: -(x**2) / 2, random=lambda rng=None, size=None: rng.standard_normal(size)
    ),
    "multivariate": lambda: custom(
        pm.Normal("mu", shape=2),
        logp=lambda x, mu: normal_logp(x, mu, 1).sum(-1),
        random=lambda mu, rng=None, size=None: rng.multivariate_normal(mu, np.eye(2), size),
        signature="(n)->(n)",
    ),
    "vague parents": lambda: custom(pm.Normal("mu", 0, 1000), pm.Gamma("sd", 0.001, 0.001)),
    "funnel": lambda: pm.ZeroSumNormal("v", pm.HalfCauchy("sd", 100), shape=4),
    "heavy tails": lambda: pm.MvStudentT("v", nu=1, mu=np.zeros(2), scale=np.eye(2) + 1),
    "modes": lambda: pm.NormalMixture("v", [0.3, 0.7], [-50, 50], [1, 0.01]),
    "counts": lambda: pm.ZeroInflatedPoisson("v", 0.5, pm.Exponential("rate", 0.1)),
    "underflow": lambda: pm.Weibull("v", 0.005, 1),
    "rounding": lambda: pm.LogitNormal("v", 0, 50),
}
WRONG = {
    "CAR": lambda: pm.CAR("v", np.zeros(5), CHAIN, 0.5, 2.0),
    "scale": lambda: custom(0.0, 2.0, random=wide_random),
    "tails": lambda: custom(0.0, 1.0, logp=lambda x, *_: pm.logp(pm.StudentT.dist(3), x)),
    "support": lambda: custom(0.0, 1.0, logp=lambda x, *_: pm.logp(pm.HalfNormal.dist(), x)),
    "shared noise": lambda: custom(0.0, 1.0, random=sizeless_random, shape=3),
    "normaliser": lambda: custom(0.0, pm.LogNormal("sd"), logp=lambda x, _, s: -((x / s) ** 2) / 2),
    "no random": lambda: custom(0.0, 1.0, random=None),
    "invalid parent": lambda: pm.HalfCauchy("v", pm.Normal("scale", 1)),
    "bounds": lambda: pm.Uniform(
        "v", default_transform=pm.distributions.transforms.Interval(0, 0.5)
    ),
}


@pytest.mark.parametrize("name", [*RIGHT, *WRONG])
def test_forward_draws_are_used_only_if_they_follow_the_density(name):
    assert (first_points((RIGHT | WRONG)[name]) is not None) == (name in RIGHT)


def test_standard_families_would_pass_the_check(monkeypatch):
    families = [
        lambda: pm.StudentT("v", nu=3, mu=pm.Cauchy("a", 1, 2), sigma=pm.HalfStudentT("b", 4, 2)),
        lambda: pm.TruncatedNormal("v", pm.Laplace("a", 1, 2), pm.HalfCauchy("b", 2), lower=1),
        lambda: pm.Binomial("v", pm.DiscreteUniform("a", 3, 9), pm.Beta("b", 2, 3)),
        lambda: pm.NegativeBinomial("v", pm.InverseGamma("a", 3, 9), pm.Pareto("b", 3, 2)),
        lambda: pm.Gumbel("v", pm.Logistic("a", 1, 2), pm.Triangular("b", 1, 4, 2)),
        lambda: pm.Categorical("v", pm.Dirichlet("a", [0.5, 1, 3])),
    ]
    monkeypatch.setattr(prior, "is_standard", lambda rv: False)
    assert all(first_points(build) is not None for build in families)


def test_the_sampler_starts_a_prior_whose_forward_draws_are_wrong(monkeypatch):
    exact = np.random.default_rng(0).normal(0, 2, 4000)
    monkeypatch.setattr(pm, "sample", lambda **_: fit(v=exact))
    with pm.Model() as model:
        pm.Normal("y", custom(0.0, 2.0, random=wide_random) * pm.Data("x", NONE), observed=NONE)
    np.testing.assert_array_equal(draws(planner(model, {"x": [1.0]}), "v"), exact)


def test_a_flat_density_is_refused_and_its_model_left_whole():
    """Like BART's, this operation's class is made at run time and holds the sampler's state."""
    trees = []
    attributes = {"name": "trees", "signature": "()->()", "dtype": "float64", "trees": trees}
    family = type("Trees", (RandomVariable,), {**attributes, "rng_fn": lambda *x: np.zeros(x[-1])})
    _logprob.register(family, lambda op, values, *_, **__: pt.zeros_like(values[0]))
    with pm.Model() as model:
        rv = pm.Normal.dist(0, shape=3).owner
        effect = family().make_node(*rv.inputs[:3]).outputs[1]
        model.register_rv(effect, "effect", initval=np.zeros(3))
        pm.Normal("y", effect[pm.Data("i", [0, 1])], observed=[0.5, 1.0])
    for source in (model, ip.compare_models({"a": model, "b": model})):
        with pytest.raises(ip.InfoplanError, match="'effect' has the same log density everywhere"):
            planner(source, {"i": [2]})
    assert family.trees is trees


def test_copying_a_model_leaves_its_custom_functions_their_state():
    noise = {"sd": 1.0}

    def random(mu, _, rng=None, size=None):
        return mu + noise["sd"] * rng.standard_normal(size)

    with pm.Model() as model:
        v = custom(5.0, 1.0, random=random)
        pm.Normal("y", v * pm.Data("x", NONE), observed=NONE)
    planner(model, {"x": [1.0]}, draws=50).to_model()
    noise["sd"] = 0.0
    assert v.eval(mode="FAST_COMPILE") == 5.0


def test_rounding_noise_far_out_is_not_taken_for_a_mode():
    """At a concentration of 1e19, the differences of log Gamma functions are off by thousands."""
    rng = np.random.default_rng(0)
    counts = rng.multinomial(50, rng.dirichlet([3, 1.5, 0.7, 0.4, 0.1], 10))
    with pm.Model() as model:
        shares = pm.Dirichlet("shares", np.ones(5)) * pm.LogNormal("size", 1, 1)
        pm.DirichletMultinomial("y", 50, shares, observed=counts)
    start = fit(shares=rng.dirichlet(counts.sum(axis=0) / 5 + 1, 400), size=rng.gamma(12, 0.5, 400))
    study = planner(model, ip.Rows("y", again=True), idata=start, draws=100)
    belief = study_of(study).belief
    [space] = belief.problem.spaces(())
    for seed in range(3):
        centres = space.find_modes(belief.particles.flat, np.random.default_rng(seed)).centres
        assert np.exp(centres[belief.problem.log_prior(centres).argmax(), -1]) < 100
    assert draws(study, "size").max() < 100
