"""Random design problems, whose designs are scored exactly on a grid of one or two latents.

A curve has a latent `a` for its place or rate, and may have a latent `b` for the log of its height.
Nothing here uses the library, but `judged`.
"""

import time
import warnings
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

import pymc_infoplan as ip

MAX_GRID = 150_000
"""A problem whose posterior a grid this large could not resolve is given more noise."""

# Each curve lies between 0 and 1, and has a range of sharpness k. `m` is NumPy or PyTensor.
CURVES = {
    "steep": (lambda m, x, a, k: (1 + m.tanh(k * (x - 0.5 - 0.2 * a))) / 2, (5, 80)),
    "periodic": (lambda m, x, a, k: (1 + m.cos(k * a * x)) / 2, (10, 80)),
    "peaked": (lambda m, x, a, k: m.exp(-((k * (x - a)) ** 2)), (5, 50)),
    "decaying": (lambda m, x, a, k: m.exp(-k * x * m.exp(a)), (2, 10)),
    "saturating": (lambda m, x, a, k: k * x / (k * x + m.exp(a)), (3, 30)),
}
UNIFORM = ("periodic", "peaked")
"""These have a uniform `a` from 0 to 1. In the others it is standard Normal."""
OUTCOMES = ("normal", "binary", "count", "censored")
LIMIT = 0.25


def log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


@dataclass(frozen=True)
class DesignProblem:
    curve: str
    outcome: str
    latents: int
    sharpness: float
    noise: float
    candidates: int
    batch: int

    @classmethod
    def random(cls, seed):
        """Every 40 seeds in a row hold each combination of a curve, an outcome and latents."""
        rng, curve = np.random.default_rng(seed), list(CURVES)[seed % 5]
        problem = cls(
            curve,
            OUTCOMES[seed % 4],
            latents=1 + seed // 20 % 2,
            sharpness=log_uniform(rng, *CURVES[curve][1]),
            noise=log_uniform(rng, 0.05, 0.5),
            candidates=int(rng.integers(20, 100)),
            batch=round(log_uniform(rng, 2, 192)),
        )
        while np.prod(problem.grid_sizes()) > MAX_GRID:
            problem = replace(problem, noise=1.2 * problem.noise)
        return problem

    @property
    def x(self):
        return np.linspace(0.01, 1, self.candidates)

    def parameter(self, m, x, a, b):
        """The outcome's mean, or its log odds."""
        curve, height = CURVES[self.curve][0](m, x, a, self.sharpness), m.exp(0.3 * b)
        if self.outcome == "binary":
            return height * (2 * curve - 1) / self.noise / 2
        if self.outcome == "count":
            return (0.05 + height * curve) / self.noise**2 / 4
        return height * curve

    def model(self):
        empty = np.zeros(0)
        with pm.Model() as model:
            a = pm.Uniform("a", 0, 1) if self.curve in UNIFORM else pm.Normal("a")
            b = pm.Normal("b") if self.latents == 2 else 0.0
            value = self.parameter(pt, pm.Data("x", empty), a, b)
            if self.outcome == "binary":
                pm.Bernoulli("y", logit_p=value, observed=empty)
            elif self.outcome == "count":
                pm.Poisson("y", value, observed=empty)
            elif self.outcome == "normal":
                pm.Normal("y", value, self.noise, observed=empty)
            else:
                noisy = pm.Normal.dist(value, self.noise)
                pm.Censored("y", noisy, lower=LIMIT, upper=None, observed=empty)
        return model

    def truths(self, count, rng):
        """Stratified draws of a and b, each (count, 1)."""
        a, b = ((rng.permutation(count) + rng.random(count))[:, None] / count for _ in "ab")
        a = a if self.curve in UNIFORM else special.ndtri(a)
        return a, special.ndtri(b) * (self.latents - 1)

    def grid_sizes(self):
        """The nodes for a and b, at most a posterior sd apart under nearly any design."""

        def signal(a, b):  # on the scale on which its noise has an sd of one
            value = self.parameter(np, self.x, a, b)
            if self.outcome == "binary":
                return 2 * np.arcsin(np.sqrt(special.expit(value)))
            return 2 * np.sqrt(value) if self.outcome == "count" else value / self.noise

        (a, b), step = self.truths(500, np.random.default_rng(0)), 1e-6
        slopes = (signal(a + step, b) - signal(a, b), signal(a, b + step) - signal(a, b))
        most = (np.quantile(np.abs(x).max(axis=1), 0.9) / step * self.batch**0.5 for x in slopes)
        widths = 1 if self.curve in UNIFORM else 9, 9
        first, second = (int(width * x) for width, x in zip(widths, most, strict=True))
        return max(first, 400), max(second, 24) if self.latents == 2 else 1

    def grid(self):
        """The nodes of a and of b, each (G, 1), and their log prior masses (G,)."""
        a, b = (
            x.ravel() for x in np.meshgrid(*((np.arange(n) + 0.5) / n for n in self.grid_sizes()))
        )
        a, b = (a if self.curve in UNIFORM else 9 * a - 4.5), 9 * b - 4.5
        prior = special.log_softmax(-(b**2 + a**2 * (self.curve not in UNIFORM)) / 2)
        return a[:, None], b[:, None], prior


