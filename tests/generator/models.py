"""Random everyday models with data and exact answers. A seed gives the same one every time.

Priors are from 1 to 10,000 times as wide as the posterior, light- or heavy-tailed, and centred up
to five of their scales from the truth. Standard deviations and rates are judged by their logs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special, stats

from tests.generator.exact import Exact, around_mode, linear_gaussian, over_box
from tests.generator.priors import Location, Scale

NONE = np.zeros(0)


@dataclass(frozen=True)
class Case:
    description: str
    model: pm.Model
    runs: pd.DataFrame
    judged: list[str]
    """Variables, in the order of the exact moments."""
    exact: Callable[[], Exact]


def _design(rng, rows, size):
    """Columns on awkward scales, some far from zero, after one of ones."""
    shifts = rng.choice([0, 0, 3, 30], size - 1)
    inputs = (rng.normal(size=(rows, size - 1)) + shifts) * 10 ** rng.uniform(-2, 2, size - 1)
    return np.column_stack([np.ones(rows), inputs])


def _coefficients(rng, truth, errors, ratio, heavy):
    """The first `heavy` have heavy tails."""
    return [
        Location.random(rng, *x, i < heavy)
        for i, x in enumerate(zip(truth, ratio * errors, strict=True))
    ]


def _predictor(priors):
    terms = [x.variable(f"b{i}") * pm.Data(f"x{i}", NONE) for i, x in enumerate(priors)]
    return sum(terms[1:], terms[0])


def _runs(x, y):
    return pd.DataFrame({**{f"x{i}": column for i, column in enumerate(x.T)}, "y": y})


def _names(priors):
    return "/".join(dict.fromkeys(x.family for x in priors))


def regression(rng, ratio):
    """A linear model of one to eight coefficients, with unknown noise."""
    size = int(rng.choice([1, 2, 2, 3, 5, 8]))
    x, noise = _design(rng, size + rng.integers(7, 30), size), 10 ** rng.uniform(-2, 2)
    errors = noise * np.sqrt(np.diag(np.linalg.inv(x.T @ x)))
    truth = errors * rng.normal(0, 10, size)
    y = x @ truth + rng.normal(0, noise, len(x))
    heavy = min(size, rng.integers(3))
    priors = _coefficients(rng, truth, errors, ratio, heavy)
    spread = Scale.random(rng, noise, ratio * noise / np.sqrt(2 * len(x)))
    with pm.Model() as model:
        mean = _predictor(priors)
        sigma = spread.variable("sigma")
        pm.Deterministic("log_sigma", pm.math.log(sigma))
        pm.Normal("y", mean, sigma, observed=NONE)

    def conditional(nodes):
        variances = np.tile([p.scale**2 for p in priors], (len(nodes), 1))
        variances[:, :heavy] = np.exp(2 * nodes[:, 1:])
        centres = np.array([p.centre for p in priors])
        logp, means, covariance = linear_gaussian(x, y, centres, variances, np.exp(nodes[:, 0]))
        logp += spread.logp(nodes[:, 0])
        logp += sum(p.mixing_logp(t) for p, t in zip(priors, nodes[:, 1:].T, strict=False))
        variances = np.pad(np.diagonal(covariance, axis1=1, axis2=2), ((0, 0), (0, 1)))
        return logp, np.column_stack([means, nodes[:, 0]]), variances

    centre = np.log([noise, *(p.scale for p in priors[:heavy])])
    return Case(
        f"regression of {size}, {_names(priors)}, {spread.family}",
        model,
        _runs(x, y),
        [*(f"b{i}" for i in range(size)), "log_sigma"],
        lambda: over_box(conditional, centre),
    )


def _generalised(rng, ratio, counts):
    size = int(rng.choice([1, 2, 2, 3]))
    x = _design(rng, rng.integers(10, 40) + (0 if counts else 10), size)
    standard = np.column_stack([x[:, 0], stats.zscore(x[:, 1:])])
    eta = standard @ np.append(rng.uniform(-1, 4 if counts else 1), rng.normal(0, 0.8, size - 1))
    truth, trials = np.linalg.lstsq(x, eta)[0], int(rng.choice([1, 1, 10]))
    chances = special.expit(eta)
    y = rng.poisson(np.exp(eta)) if counts else rng.binomial(trials, chances)
    weights = np.exp(eta) if counts else trials * chances * (1 - chances)
    covariance = np.linalg.inv(x.T * weights @ x)
    priors = _coefficients(rng, truth, np.sqrt(np.diag(covariance)), ratio, rng.integers(2) * size)
    with pm.Model() as model:
        if counts:
            pm.Poisson("y", pm.math.exp(_predictor(priors)), observed=NONE)
        elif trials > 1:
            pm.Binomial("y", trials, logit_p=_predictor(priors), observed=NONE)
        else:
            pm.Bernoulli("y", logit_p=_predictor(priors), observed=NONE)
    constant = -special.gammaln(y + 1) if counts else np.log(special.comb(trials, y))

    def logp(nodes):
        eta = nodes @ x.T
        cumulant = np.exp(np.minimum(eta, 300)) if counts else trials * np.logaddexp(0, eta)
        prior = sum(p.logp(column) for p, column in zip(priors, nodes.T, strict=True))
        return prior + eta @ y - cumulant.sum(axis=1) + constant.sum()

    return Case(
        f"{model['y'].owner.op.name} of {size}, {_names(priors)}",
        model,
        _runs(x, y),
        [f"b{i}" for i in range(size)],
        lambda: around_mode(logp, truth, np.linalg.cholesky(covariance)),
    )


def rate(rng, ratio):
    """Counts with exposures, and a Gamma prior on their rate."""
    exposure, truth = 10 ** rng.uniform(-1, 1, rng.integers(5, 30)), 10 ** rng.uniform(0, 3)
    y = rng.poisson(truth * exposure)
    sd = ratio * np.sqrt(truth / exposure.sum())
    mean = max(truth + rng.uniform(-5, 5) * sd, truth / 10, sd / 10)
    shape, inverse = (mean / sd) ** 2, mean / sd**2
    with pm.Model() as model:
        rate = pm.Gamma("rate", shape, inverse)
        pm.Deterministic("log_rate", pm.math.log(rate))
        pm.Poisson("y", rate * pm.Data("x0", NONE), observed=NONE)
    a, b = shape + y.sum(), inverse + exposure.sum()
    evidence = stats.poisson.logpmf(y, a / b * exposure).sum()
    evidence += stats.gamma.logpdf(a / b, shape, scale=1 / inverse)
    evidence -= stats.gamma.logpdf(a / b, a, scale=1 / b)
    exact = Exact(special.digamma([a]) - np.log(b), np.sqrt(special.polygamma(1, [a])), evidence)
    description = f"rate, Gamma of shape {shape:.2g}"
    return Case(description, model, _runs(exposure[:, None], y), ["log_rate"], lambda: exact)


def counts(rng, ratio):
    """A Poisson regression, or a single rate."""
    return rate(rng, ratio) if rng.random() < 0.25 else _generalised(rng, ratio, True)


def binary(rng, ratio):
    """A logistic regression."""
    return _generalised(rng, ratio, False)


def hierarchy(rng, ratio):
    """Normal means of five to twelve groups, centred or not, with known or unknown noise."""
    groups, each, centred = int(rng.integers(5, 13)), rng.integers(1, 5), rng.random() < 0.5
    noise, known = 10 ** rng.uniform(-2, 2), each == 1 or rng.random() < 0.3
    tau = noise * 10 ** rng.uniform(-1.5, 1)
    total = np.hypot(tau, noise / np.sqrt(each))
    group, level = rng.permutation(np.repeat(np.arange(groups), each)), rng.normal(0, 10 * total)
    y = rng.normal(level, tau, groups)[group] + rng.normal(0, noise, len(group))
    top = Location.random(rng, level, ratio * total / np.sqrt(groups), known and rng.random() < 0.5)
    between = Scale.random(rng, tau, ratio * total / np.sqrt(2 * groups))
    within = Scale.random(rng, noise, ratio * noise / np.sqrt(2 * len(y)))
    with pm.Model() as model:
        mu, spread = top.variable("mu"), between.variable("tau")
        if centred:
            effect = pm.Normal("effect", mu, spread, shape=groups)
        else:
            effect = pm.Deterministic("effect", mu + spread * pm.Normal("z", shape=groups))
        pm.Deterministic("log_tau", pm.math.log(spread))
        sigma = noise if known else within.variable("sigma")
        if not known:
            pm.Deterministic("log_sigma", pm.math.log(sigma))
        pm.Normal("y", effect[pm.Data("group", np.zeros(0, int))], sigma, observed=NONE)
    averages = np.bincount(group, y) / each
    squares, heavy = np.sum((y - averages[group]) ** 2), top.family != "Normal"

    def conditional(nodes):
        # The groups are balanced, so their averages are independent given mu.
        tau2 = np.exp(2 * nodes[:, 0])
        sigma2 = np.full(len(nodes), noise**2) if known else np.exp(2 * nodes[:, 1])
        prior = np.exp(2 * nodes[:, 1]) if heavy else np.full(len(nodes), top.scale**2)
        variance = tau2 + sigma2 / each
        logp, mean, spread = linear_gaussian(
            np.ones((groups, 1)), averages, np.array([top.centre]), prior[:, None], variance**0.5
        )
        logp -= 0.5 * (squares / sigma2 + (len(y) - groups) * np.log(2 * np.pi * sigma2))
        logp += between.logp(nodes[:, 0]) - 0.5 * groups * np.log(each)
        logp += top.mixing_logp(nodes[:, 1]) if heavy else 0 if known else within.logp(nodes[:, 1])
        kept, spread = (tau2 / variance)[:, None], spread[:, 0]
        effects = kept * sigma2[:, None] / each + (1 - kept) ** 2 * spread + np.zeros(groups)
        logs = nodes[:, : 1 if known else 2]
        means = np.hstack([mean, mean + kept * (averages - mean), logs])
        return logp, means, np.hstack([spread, effects, 0 * logs])

    centre = np.log([total, *([top.scale] if heavy else [] if known else [noise])])
    return Case(
        f"{'centred' if centred else 'non-centred'} hierarchy of {groups} x {each}, {top.family}, "
        f"{between.family}, {'known noise' if known else within.family}",
        model,
        pd.DataFrame({"group": group, "y": y}),
        ["mu", "effect", "log_tau", *([] if known else ["log_sigma"])],
        lambda: over_box(conditional, centre),
    )


KINDS = (regression, counts, binary, hierarchy)


def random_case(seed):
    """Return a case, and its ratio of prior width to posterior width."""
    rng = np.random.default_rng([20, seed])
    ratio = 10 ** rng.uniform(0, 4)
    return KINDS[seed % len(KINDS)](rng, ratio), ratio
