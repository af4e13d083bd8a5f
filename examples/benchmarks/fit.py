"""How often does check_fit flag a right model, and how often a wrong one?

python -m examples.benchmarks.fit [--studies 500] [case ...]
"""

import argparse
import warnings

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special

import pymc_infoplan as ip

QUIET = {"progressbar": False, "cores": 1, "draws": 250}
LEVELS = {"x": np.linspace(-2, 2, 21)}


def model_of(family):
    with pm.Model() as model:
        x = pm.Data("x", np.zeros(0))
        line = pm.Normal("a", 0, 2) + pm.Normal("b", 0, 2) * x
        if family == "normal":
            pm.Normal("y", line, pm.HalfNormal("sd", 2), observed=np.zeros(0))
        elif family == "binary":
            pm.Bernoulli("y", logit_p=line, observed=np.zeros(0))
        else:
            peak = 4 * pm.math.exp(-((x - pm.Normal("place")) ** 2)) + line / 8
            pm.Normal("y", peak, 0.5, observed=np.zeros(0))
    return model


def line(rng):
    a, b, sd = rng.normal(0, 2, 3)
    return lambda x: rng.normal(a + b * x, abs(sd))


def threshold(rng):
    return lambda x: int(rng.random() < special.expit(3 * (x - 0.3)))


def peak(rng):
    place = rng.normal()
    return lambda x: rng.normal(4 * np.exp(-((x - place) ** 2)), 0.5)


def curve(rng):
    return lambda x: rng.normal(x + x**2 / 2, 0.6)


def wave(rng):
    return lambda x: rng.normal(x + np.sin(2 * x), 0.5)


def fan(rng):
    return lambda x: rng.normal(x, np.exp(x / 2))


def bump(rng):
    return lambda x: int(rng.random() < special.expit(2 - 1.5 * x**2))


CASES = {  # the model, the truth, the runs, and whether they are planned
    "line": ("normal", line, 30, True),
    "threshold": ("binary", threshold, 40, True),
    "peak": ("peak", peak, 30, True),
    "curve": ("normal", curve, 30, False),
    "wave": ("normal", wave, 30, False),
    "fan": ("normal", fan, 60, False),
    "bump": ("binary", bump, 100, False),
}


def measure(name, studies):
    family, truth, runs, planned = CASES[name]
    start, rows = ip.Planner(model_of(family), LEVELS, random_seed=0, **QUIET), []
    for seed in range(studies):
        rng = np.random.default_rng(seed)
        planner, outcome = start.copy(random_seed=seed), truth(rng)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if planned:
                for _ in range(runs):
                    plan = planner.ask()
                    planner.tell(plan, outcome(plan.action["x"]))
            else:
                x = np.linspace(-2, 2, runs)
                planner.tell(pd.DataFrame({"x": x, "y": list(map(outcome, x))}))
        flags = planner.check_fit()["p_value"] < 0.05
        warned = any("contradict" in str(x.message) for x in caught)
        rows.append({**flags, "any": flags.any(), "warned": warned})
    print(name, pd.DataFrame(rows).mean().round(3).to_dict(), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--studies", type=int, default=500)
    arguments = parser.parse_args()
    for case in arguments.cases:
        measure(case, arguments.studies)
