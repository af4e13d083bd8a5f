"""Run studies in a process of their own, and print what was compiled after each first plan.

A kernel that is read from Numba's cache counts, since on a new machine it would be compiled. So
does every function that PyTensor makes, in any mode.
"""

import json
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
from numba.core.dispatcher import Dispatcher

import pymc_infoplan as ip
from pymc_infoplan.inference.readiness import on_demand
from pymc_infoplan.planner import study_of
from tests.helpers import fit, line_model, planner
from tests.model.graph import odes

X = {"x": np.linspace(-2, 2, 9)}
NONE = np.zeros(0)


def binary(**options):
    with pm.Model() as model:
        logit = pm.Normal("a") + pm.Normal("b") * pm.Data("x", NONE)
        pm.Bernoulli("y", logit_p=logit, observed=NONE)
    return planner(model, X, draws=200, **options)


def network():
    genes = ip.GeneNetwork([*"ABC"], prior=ip.NetworkPrior(centre=0.0, scale=1.0))
    return planner(genes, genes.knockouts(), draws=200, resample_below=1)


def counts_in_a_hierarchy():
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mean"), pm.HalfNormal("spread"), shape=4)
        rate = pm.math.exp(effect[pm.Data("group", np.zeros(0, int))])
        pm.NegativeBinomial("y", mu=rate, alpha=5, observed=NONE)
    return planner(model, {"group": range(4)}, draws=200, target="mean")


def two_outcomes_from_a_fit():
    with pm.Model() as model:
        x, b = pm.Data("x", [1.0]), pm.Normal("b")
        pm.Normal("y", b * x, 1, observed=[0.0])
        pm.Laplace("z", x, pm.math.exp(0 * b), observed=[0.5])
    idata = fit(b=np.random.default_rng(0).normal(0, 0.5**0.5, 800))
    return planner(
        model,
        ip.grid(x=[1.0, 2.0], measure=["y", "z"]),
        draws=200,
        idata=idata,
        outcomes=["y", "z"],
        explore=0.5,
    )


def noisy_rows():
    with pm.Model() as model:
        x = pm.Data("x", NONE)
        pm.Poisson(
            "y",
            pm.math.exp(pm.Normal("b") * x / 2 + pm.Normal("own", 0, 0.3, shape=x.shape)),
            observed=NONE,
        )
    return planner(model, {"x": [1.0, 2.0]}, draws=100)


def process():
    with pm.Model() as model:
        kernel = pm.gp.cov.ExpQuad(1, pm.LogNormal("length", 0, 0.3))
        x = pm.Data("x", np.zeros((0, 1)))
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x, NONE, sigma=0.3)
    return planner(
        model, {"x": X["x"][:, None]}, draws=100, target=ip.Predictions(), resample_below=1
    )


def decision():
    with (model := line_model()):
        pm.Deterministic("gain", pm.math.stack([0, model["b"]]))
    return planner(model, X, draws=200, target=ip.Decision("gain"))


def looking_ahead():
    with pm.Model() as model:
        state, push = pm.Data("state", NONE), pm.Data("push", NONE)
        pm.Normal("moved", pm.Normal("b", 0.5, 0.3) * state + push, 0.2, observed=NONE)
    pushes = {"push": [-1.0, 1.0], "state": ip.Carry(1.0, "moved")}
    return planner(model, pushes, draws=200, horizon=3)


def rivals():
    models = {"exact": line_model(0.5), "rough": line_model(1.0)}
    return planner(ip.compare_models(models), X, draws=200)


STUDIES = {
    "binary": binary,
    "network": network,
    "box": lambda: planner(line_model(), ip.Box(x=(-2, 2)), draws=200),
    "hierarchy": counts_in_a_hierarchy,
    "two outcomes": two_outcomes_from_a_fit,
    "noisy rows": noisy_rows,
    "ode": lambda: planner(*odes.elimination(odes.labels, 8, np.arange(8))[:2], draws=200),
    "horizon": looking_ahead,
    "rivals": rivals,
    "decision": decision,
    "threshold": lambda: binary(target=ip.Predictions(threshold=0.7)),
    "predictions": lambda: planner(line_model(), X, draws=200, target=ip.Predictions()),
    "process": process,
}


def carry_on(study):
    """Take steps, one of them large. Return how often a chain was moved."""
    rng = np.random.default_rng(0)
    for _ in range(4):
        plan = study.ask()
        study.tell(plan, study_of(study).belief.sample_predictive(plan.action, rng).outcome)
    belief = study_of(study).belief
    truth, rows = belief.particles.flat[:1], []
    for _ in range(20):
        rows.append({**plan.action, **belief.outcome_at(truth, plan.action, rng).outcome})
    study.tell(pd.DataFrame(rows))
    plan = study.ask()
    if not study.carried:  # a state would wait for the outcome
        study.commit(plan)
        study.ask()
    return int(study.diagnostics["resampled"].sum())


def main():
    warnings.simplefilter("ignore")
    compiled, report = [], {}
    compile_kernel, make_function = Dispatcher.compile, pytensor.compile.Function.__init__

    def kernel(self, signature):
        known = len(self.overloads)
        result = compile_kernel(self, signature)
        compiled.extend([f"{self.__name__}{signature}"] * (len(self.overloads) - known))
        return result

    def function(*arguments, **options):
        compiled.append("a PyTensor function")
        make_function(*arguments, **options)

    with (
        mock.patch.object(Dispatcher, "compile", kernel),
        mock.patch.object(pytensor.compile.Function, "__init__", function),
    ):
        ip.plan_next_action(line_model(), X, draws=200, progressbar=False)
        report["one plan"] = [name.partition("(")[0] for name in compiled]
        for name, start in STUDIES.items():
            (study := start()).ask()
            compiled.clear()
            report[name] = {"moves": carry_on(study), "compiled": list(compiled)}
        with on_demand():
            (study := counts_in_a_hierarchy()).ask()
            compiled.clear()
            report["on demand"] = {"moves": carry_on(study), "compiled": list(compiled)}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
