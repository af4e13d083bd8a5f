"""A split plot of 24 runs beside a coordinate exchange, for docs/benchmarks/designs.md.

python -m examples.benchmarks.split_plot
"""

import argparse
import itertools
import time

import numpy as np
import pandas as pd
import pymc as pm

import pymc_infoplan as ip

FACTORS = ["heat", "a", "b", "c", "d"]
LEVELS = [-1.0, 0.0, 1.0]
PLOTS, SIZE, TERMS = 6, 4, 21
PAIRS = np.triu_indices(len(FACTORS))
RULES = {"batch": PLOTS * SIZE, "per": {"plot": SIZE}, "shared": {"heat": "plot"}}


def terms(x):
    return np.c_[np.ones(len(x)), x, x[:, PAIRS[0]] * x[:, PAIRS[1]]]


GRID = terms(np.array(list(itertools.product(LEVELS, repeat=len(FACTORS)))))
MOMENTS = GRID.T @ GRID / len(GRID)
PRIOR = np.eye(TERMS) / 100
WEIGHTS = np.linalg.inv(np.eye(PLOTS * SIZE) + np.kron(np.eye(PLOTS), np.ones((SIZE, SIZE))))


def quality(x, criterion):
    """The classical criterion for runs in the order of their plots. Ratios are efficiencies."""
    rows = terms(x)
    precision = PRIOR + rows.T @ WEIGHTS @ rows
    if criterion == "D":
        return np.exp(np.linalg.slogdet(precision)[1] / TERMS)
    return 1 / np.trace(np.linalg.solve(precision, MOMENTS))


def coordinate_exchange(criterion, rng, starts=20):
    coordinates = [(slice(plot * SIZE, (plot + 1) * SIZE), 0) for plot in range(PLOTS)]
    coordinates += itertools.product(range(PLOTS * SIZE), range(1, len(FACTORS)))
    best = 0
    for _ in range(starts):
        x = rng.choice(LEVELS, (PLOTS * SIZE, len(FACTORS)))
        x[:, 0] = x[::SIZE, 0].repeat(SIZE)
        before, value = 0, quality(x, criterion)
        while value > before:
            before = value
            for place, level in itertools.product(coordinates, LEVELS):
                if np.all(x[place] == level):
                    continue
                trial = x.copy()
                trial[place] = level
                if (new := quality(trial, criterion)) > value * (1 + 1e-9):
                    x, value = trial, new
        best = max(best, value)
    return best


def model():
    with pm.Model(coords={"plots": range(PLOTS)}) as surface:
        x = pm.math.stack([pm.Data(name, np.zeros(0)) for name in FACTORS], axis=1)
        plot = pm.Data("plot", np.zeros(0, int))
        beta = pm.Normal("beta", 0, 10, shape=TERMS)
        pm.Deterministic("surface", GRID @ beta)
        mean = beta[0] + x @ beta[1:6] + (x[:, PAIRS[0]] * x[:, PAIRS[1]]) @ beta[6:]
        pm.Normal("y", mean + pm.Normal("u", dims="plots")[plot], 1, observed=np.zeros(0))
    return surface


def timed(function, *arguments, **options):
    started = time.process_time()
    return function(*arguments, **options), time.process_time() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    factors = dict.fromkeys(FACTORS, LEVELS)
    table = ip.grid(plot=range(PLOTS), **factors)
    box = ip.Box(plot=list(range(PLOTS)), **dict.fromkeys(FACTORS, (-1, 1)))
    jobs = {
        "D": ("D", table, "beta"),
        "D in a Box": ("D", box, "beta"),
        "D in a Box of lists": ("D", ip.Box(plot=list(range(PLOTS)), **factors), "beta"),
        "I": ("I", table, ip.Variance("surface")),
        "I, by Predictions": ("I", table, ip.Variance(ip.Predictions(ip.grid(**factors)))),
    }
    planner = ip.Planner(model(), table, random_seed=0, progressbar=False, cores=1)
    planner.ask(target="beta", batch=2)  # compiles
    rows = []
    for seed in range(parser.parse_args().seeds):
        peers = {x: timed(coordinate_exchange, x, np.random.default_rng(seed)) for x in "DI"}
        for name, (criterion, actions, target) in jobs.items():
            plan, seconds = timed(planner.copy(seed).ask, actions, target=target, **RULES)
            own = quality(plan.actions.sort_values("plot")[FACTORS].to_numpy(), criterion)
            peer, peer_seconds = peers[criterion]
            rows.append((name, own / peer, seconds, peer_seconds))
    results = pd.DataFrame(rows, columns=["design", "efficiency", "seconds", "peer's seconds"])
    print(results.groupby("design").agg(["mean", "min"]).round(3).to_string())
