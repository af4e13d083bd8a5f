"""Large boxes, blends and thin rules, each with a score that owes nothing to the library.

A problem has one input, x. Its `exact` utility is a closed form or a quadrature, and `best` is its
maximum: known, or found by SciPy from many starts.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import optimize, special, stats

import pymc_infoplan as ip

NONE = np.zeros(0)
NODES = np.linspace(-7, 7, 281)
WEIGHTS = special.softmax(-(NODES**2) / 2)


@dataclass
class Problem:
    model: pm.Model
    box: ip.Box
    exact: Callable[[np.ndarray], float]
    best: float
    options: dict[str, Any] = field(default_factory=dict)


def cube(size: int, low: float = -1) -> ip.Box:
    return ip.Box(x=(np.full(size, low), np.ones(size)))


def rule(allows: Callable[[np.ndarray], np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda candidates, planner: allows(np.stack(candidates["x"]))


def normal_gain(variance: Any) -> Any:
    return np.log1p(variance) / 2


def binary_gain(mean: float, sd: float) -> float:
    """The information in a yes or no whose log odds are Normal."""
    p = special.expit(mean + sd * NODES)
    entropies = special.entr([WEIGHTS @ p, 1 - WEIGHTS @ p]), special.entr([p, 1 - p]) @ WEIGHTS
    return float(np.sum(entropies[0] - entropies[1]))


def maximum(exact: Callable, starts: np.ndarray, bounds: tuple, **options: Any) -> float:
    limits = optimize.Bounds(*bounds)
    fits = [optimize.minimize(lambda x: -exact(x), x, bounds=limits, **options) for x in starts]
    return max(-fit.fun for fit in fits if fit.success)


def best_blend(exact: Callable, low: Any = 0, high: Any = 1, total: float = 1) -> float:
    starts = total * np.random.default_rng(0).dirichlet(np.full(12, 0.3), 300)
    whole = optimize.LinearConstraint(np.ones(12), total, total)
    return maximum(exact, starts, (low, high), constraints=whole, method="SLSQP", tol=1e-10)


def scaled_normal(size: int, gain: Callable) -> pm.Model:
    """y ~ Normal(a * gain(x), 1), with a standard Normal a."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") * gain(pm.Data("x", np.zeros((0, size)))), observed=NONE)
    return model


def linear(sd: np.ndarray) -> pm.Model:
    with pm.Model() as model:
        x = pm.Data("x", np.zeros((0, len(sd))))
        pm.Normal("y", x @ pm.Normal("b", 0, sd), observed=NONE)
    return model


def contrast(size: int = 100) -> Problem:
    """One latent; the best action is a corner."""
    w = np.random.default_rng(0).normal(size=size)
    w /= np.abs(w).sum()
    model = scaled_normal(size, lambda x: x @ w)
    return Problem(model, cube(size), lambda x: normal_gain((x @ w) ** 2), normal_gain(1))


def regression() -> Problem:
    """100 correlated coefficients; there are many local maxima, all at corners."""
    rng = np.random.default_rng(1)
    root = rng.normal(size=(100, 100)) * 0.9 ** np.arange(100) / 20
    covariance = root @ root.T + 1e-3 * np.eye(100)
    with pm.Model() as model:
        b = pm.MvNormal("b", np.zeros(100), covariance)
        pm.Normal("y", pm.Data("x", np.zeros((0, 100))) @ b, observed=NONE)
    best = 0.0
    for x in rng.choice([-1.0, 1], (2000, 100)):
        while (gains := np.diag(covariance) - x * (covariance @ x)).max() > 1e-12:
            x[gains.argmax()] *= -1
        best = max(best, normal_gain(x @ covariance @ x))
    return Problem(model, cube(100), lambda x: normal_gain(x @ covariance @ x), best)


def peak(size: int = 100) -> Problem:
    """A tilted inner peak, 30 times as wide one way as another, on ranges from 0.01 to 100."""
    rng = np.random.default_rng(2)
    high, centre = np.geomspace(0.01, 100, size), rng.uniform(0.1, 0.9, size)
    turn = np.linalg.qr(rng.normal(size=(size, size)))[0] * np.geomspace(1, 30, size) / size**0.5

    def gain(x: Any) -> Any:
        return 3 / (1 + (((x / high - centre) @ turn) ** 2).sum(axis=-1))

    box = ip.Box(x=(0 * high, high))
    return Problem(
        scaled_normal(size, gain), box, lambda x: normal_gain(gain(x) ** 2), np.log(10) / 2
    )


