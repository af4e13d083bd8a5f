"""The gallery's mixtures, curves and dynamics. Each function simulates data and gives a `Case`."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from models_reference import Case, Law, independent
from scipy import stats


def mixture_of_lines(rng: np.random.Generator) -> Case:
    """Two regression lines, mixed with Dirichlet weights"""
    xs = rng.uniform(0.5, 3, 20)
    ys = np.where(rng.random(20) < 0.6, 1.5, -0.5) * xs + rng.normal(0, 0.5, 20)
    with pm.Model(coords={"kind": ["falling", "rising"]}) as model:
        x = pm.Data("x", xs)
        w = pm.Dirichlet("w", np.full(2, 2.0), dims="kind")
        ordered = pm.distributions.transforms.ordered
        slope = pm.Normal("slope", 0, 2, dims="kind", transform=ordered, initval=[-1, 1])
        sigma = pm.HalfNormal("sigma")
        pm.NormalMixture("y", w=w, mu=x[:, None] * slope, sigma=sigma, observed=ys)

    def law(d, x):
        def draw(rng):
            slope = np.where(rng.random(len(d.w)) < d.w[:, 0], *d.slope.T)
            return {"y": rng.normal(slope * x, d.sigma)}

        parts = stats.norm(d.slope * x, d.sigma[:, None])
        return Law(draw, lambda y: np.logaddexp(*(np.log(d.w) + parts.logpdf(y)).T))

    return Case(model, {"x": [0, 1, 4, 10]}, law)


def change_point(rng: np.random.Generator) -> Case:
    """A Poisson rate that switches in a discrete year"""
    years = np.arange(1900, 1960, 6)
    with pm.Model() as model:
        year = pm.Data("year", years)
        switch = pm.DiscreteUniform("switch", lower=years.min(), upper=years.max())
        early, late = pm.Exponential("early", 0.2), pm.Exponential("late", 0.2)
        rate = pm.math.switch(switch >= year, early, late)
        pm.Poisson("y", rate, observed=rng.poisson(np.where(years < 1927, 8, 2)))

    def law(d, year):
        return independent(y=stats.poisson(np.where(d.switch >= year, d.early, d.late)))

    return Case(model, {"year": [1901, 1921, 1925, 1927, 1929, 1955]}, law)


def spline(rng: np.random.Generator) -> Case:
    """A piecewise linear curve, whose coefficients follow a random walk"""
    knots, days = np.linspace(0, 10, 8), rng.uniform(0, 7, 15)
    with pm.Model(coords={"knot": knots}) as model:
        day = pm.Data("day", days)
        basis = pt.maximum(0, 1 - pt.abs(day[:, None] - knots) / (knots[1] - knots[0]))
        step, sigma = pm.Gamma("step", 4, 6), pm.Gamma("sigma", 4, 12)
        w = pm.GaussianRandomWalk("w", sigma=step, init_dist=pm.Normal.dist(0, 2), dims="knot")
        ys = np.sin(days) + rng.normal(0, 0.3, 15)
        pm.Normal("y", basis @ w, sigma, observed=ys, shape=day.shape)

    def law(d, day):
        return independent(y=stats.norm([np.interp(day, knots, w) for w in d.w], d.sigma))

    return Case(model, {"day": [0, 2.5, 5, 8, 10]}, law)


def gaussian_process(rng: np.random.Generator) -> Case:
    """`gp.Marginal` with a Matérn kernel, whose rows are dependent"""
    xs = np.sort(rng.uniform(0, 6, 8))
    ys = np.sin(xs) + rng.normal(0, 0.2, 8)
    with pm.Model() as model:
        X = pm.Data("X", xs[:, None])
        ell, eta = pm.Gamma("ell", 4, 2), pm.HalfNormal("eta", 2)
        gp = pm.gp.Marginal(cov_func=eta**2 * pm.gp.cov.Matern52(1, ell))
        gp.marginal_likelihood("y", X=X, y=ys, sigma=pm.Gamma("sigma", 3, 10))

    def law(d, X):
        sites = np.r_[xs, X]
        r = np.sqrt(5) * np.abs(sites[:, None] - sites) / d.ell[:, None, None]
        K = d.eta[:, None, None] ** 2 * (1 + r + r**2 / 3) * np.exp(-r)
        K += (d.sigma[:, None, None] ** 2 + 1e-6) * np.eye(9)
        gain = np.linalg.solve(K[:, :8, :8], K[:, :8, 8:])[..., 0]
        variance = K[:, 8, 8] - (gain * K[:, 8, :8]).sum(axis=1)
        return independent(y=stats.norm(gain @ ys, np.sqrt(variance)))

    actions = {"X": np.array([[-1.0], [xs[3]], [3.0], [7.0], [15.0]])}
    return Case(model, actions, law, {"target": ["ell", "eta", "sigma"]})


def autoregression(rng: np.random.Generator) -> Case:
    """An observed `pm.AR` series; the action is a state to restart it from"""
    series = [0.0, 0.0]
    for shock in rng.normal(0, 0.5, 20):
        series.append(0.3 + 0.7 * series[-1] - 0.3 * series[-2] + shock)
    with pm.Model() as model:
        rho, sigma = pm.Normal("rho", 0, 1, shape=3), pm.HalfNormal("sigma")
        start = pm.Normal.dist(0, 1, shape=2)
        pm.AR("series", rho, sigma=sigma, constant=True, init_dist=start, observed=series)

    def next_value(m, last, before):
        return pm.Normal.dist(m["rho"][0] + m["rho"][1] * last + m["rho"][2] * before, m["sigma"])

    def law(d, last, before):
        return independent(y=stats.norm(d.rho @ [1, last, before], d.sigma))

    actions = {"last": [0.5, 3, 3, -3], "before": [0.5, 3, -3, 0]}
    return Case(model, actions, law, {"likelihood": next_value})


def epidemic(rng: np.random.Generator) -> Case:
    """An SIR model stepped by `scan`, and observed on chosen days"""

    def step(s, i, beta, gamma):
        return s - beta * s * i, i + beta * s * i - gamma * i

    def prevalence(beta, gamma, day):
        s, i = 0.99, 0.01
        for _ in range(day + 1):
            s, i = step(s, i, beta, gamma)
        return i

    days = [1, 3, 5]
    positives = rng.binomial(100, [prevalence(0.5, 0.15, day) for day in days])
    with pm.Model() as model:
        day = pm.Data("day", days)
        beta, gamma = pm.Beta("beta", 5, 5), pm.Beta("gamma", 3, 15)
        start = [pt.constant(0.99, dtype="float64"), pt.constant(0.01, dtype="float64")]
        _, infected = pytensor.scan(
            step, outputs_info=start, non_sequences=[beta, gamma], n_steps=30, return_updates=False
        )
        pm.Binomial("y", 100, infected[day], observed=positives)

    def law(d, day):
        return independent(y=stats.binom(100, prevalence(d.beta, d.gamma, day)))

    return Case(model, {"day": [0, 6, 12, 20, 29]}, law)


CASES = (mixture_of_lines, change_point, spline, gaussian_process, autoregression, epidemic)