class Referee:
    """Scores designs by the mean divergence of the grid posterior from the prior."""

    def __init__(self, problem):
        self.problem, (a, b, prior) = problem, problem.grid()
        self.prior, value = prior.astype("f"), problem.parameter(np, problem.x, a, b)
        # The log likelihood is linear in these terms, for each candidate.
        if problem.outcome == "binary":
            terms = [value, -np.logaddexp(0, value)]
        elif problem.outcome == "count":
            terms = [np.log(value), -value]
        else:
            z = value / problem.noise
            terms = [z, -(z**2) / 2]
            if problem.outcome == "censored":
                terms.append(special.log_ndtr(LIMIT / problem.noise - z))
        self.terms = np.ascontiguousarray(np.transpose(terms, (2, 0, 1)), dtype="f")

    def information(self, places, studies):
        """The information of the candidates at these places, with its standard error."""
        problem, rng = self.problem, np.random.default_rng(0)
        places = np.sort(places)
        value = problem.parameter(np, problem.x[places], *problem.truths(studies, rng))
        if problem.outcome == "binary":
            statistics = [rng.random(value.shape) < special.expit(value), np.ones(value.shape)]
        elif problem.outcome == "count":
            statistics = [rng.poisson(value), np.ones(value.shape)]
        else:
            y = rng.normal(value, problem.noise)
            seen = y > (LIMIT if problem.outcome == "censored" else -np.inf)
            statistics = [seen * y / problem.noise, seen, ~seen][: self.terms.shape[1]]
        used, first = np.unique(places, return_index=True)
        sums = np.add.reduceat(np.stack(statistics, axis=2, dtype="f"), first, axis=1)
        terms, divergences = self.terms[used].reshape(-1, len(self.prior)), []
        for some in np.array_split(sums.reshape(studies, -1), -(-studies // 32)):
            logp = some @ terms
            logp -= logp.max(axis=1, keepdims=True)
            weights = np.exp(np.maximum(logp + self.prior, -60))
            total = weights.sum(axis=1)
            divergences.append(np.einsum("sg,sg->s", weights, logp) / total - np.log(total))
        divergences = np.concatenate(divergences)
        return float(divergences.mean()), float(divergences.std() / studies**0.5)

    def best_plain(self, studies):
        """The information of the better of even spacing and the best of 20 random designs."""
        count, batch, rng = self.problem.candidates, self.problem.batch, np.random.default_rng(1)
        even = np.linspace(0, count - 1, batch).round().astype(int)
        drawn = rng.integers(count, size=(20, batch))
        best = max(drawn, key=lambda places: self.information(places, studies // 8)[0])
        return max(self.information(places, studies)[0] for places in (even, best))


def judged(seed, studies=1000):
    """Plan one random problem with default settings, and compare the plan with exact figures."""
    problem = DesignProblem.random(seed)
    planner = ip.Planner(problem.model(), {"x": problem.x}, random_seed=seed, progressbar=False)
    started = time.process_time()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", ip.InfoplanWarning)
        plan = planner.ask(batch=problem.batch)
    seconds, referee = time.process_time() - started, Referee(problem)
    exact, exact_se = referee.information(plan.actions.index.to_numpy(), studies)
    plain = referee.best_plain(studies)
    return vars(problem) | {
        "seed": seed,
        "method": plan.method,
        "mi": plan.mi,
        "se": plan.se,
        "exact": exact,
        "exact_se": exact_se,
        "plain": plain,
        "good": exact > plain - 0.1,
        "honest": abs(plan.mi - exact) < 0.05 + 3 * plan.se,
        "warned": any(issubclass(x.category, ip.InfoplanWarning) for x in seen),
        "seconds": seconds,
    }
