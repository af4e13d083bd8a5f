"""A study of each kind of problem and action: (model, actions, options, experiment)."""

import functools

import numpy as np
import pandas as pd
import pymc as pm

import pymc_infoplan as ip
from tests.helpers import line_model, linear_model, planner

LABELS = ["=A1", "007", "<b>$x$</b>", "SEPT2", "'quoted", "plain, µ"]
X = {"x": np.linspace(-1, 1, 7)}


def arms_model():
    with pm.Model(coords={"arms": LABELS}) as model:
        arm = pm.Data("arm", np.zeros(0, dtype=int))
        effect = pm.Normal("effect", dims="arms")
        pm.Normal("y", effect[arm], 1, observed=np.zeros(0))
    return model


def plates_model(plates=("P1", "P2"), centred=False):
    """A line whose intercept varies between plates, with known scales."""
    with pm.Model(coords={"plates": plates}) as model:
        plate, x = pm.Data("plate", np.zeros(0, dtype=int)), pm.Data("x", np.zeros(0))
        typical = pm.Normal("typical")
        if centred:
            effect = pm.Normal("effect", typical, 0.7, dims="plates")
        else:
            z = pm.Normal("z", dims="plates")
            effect = pm.Deterministic("effect", typical + 0.7 * z, dims="plates")
        pm.Normal("y", effect[plate] + pm.Normal("slope") * x, 0.5, observed=np.zeros(0))
    return model


def subjects_model():
    with pm.Model(coords={"subjects": [101, 102], "part": ["a", "b"]}) as model:
        who, x = pm.Data("who", np.zeros(0, dtype=int)), pm.Data("x", np.zeros(0))
        weight = pm.Data("weight", [0.7, 0.8], dims="subjects")
        own = pm.Normal("own", weight, pm.HalfNormal("spread"), dims=("part", "subjects"))
        pm.Normal("y", own[0, who] + own[1, who] * x, 1, observed=np.zeros(0))
    return model


def two_outcomes_model():
    with pm.Model() as model:
        x, a = pm.Data("x", np.zeros(0)), pm.Normal("a")
        pm.Normal("y", a * x, 1, observed=np.zeros(0))
        pm.Poisson("count", pm.math.exp(0.5 * a * x), observed=np.zeros(0))
    return model


def slope_model():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b") * pm.Data("x", np.zeros(0)), 1, observed=np.zeros(0))
    return model


def sites_model():
    with pm.Model(coords={"site": [(1, "a"), (1, "b"), (2, "a"), (2, "b"), (3, "a")]}) as model:
        pm.Normal("y", pm.Normal("a") * np.arange(1.0, 6.0), 1, dims="site")
    return model


def latent_model():
    with pm.Model() as model:
        pm.HalfNormal("rate", 2)
    return model


def counts(model, time):
    return pm.Poisson.dist(model["rate"] * time)


def network():
    return ip.GeneNetwork(["a", "b/c", "SEPT2"], prior=ip.NetworkPrior(centre=0, scale=1))


def levels(knockout):
    return {x: v for x, v in zip(network().genes, [0.3, -0.4, 0.6], strict=True) if x != knockout}


def growing(study):
    return {"x": np.linspace(-1, 1 + len(study.history), 5)}


def dearer_to_the_right(candidates, study):
    return 2 + candidates["x"].to_numpy()


def labelled_table():
    index = pd.MultiIndex.from_product([["u", "v"], [1, 2]], names=["plate", "well"])
    return pd.DataFrame({"x": [-1, 0, 1, 2]}, index=index)


KINDS = {
    "table": lambda: (
        line_model(),
        labelled_table(),
        {"cost": pd.Series([1, 2, 3, 4], labelled_table().index).iloc[::-1], "explore": 0.3},
        lambda x: 0.7 * x,
    ),
    "function": lambda: (line_model(), growing, {"cost": dearer_to_the_right}, lambda x: x / 3),
    "box": lambda: (
        linear_model(np.eye(2)),
        ip.Box(x=([-1, 0], [1, 2])),
        {"estimator": ip.PooledEstimator(outer=64)},
        lambda x: x.sum(),
    ),
    "schedule": lambda: (line_model(), {"x": [[0, 1], [-1, 1.5]]}, {}, lambda x: 0.5 * x),
    "labels": lambda: (arms_model(), {"arm": LABELS}, {"repeat": False}, lambda arm: 0.5),
    "measure": lambda: (
        two_outcomes_model(),
        ip.grid(x=[0.5, 1.5], measure=["y", "count"]),
        {"repeat": False},
        lambda x, measure: 1,
    ),
    "rows": lambda: (sites_model(), ip.Rows("y"), {}, lambda row: 1.0),
    "likelihood": lambda: (
        latent_model(),
        {"time": [1, 2]},
        {"likelihood": counts},
        lambda time: 3,
    ),
    "comparison": lambda: (
        ip.compare_models({"line": line_model(), "slope": slope_model()}, prior=[0.3, 0.7]),
        X,
        {},
        lambda x: 1 + x,
    ),
    "network": lambda: (network(), network().knockouts(), {}, levels),
}


def line():
    return line_model(), {"x": [-2 / 3, 1 / 3, 4 / 3]}, {"draws": 1000, "chains": 4}, None


@functools.cache
def _opened(kind):
    model, actions, options, experiment = (KINDS | {"line": line})[kind]()
    functions = {x: v for x, v in {**options, "actions": actions}.items() if callable(v)}
    study = planner(model, actions, **{"draws": 100, "chains": 2, "cores": 1, **options})
    return study, model, functions, experiment


def fresh(kind):
    """Return a planner that has been told nothing. Each kind is compiled once."""
    return _opened(kind)[0].copy()


def parts(kind):
    """Return the model, the functions that `load` needs, and an experiment."""
    return _opened(kind)[1:]


def assert_same(one, other):
    """Two planners hold the same runs and the same draws."""
    pd.testing.assert_frame_equal(one.history, other.history, check_exact=True)
    pd.testing.assert_frame_equal(one.pending, other.pending, check_exact=True)
    assert (one.log_evidence, one.spent) == (other.log_evidence, other.spent)
    assert one.to_arviz().posterior.equals(other.to_arviz().posterior)
