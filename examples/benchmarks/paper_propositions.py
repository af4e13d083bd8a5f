"""Props. 1-4 of Zheng, Pacheco and Fisher (2018), and the default's error bars, by simulation.

In Props. 1-4, x ~ Normal(0, 1) and y ~ Normal(a x, 1), so that the information is
log(1 + a^2) / 2, the chi-square divergence is a^2, and the log ratio has variance a^2 / (1 + a^2).
They call the estimators on arrays, so that N and M can differ and runs are cheap.
"""

import numpy as np
import pymc as pm
from scipy import special, stats

import pymc_infoplan as ip
from pymc_infoplan.estimators.estimate import deviation
from pymc_infoplan.estimators.predictive.families import Normal

rng = np.random.default_rng(0)


def estimates(gain: float, n: int, m: int, repeats: int, robust: bool) -> np.ndarray:
    """Return independent estimates. The larger set pads the smaller with weightless particles."""
    size, estimator = max(n, m), ip.NestedEstimator(robust)
    weights = np.array([(np.arange(size) < count) / count for count in (n, m)])
    values = []
    for _ in range(repeats):
        family = Normal(
            {"y": ()}, 1, 2 * size, gain * rng.normal(size=(1, 1, 2 * size)), np.ones((1, 1, 1))
        )
        values.append(estimator.estimate(family, weights, int(rng.integers(2**62)), None).value[0])
    return np.array(values)


def bias(gain: float = 0.7) -> None:
    exact = np.log1p(gain**2) / 2
    for m in (5, 10, 20, 40):
        errors = estimates(gain, 100, m, 8000, robust=False) - exact
        print(
            f"Prop. 1, M = {m}: M x bias {m * errors.mean():.3f} ± {m * stats.sem(errors):.3f}; "
            f"the limit is {gain**2 / 2:.3f}"
        )


def normality(gain: float = 1.0) -> None:
    exact, variance = np.log1p(gain**2) / 2, gain**2 / (1 + gain**2)
    for n in (50, 400):
        z = (estimates(gain, n, n, 1000, robust=True) - exact) * np.sqrt(n / variance)
        print(
            f"Prop. 2, N = M = {n}: mean {z.mean():.2f}, sd {z.std():.2f}, "
            f"skew {stats.skew(z):.2f}, Shapiro-Wilk p {stats.shapiro(z).pvalue:.2g}"
        )


def deviations(gain: float = 1.0, n: int = 50) -> None:
    se = np.sqrt(np.array(gain**2 / (1 + gain**2) / n))
    for robust in (True, False):
        values = estimates(gain, n, n, 5000, robust)
        for epsilon in (0.01, 0.2):
            c = deviation(se, np.array(n), epsilon, robust)
            rate = np.mean(np.abs(values - values.mean()) > c)
            print(f"Prop. 3, robust={robust}, epsilon {epsilon}: c {c:.2f}, passed in {rate:.4f}")


def right_pick(n: int = 100) -> None:
    for second in (0.6, 0.8, 0.9):
        gains = np.array([1.0, second, 0.5, 0.3])
        table = np.array([estimates(gain, n, n, 1000, robust=True) for gain in gains])
        mi, sd = np.log1p(gains**2) / 2, np.sqrt(gains**2 / (1 + gains**2) / n)
        first = mi[0] + sd[0] * stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
        predicted = stats.norm.cdf(first[:, None], mi[1:], sd[1:]).prod(axis=1).mean()
        found = np.mean(table.argmax(axis=0) == 0)
        print(f"Prop. 4, second gain {second}: predicted {predicted:.3f}, found {found:.3f}")


def coverage(repeats: int = 600) -> None:
    """Each planner gets new exact particles, and is scored before and after updates with moves."""
    with pm.Model() as model:
        x = pm.Data("x", np.zeros((0, 3)))
        pm.Normal("y", x @ pm.Normal("theta", shape=3), 1, observed=np.zeros(0))
    start = ip.Planner(model, {"x": np.eye(3)}, random_seed=0, progressbar=False)
    kinds = {"quadrature": (1, 1.0), "strata": (1, 25.0), "vector": (3, 1.0)}
    hits = {(kind, stage): [] for kind in kinds for stage in ("fresh", "after moves")}
    for seed in range(repeats):
        planner, covariance = start.copy(seed), np.eye(3)
        planner.refresh()
        for stage in ("fresh", "after moves"):
            if stage == "after moves":
                truth, designs = rng.normal(size=3), 2 * rng.normal(size=(4, 3))
                for design in designs:
                    planner.tell({"x": design}, design @ truth + rng.normal())
                covariance = np.linalg.inv(np.eye(3) + designs.T @ designs)
            for kind, (rows, scale) in kinds.items():
                white = scale * special.softmax(rng.normal(size=3)) ** 0.5 * np.eye(3)[:rows] * 1.7
                design = white @ np.linalg.inv(np.linalg.cholesky(covariance))
                plan = planner.ask({"x": design[None]})
                exact = np.linalg.slogdet(np.eye(rows) + white @ white.T)[1] / 2
                hits[kind, stage].append(abs(plan.mi - exact) < 1.96 * plan.se)
    for (kind, stage), found in hits.items():
        print(f"95% intervals, {kind}, {stage}: {np.mean(found):.1%} ± {stats.sem(found):.1%}")


if __name__ == "__main__":
    for check in (coverage, bias, normality, deviations, right_pick):
        check()