def logistic() -> Problem:
    """A yes or no, with 100 coefficients around a shared mean; the odds must stay near even."""
    rng = np.random.default_rng(3)
    known, loading = rng.normal(0.1, 0.3, 100), rng.normal(0, 0.03, 100)
    with pm.Model() as model:
        b = known + loading * pm.Normal("shared") + pm.Normal("own", 0, 0.05, shape=100)
        pm.Bernoulli("y", logit_p=2 + pm.Data("x", np.zeros((0, 100))) @ b, observed=NONE)

    def exact(x: np.ndarray) -> float:
        return binary_gain(2 + x @ known, np.sqrt((x @ loading) ** 2 + 0.05**2 * x @ x))

    return Problem(model, cube(100), exact, maximum(exact, rng.uniform(-1, 1, (20, 100)), (-1, 1)))


def counts() -> Problem:
    """A Poisson count, whose exposure saturates in each of 100 inputs, per unit of their price."""
    rng = np.random.default_rng(4)
    yields, prices = rng.lognormal(-2, 0.7, 100), rng.lognormal(-2, 0.7, 100)
    with pm.Model() as model:
        x = pm.Data("x", np.zeros((0, 100)))
        pm.Poisson("y", pm.Gamma("rate", 3, 3) * (0.1 + x / (0.3 + x) @ yields), observed=NONE)
    k = np.arange(400)

    def exact(x: np.ndarray) -> float:
        exposure = 0.1 + x / (0.3 + x) @ yields
        after = stats.gamma.entropy(3 + k) - np.log(3 + exposure)
        left = stats.nbinom.pmf(k, 3, 3 / (3 + exposure)) @ after
        return float(stats.gamma.entropy(3) - np.log(3) - left) / (2 + x @ prices)

    # At the best action, every input that is used yields the same at the margin for its price.
    path = np.clip(np.geomspace(0.01, 10, 2000)[:, None] * np.sqrt(yields / prices) - 0.3, 0, 1)
    cost = rule(lambda x: 2 + x @ prices)
    return Problem(model, cube(100, 0), exact, max(map(exact, path)), {"cost": cost})


def curve(size: int = 100, noise: float = 4) -> tuple[pm.Model, Callable]:
    """One run reads a quadratic at several places."""

    def exact(x: np.ndarray) -> float:
        design = np.polynomial.chebyshev.chebvander(x, 2) / noise
        return np.linalg.slogdet(np.eye(3) + design.T @ design)[1] / 2

    with pm.Model() as model:
        c, x = pm.Normal("c", shape=3), pm.Data("x", np.zeros((0, size)))
        pm.Normal("y", c[0] + c[1] * x + c[2] * (2 * x**2 - 1), noise, observed=np.zeros((0, size)))
    return model, exact


def readings() -> Problem:
    """An outcome of 100 numbers, whose information is simulated."""
    model, exact = curve()
    splits = [
        np.repeat([-1.0, 0, 1], [n, 100 - n - m, m])
        for n in range(51)
        for m in (n, n - 1)
        if m >= 0
    ]
    return Problem(model, cube(100), exact, max(map(exact, splits)))


def nuisance() -> Problem:
    """A target, whose score has no gradient; the nuisance must be cancelled."""
    rng = np.random.default_rng(5)
    w, v = rng.normal(0, 0.02, 100), rng.normal(0, 0.02, 100)
    v += w
    with pm.Model() as model:
        x = pm.Data("x", np.zeros((0, 100)))
        pm.Normal("y", pm.Normal("a") * (x @ w) + pm.Normal("b") * (x @ v), observed=NONE)

    def exact(x: np.ndarray) -> float:
        return normal_gain((x @ w) ** 2 / (1 + (x @ v) ** 2))

    best = max(exact(np.sign(w - share * v)) for share in np.linspace(0, 2, 4000))
    return Problem(model, cube(100), exact, best, {"target": "a"})


def heavy_tails() -> Problem:
    """Student-t noise, whose score has no gradient, and 100 waves with a maximum each."""
    phases = np.random.default_rng(6).uniform(0, 2 * np.pi, 100)
    with pm.Model() as model:
        gain = pt.cos(np.pi * pm.Data("x", np.zeros((0, 100))) + phases).sum(axis=1) / 100
        pm.StudentT("y", nu=4, mu=2 * pm.Normal("a") * gain, observed=NONE)
    y = np.linspace(-150, 150, 6001)

    def exact(x: np.ndarray) -> float:
        means = 2 * np.cos(np.pi * x + phases).mean() * NODES
        density = stats.t.pdf(y[:, None] - means, 4) @ WEIGHTS
        return float(special.entr(density).sum() * 0.05 - stats.t.entropy(4))

    return Problem(model, cube(100), exact, exact(-phases / np.pi))


def blend_linear() -> Problem:
    """Percentages with a floor and a cap for each part."""
    sd, low, high = np.geomspace(0.01, 0.04, 12), np.full(12, 1.0), np.linspace(60, 20, 12)

    def exact(x: np.ndarray) -> float:
        return normal_gain(np.sum((sd * x) ** 2))

    box = ip.Box(x=ip.Simplex(12, total=100, low=low, high=high))
    return Problem(linear(sd), box, exact, best_blend(exact, low, high, 100))


