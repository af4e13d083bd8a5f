"""Time and peak memory as each size grows tenfold, and the Normal kernel against a bare exp."""

import time
import timeit
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm

import pymc_infoplan as ip
from pymc_infoplan.estimators.pairwise import gains
from pymc_infoplan.estimators.predictive.families import Normal


def regression(candidates: int = 100, rows: int = 1, **options) -> ip.Planner:
    with pm.Model() as model:
        x = pm.Data("x", np.zeros((0, 3)))
        pm.Normal("y", x @ pm.Normal("theta", shape=3), 1, observed=np.zeros(0))
    designs = np.random.default_rng(0).normal(size=(candidates, rows, 3)) / np.sqrt(rows)
    actions = {"x": designs[:, 0] if rows == 1 else designs}
    return ip.Planner(model, actions, random_seed=0, progressbar=False, **options)


def telling(runs: int) -> Callable[[], None]:
    """The costly kind of tell: one sharp enough to move every chain, after `runs` others."""
    planner, rng = regression(), np.random.default_rng(0)
    x = rng.normal(size=(runs, 3)) / np.sqrt(runs)
    planner.tell(pd.DataFrame({"x": list(x), "y": rng.normal(size=runs)}))
    expected = float(10 * planner.posterior("theta")[..., 0].mean())
    return lambda: planner.copy().tell({"x": [10, 0, 0]}, expected)


def asking(planner: ip.Planner) -> Callable[[], None]:
    def ask() -> None:
        planner._state.belief.predictions.clear()
        planner.ask()

    return ask


def measure(work: Callable[[], None]) -> str:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    started = time.perf_counter()
    work()
    return f"{time.perf_counter() - started:.3g} s, {peak / 1e6:.0f} MB"


def kernel(n: int = 4000, outcomes: int = 1000) -> None:
    rng = np.random.default_rng(0)
    family = Normal({"y": ()}, 1, n, rng.normal(size=(1, 1, n)), np.ones((1, 1, 1)))
    sources = np.arange(outcomes)
    pairs = family.pairs(family.simulate(sources, 0), slice(0, n))
    fused = partial(gains, pairs, np.full(n, 1 / n), np.zeros((1, outcomes)), sources[None], None)
    seconds = min(timeit.repeat(fused, number=1, repeat=20))
    print(f"fused Normal kernel: {seconds / n / outcomes * 1e9:.2f} ns a pair")
    for dtype in (np.float32, np.float64):
        values = -rng.random(n).astype(dtype)
        bare = partial(np.exp, values, out=np.empty_like(values))
        seconds = min(timeit.repeat(bare, number=outcomes, repeat=20))
        print(
            f"np.exp in {dtype.__name__}, in cache: {seconds / n / outcomes * 1e9:.2f} ns a value"
        )


def main() -> None:
    warnings.simplefilter("error", ip.InfoplanWarning)
    kernel()
    for name, size, make in [
        ("candidates, ask", 10_000, lambda size: asking(regression(size))),
        ("particles, ask", 4000, lambda size: asking(regression(draws=size // 4))),
        ("runs told, tell with moves", 100, telling),
        ("numbers in an outcome, ask", 8, lambda size: asking(regression(rows=size))),
    ]:
        print(
            f"| {size:,} {name} | {measure(make(size))} | {measure(make(10 * size))} |", flush=True
        )


if __name__ == "__main__":
    main()
