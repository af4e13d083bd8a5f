"""The sequences of docs/benchmarks/ahead.md that have an answer outside the library.

python -m examples.benchmarks.ahead linear cohort
"""

import argparse
import contextlib
import itertools
import warnings

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special

import pymc_infoplan as ip
from examples.benchmarks import designs_judges as judges
from examples.benchmarks import designs_problems as problems
from examples.benchmarks.designs import QUIET, mean


def _linear_problem(kind, rng):
    """Return rows, the options of a planner, every allowed sequence, and what each costs."""
    count, size, steps = int(rng.integers(8, 15)), int(rng.integers(3, 7)), int(rng.integers(3, 6))
    rows = rng.normal(size=(count, size)) * rng.lognormal(0, 0.5, (count, 1))
    if kind == "forward":
        sequences = np.array(list(itertools.combinations(range(count), steps)))
        return rows, {"ordered": "site"}, sequences, np.ones(len(sequences))
    towns = rng.integers(3, size=count)
    places = rng.uniform(0, 4, (3, 2))[towns] + rng.normal(0, 0.1, (count, 2))
    fares = np.linalg.norm(places[:, None] - places, axis=2) + rng.lognormal(0, 1, 3)[towns]

    def cost(candidates, planner):
        return fares[[0, *planner.history["site"], *planner.pending["site"]][-1]]

    sequences = np.array(list(itertools.product(range(count), repeat=steps)))
    legs = fares[np.c_[np.zeros(len(sequences), int), sequences[:, :-1]], sequences]
    return rows, {"cost": cost}, sequences, legs.sum(axis=1)


def linear(count=30):
    """Random linear models. The share of the best utility that each way gets."""
    shares = []
    for kind, seed in itertools.product(["forward", "travel"], range(count)):
        rows, options, sequences, costs = _linear_problem(kind, np.random.default_rng(seed))
        prior, steps = np.ones(rows.shape[1]), sequences.shape[1]
        best = np.max(judges.linear_information(rows[sequences], prior, len(prior)) / costs)
        with pm.Model() as model:
            x = pm.math.constant(rows)[pm.Data("site", np.zeros(0, int))]
            pm.Normal("y", x @ pm.Normal("beta", 0, prior), 0.5, observed=np.zeros(0))
        planner = ip.Planner(model, {"site": range(len(rows))}, **options, **QUIET)
        foreseen = planner.ask(horizon=steps).ahead
        ends = {"first plan": (foreseen["site"], foreseen["cost"].iloc[-1])}
        for policy, horizons in (("greedy", [1] * steps), ("loop", range(steps, 0, -1))):
            own = planner.copy()
            with contextlib.suppress(ip.NoActionLeft):
                for horizon in horizons:
                    own.tell(own.ask(horizon=horizon), 0.0)
            ends[policy] = own.history["site"], own.spent
        for policy, (sites, cost) in ends.items():
            found = judges.linear_information(rows[sites], prior, len(prior))
            shares.append((kind, seed, policy, found / (cost if "cost" in options else 1) / best))
    table = pd.DataFrame(shares, columns=["kind", "seed", "policy", "share"])
    table = table.pivot(index=["kind", "seed"], columns="policy", values="share")
    for label, part in (("All", table), ("Greedy under 80%", table[table["greedy"] < 0.8])):
        print(label, part.groupby("kind").agg(["size", "mean", "min"]).round(3), sep="\n")


def cohort(studies=24, samples=100_000):
    """Three samples from one new subject. Posteriors are judged by reweighting, in NumPy."""
    from examples.benchmarks.recorded import theophylline

    model = problems.cohort_model(problems.cohort_data(theophylline()), ["new"])
    hours = ip.grid(subject=["new"], dose=[problems.DOSE], hour=problems.HOURS)
    start = ip.Planner(model, hours, target="auc[new]", ordered="hour", horizon=3, **QUIET)
    print(start.ask(), flush=True)
    rng, fit = np.random.default_rng(0), start.to_arviz().posterior
    index = rng.integers(fit.sizes["chain"] * fit.sizes["draw"], size=samples)
    mu, omega, error = (np.concatenate(fit[x].values)[index] for x in ("mu", "omega", "error"))
    logs, grid = rng.normal(mu, omega), np.array(problems.HOURS, dtype=float)
    levels, auc, sds = judges.blood_levels(logs, grid), problems.DOSE / np.exp(logs[:, 1]), []
    for truth in range(studies):
        readings = np.maximum(rng.normal(levels[truth], error[truth] * levels[truth]), 1)
        designs = {"8, 12, 24": [8, 12, 24]}
        for name, horizons in (("ahead", [3, 2, 1]), ("greedy", [1, 1, 1])):
            planner, designs[name] = start.copy(truth), []
            for step, horizon in enumerate(horizons):
                if designs[name][-1:] == [grid[-1]]:
                    break
                plan = planner.ask(horizon=horizon)
                designs[name].append(plan.action["hour"])
                if step < 2:
                    planner.tell(plan, readings[grid == plan.action["hour"]][0])
        sds.append({})
        for name, times in designs.items():
            used = np.isin(grid, times)
            own = np.maximum(levels[:, used], 1e-9)
            logp = judges.censored_normal(readings[used], own, error[:, None] * own, 1)
            weights = special.softmax(logp.sum(axis=1))
            sds[-1][name] = np.sqrt(weights @ (auc - weights @ auc) ** 2)
        print(designs, flush=True)
    table = pd.DataFrame(sds)
    for name, column in table.items():
        print(f"{name}: sd {mean(column)}, less the first's {mean(column - table.iloc[:, 0])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["linear", "cohort"])
    warnings.simplefilter("ignore", ip.InfoplanWarning)  # greedy choice warns, as it should
    for part in parser.parse_args().parts:
        globals()[part]()