def blend_quadratic() -> Problem:
    """Scheffe's quadratic model, with 78 coefficients and a local maximum on many edges."""
    first, second = np.triu_indices(12, 1)
    sd = np.random.default_rng(7).lognormal(1.5, 0.4, 66)
    with pm.Model() as model:
        x = pm.Data("x", np.zeros((0, 12)))
        pairs = (x[:, first] * x[:, second]) @ pm.Normal("pairs", 0, sd)
        pm.Normal("y", x @ pm.Normal("pure", shape=12) + pairs, observed=NONE)

    def exact(x: np.ndarray) -> float:
        return normal_gain(x @ x + np.sum((sd * x[first] * x[second]) ** 2))

    return Problem(model, ip.Box(x=ip.Simplex(12)), exact, best_blend(exact))


def blend_peak() -> Problem:
    """A narrow peak, at a blend of all twelve parts."""
    centre = np.random.default_rng(8).dirichlet(np.full(12, 2.0))

    def gain(x: Any) -> Any:
        return 2 * np.exp(-((x - centre) ** 2 / centre).sum(axis=-1) * 4)

    model, box = scaled_normal(12, gain), ip.Box(x=ip.Simplex(12))
    return Problem(model, box, lambda x: normal_gain(gain(x) ** 2), np.log(5) / 2)


def blend_binary() -> Problem:
    """Does the blend set? The log odds are linear in the square roots of its parts."""
    rng = np.random.default_rng(9)
    mean, sd = rng.normal(-3, 4, 12), rng.lognormal(0.5, 0.4, 12)
    with pm.Model() as model:
        roots = pt.sqrt(pm.Data("x", np.zeros((0, 12))))
        pm.Bernoulli("y", logit_p=roots @ pm.Normal("b", mean, sd), observed=NONE)

    def exact(x: np.ndarray) -> float:
        x = np.maximum(x, 0)
        return binary_gain(np.sqrt(x) @ mean, np.sqrt(x @ sd**2))

    return Problem(model, ip.Box(x=ip.Simplex(12, high=0.5)), exact, best_blend(exact, 1e-9, 0.5))


def budget() -> Problem:
    """30 amounts that sum to at most one: 4e-33 of the Box. Each has diminishing returns."""
    w = np.random.default_rng(10).lognormal(0, 0.5, 30)
    w /= np.linalg.norm(w)
    model, allowed = scaled_normal(30, lambda x: x**0.5 @ w), rule(lambda x: x.sum(1) <= 1)
    options = {"allowed": allowed}
    return Problem(
        model, cube(30, 0), lambda x: normal_gain((x**0.5 @ w) ** 2), np.log(2) / 2, options
    )


def band() -> Problem:
    """12 amounts whose sum is within 0.001 of two."""
    sd = np.geomspace(0.3, 1.5, 12)
    options = {"allowed": rule(lambda x: np.abs(x.sum(axis=1) - 2) < 0.001)}
    best = normal_gain(np.sum(sd[-2:] ** 2))
    return Problem(linear(sd), cube(12, 0), lambda x: normal_gain(x**2 @ sd**2), best, options)


def ball() -> Problem:
    """A ball of radius 0.5 in 40 dimensions: 3e-33 of the Box."""
    w = np.random.default_rng(11).normal(size=40)
    w *= 2 / np.linalg.norm(w)
    options = {"allowed": rule(lambda x: (x**2).sum(axis=1) <= 0.25)}
    model = scaled_normal(40, lambda x: x @ w)
    return Problem(model, cube(40), lambda x: normal_gain((x @ w) ** 2), np.log(2) / 2, options)


def ordered() -> Problem:
    """Ten places in rising order, at least 0.1 apart: 7e-10 of the Box."""
    model, exact = curve(10, 2)
    apart = optimize.LinearConstraint(np.diff(np.eye(10), axis=0), 0.1)
    starts = np.sort(np.random.default_rng(12).uniform(-1, 1, (50, 10)), axis=1)
    best = maximum(exact, starts, (-1, 1), constraints=apart, method="SLSQP")
    options = {"allowed": rule(lambda x: (np.diff(x, axis=1) >= 0.1).all(axis=1))}
    return Problem(model, cube(10), exact, best, options)


LARGE = contrast, regression, peak, logistic, counts, readings, nuisance, heavy_tails
BLENDS = blend_linear, blend_quadratic, blend_peak, blend_binary
PROBLEMS: dict[str, Callable[[], Problem]] = {
    **{make.__name__: make for make in (*LARGE, *BLENDS, budget, band, ball, ordered)},
    "contrast_200": partial(contrast, 200),
    "peak_200": partial(peak, 200),
}
