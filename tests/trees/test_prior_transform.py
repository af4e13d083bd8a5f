"""The map from the unit cube to a prior, against SciPy and closed forms."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.graph import Op
from scipy import special, stats

import pymc_infoplan as ip
from pymc_infoplan.trees.prior.transform import PriorTransform


def mapped(model, points=None, count=20_000):
    cube = PriorTransform(model)
    if points is None:
        points = np.random.default_rng(0).random((count, len(cube.axes)))
    return {name: x.values[0] for name, x in cube.posterior(points[None]).data_vars.items()}


SCALARS = [
    (pm.Normal, (1, 2), stats.norm(1, 2)),
    (pm.HalfNormal, (2,), stats.halfnorm(0, 2)),
    (pm.Uniform, (-1, 3), stats.uniform(-1, 4)),
    (pm.Beta, (2, 5), stats.beta(2, 5)),
    (pm.Gamma, (2, 5), stats.gamma(2, scale=0.2)),
    (pm.InverseGamma, (3, 2), stats.invgamma(3, scale=2)),
    (pm.Exponential, (3,), stats.expon(scale=1 / 3)),
    (pm.LogNormal, (1, 0.5), stats.lognorm(0.5, scale=np.e)),
    (pm.StudentT, (4,), stats.t(4)),
    (pm.HalfStudentT, (1,), stats.halfcauchy()),
    (pm.HalfCauchy, (2,), stats.halfcauchy(0, 2)),
    (pm.Cauchy, (1, 2), stats.cauchy(1, 2)),
    (pm.Laplace, (1, 2), stats.laplace(1, 2)),
    (pm.Logistic, (1, 2), stats.logistic(1, 2)),
    (pm.Gumbel, (1, 2), stats.gumbel_r(1, 2)),
    (pm.Moyal, (1, 2), stats.moyal(1, 2)),
    (pm.Pareto, (3, 2), stats.pareto(3, scale=2)),
    (pm.Weibull, (3, 2), stats.weibull_min(3, scale=2)),
    (pm.Triangular, (0, 4, 1), stats.triang(0.25, 0, 4)),
    (pm.Wald, (2, 3), stats.invgauss(2 / 3, scale=3)),
    (pm.Bernoulli, (0.3,), stats.bernoulli(0.3)),
    (pm.Binomial, (12, 0.3), stats.binom(12, 0.3)),
    (pm.BetaBinomial, (2, 3, 9), stats.betabinom(9, 2, 3)),
    (pm.HyperGeometric, (20, 7, 5), stats.hypergeom(20, 7, 5)),
    (pm.Poisson, (40,), stats.poisson(40)),
    (pm.NegativeBinomial, (6, 2), stats.nbinom(2, 0.25)),
    (pm.Geometric, (0.2,), stats.geom(0.2)),
    (pm.DiscreteUniform, (-3, 4), stats.randint(-3, 5)),
    (pm.Categorical, ([0.2, 0, 0.8],), stats.rv_discrete(values=([0, 2], [0.2, 0.8]))),
]


@pytest.mark.parametrize(("family", "parameters", "reference"), SCALARS)
def test_scalar_priors_follow_their_quantiles(family, parameters, reference):
    with pm.Model() as model:
        family("x", *parameters, shape=2)
    points = np.random.default_rng(0).random((100, 2))
    np.testing.assert_allclose(mapped(model, points)["x"], reference.ppf(points), rtol=1e-6)


def test_truncated_and_censored_priors():
    with pm.Model() as model:
        pm.TruncatedNormal("far", 0, 1, lower=12)
        pm.Truncated("gamma", pm.Gamma.dist(2, 1), lower=1, upper=3)
        pm.Truncated("count", pm.Poisson.dist(2), lower=1)
        pm.Censored("clipped", pm.Normal.dist(), lower=0, upper=None)
    u = np.random.default_rng(0).random((100, 4))
    x = mapped(model, u)
    low, high = stats.gamma(2).cdf([1, 3])
    np.testing.assert_allclose(x["far"], stats.truncnorm.ppf(u[:, 0], 12, np.inf))
    np.testing.assert_allclose(x["gamma"], stats.gamma(2).ppf(low + u[:, 1] * (high - low)))
    np.testing.assert_equal(x["count"], stats.poisson(2).ppf(1 - (1 - u[:, 2]) * -np.expm1(-2)))
    np.testing.assert_allclose(x["clipped"], np.maximum(special.ndtri(u[:, 3]), 0))


def test_a_hierarchy_is_mapped_parent_first():
    with pm.Model(coords={"site": ["north", "south"]}) as model:
        tau = pm.HalfNormal("tau", pm.Data("scale", 2.0))
        seen = pm.Normal("seen", 0, tau, observed=3.0)
        theta = pm.Normal("theta", seen, tau, dims="site")
        pm.Poisson("count", pm.math.exp(theta[0] / 4))
    u = np.random.default_rng(0).random((100, 4))
    x, cube = mapped(model, u), PriorTransform(model)
    tau = stats.halfnorm.ppf(u[:, 0], 0, 2)
    np.testing.assert_allclose(x["theta"], 3 + tau[:, None] * special.ndtri(u[:, 1:3]))
    np.testing.assert_equal(x["count"], stats.poisson.ppf(u[:, 3], np.exp(x["theta"][:, 0] / 4)))
    np.testing.assert_allclose(cube.log_likelihood(u), stats.norm.logpdf(3, 0, tau))
    assert cube.axes == ["tau", "theta[north]", "theta[south]", "count"]
    assert cube.direct.tolist() == [True, False, False, False]


def test_vector_priors_have_their_moments():
    a, cov = np.array([[0.5, 2, 3], [4, 1, 1]]), np.array([[2, -0.9], [-0.9, 1]])
    with pm.Model() as model:
        w = pm.Dirichlet("w", a)
        pm.Categorical("k", w[0])
        pm.MvNormal("v", [1, -1], cov, shape=(3, 2))
        pm.Multinomial("m", 10, [0.2, 0.5, 0.3])
        pm.ZeroSumNormal("z", shape=3)
        pm.GaussianRandomWalk("walk", init_dist=pm.Normal.dist(), steps=2)
        pm.NormalMixture("mix", [0.3, 0.7], [-10, 10], 1)
    x = mapped(model)
    mean = a / a.sum(1, keepdims=True)
    np.testing.assert_allclose(x["w"].sum(-1), 1)
    np.testing.assert_allclose(x["w"].mean(0), mean, atol=0.005)
    np.testing.assert_allclose(
        x["w"].var(0), mean * (1 - mean) / (a.sum(1)[:, None] + 1), rtol=0.06
    )
    np.testing.assert_allclose(np.bincount(x["k"]) / 20_000, mean[0], atol=0.012)
    np.testing.assert_allclose(np.cov(x["v"].reshape(-1, 6).T), np.kron(np.eye(3), cov), atol=0.06)
    np.testing.assert_allclose(x["v"].mean((0, 1)), [1, -1], atol=0.02)
    np.testing.assert_allclose(
        np.cov(x["m"].T), stats.multinomial.cov(10, [0.2, 0.5, 0.3]), atol=0.08
    )
    np.testing.assert_allclose(np.cov(x["z"].T), np.eye(3) - 1 / 3, atol=0.03)
    np.testing.assert_allclose(x["walk"].var(0), [1, 2, 3], rtol=0.04)
    assert (x["mix"] < 0).mean() == pytest.approx(0.3, abs=0.012)


def test_the_likelihood_is_observations_and_potentials_on_the_natural_scale():
    with pm.Model() as model:
        rate = pm.Exponential("rate", 1)
        pm.Poisson("y", rate, observed=pm.Data("counts", [1, 4]))
        pm.Potential("tilt", -(rate**2) * np.ones(3))
    cube = PriorTransform(model)
    model.set_data("counts", [0, 0])
    u = np.linspace(0.1, 0.9, 5)[:, None]
    rate = stats.expon.ppf(u)
    expected = stats.poisson.logpmf([1, 4], rate).sum(1) - 3 * rate[:, 0] ** 2
    np.testing.assert_allclose(cube.log_likelihood(u), expected)


def test_a_black_box_is_called_point_by_point():
    class Score(Op):
        itypes, otypes = [pt.dvector], [pt.dscalar]

        def perform(self, node, inputs, outputs):
            outputs[0][0] = np.array(-np.abs(inputs[0]).sum())

    with pm.Model() as model:
        pm.Potential("score", Score()(pm.Uniform("x", -1, 1, shape=2)))
    u = np.random.default_rng(0).random((20, 2))
    np.testing.assert_allclose(PriorTransform(model).log_likelihood(u), -np.abs(2 * u - 1).sum(1))


def test_points_that_the_density_excludes_have_no_likelihood():
    with pm.Model() as model:
        pm.Normal("pair", shape=2, transform=pm.distributions.transforms.ordered)
        pm.Normal("child", 0, pm.Normal("scale"))
    u = np.random.default_rng(0).random((200, 4))
    allowed = (u[:, 0] < u[:, 1]) & (u[:, 2] > 0.5)
    np.testing.assert_equal(PriorTransform(model).log_likelihood(u), np.where(allowed, 0, -np.inf))


@pytest.mark.parametrize(
    "declare",
    [
        lambda: pm.Flat("odd"),
        lambda: pm.HalfFlat("odd"),
        lambda: pm.VonMises("odd", 0, 1),
        lambda: pm.CustomDist("odd", logp=lambda value: -(value**2)),
        lambda: pm.CustomDist(
            "odd",
            logp=lambda value: pm.logp(pm.Normal.dist(), value),
            logcdf=lambda value: pm.logcdf(pm.Normal.dist(0, 2), value),
        ),
        lambda: pm.AR("odd", [0.5], init_dist=pm.Normal.dist(), steps=3),
        lambda: pm.Normal("odd", transform=pm.distributions.transforms.circular),
        lambda: pm.Normal("odd", shape=10**6),
        lambda: pm.Normal("odd", shape=(pm.Poisson("n", 3),)),
    ],
)
def test_a_prior_that_cannot_be_mapped_is_refused_by_name(declare):
    with pm.Model() as model:
        pm.Normal("fine")
        declare()
    with pytest.raises(ip.InfoplanError, match="'odd'"):
        PriorTransform(model)
