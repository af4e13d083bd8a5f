"""Large updates: each problem gives a model, its candidates, and the runs to tell at once."""

import numpy as np
import pandas as pd
import pymc as pm

import pymc_infoplan as ip
from examples.benchmarks import designs_problems as designs


def plate(rng):
    runs = designs.read_plate(designs.usual_plate("P1"), designs.plate_truth(rng), rng)
    return designs.plate_model(), designs.wells("P1"), runs


def curve(rng, rows=1500):
    """A four-parameter logistic curve. All doses differ, but a twentieth of them are 0."""
    with pm.Model() as model:
        dose = pm.Data("dose", np.zeros(0))
        bottom, top = pm.Normal("bottom", 0, 20), pm.Normal("top", 100, 20)
        power = pm.LogNormal("hill", 0, 0.5) * (pm.math.log(dose) - pm.Normal("log_ec50", 0, 2))
        mean = bottom + (top - bottom) / (1 + pm.math.exp(-power))
        pm.Normal("y", mean, pm.HalfNormal("sd", 10), observed=np.zeros(0))
    doses = 10 ** rng.uniform(-2, 2, rows) * (rng.random(rows) > 0.05)
    y = rng.normal(5 + 90 * doses**1.3 / (2**1.3 + doses**1.3), 6)
    return model, {"dose": [0, 0.1, 1, 10]}, pd.DataFrame({"dose": doses, "y": y})


def regression(rng, size=25, rows=200):
    """Correlated predictors, and priors a thousand times wider than the posterior."""
    with pm.Model() as model:
        mean = pm.Data("x", np.zeros((0, size))) @ pm.Normal("beta", 0, 100, shape=size)
        pm.Normal("y", mean, pm.HalfNormal("sd", 10), observed=np.zeros(0))
    x = rng.normal(size=(rows, size)) + rng.normal(size=(rows, 1))
    y = rng.normal(x @ rng.normal(size=size))
    return model, {"x": x[:20]}, pd.DataFrame({"x": list(x), "y": y})


def groups(rng, size=40, rows=400):
    """A centred hierarchy of logistic intercepts, with a common slope."""
    with pm.Model() as model:
        group, x = pm.Data("group", np.zeros(0, int)), pm.Data("x", np.zeros(0))
        level = pm.Normal("level", pm.Normal("mu", 0, 2), pm.HalfNormal("tau", 1), shape=size)
        pm.Bernoulli("y", logit_p=level[group] + pm.Normal("slope", 0, 2) * x, observed=np.zeros(0))
    which, x = rng.integers(size, size=rows), rng.normal(size=rows)
    y = rng.logistic(rng.normal(0.5, 0.8, size)[which] + x) > 0
    runs = pd.DataFrame({"group": which, "x": x, "y": y.astype(int)})
    return model, ip.grid(group=range(size), x=[-1, 1]), runs
