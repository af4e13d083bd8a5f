"""Checks for a process of its own, in which NUMBA_DISABLE_JIT is set."""

import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special

import pymc_infoplan as ip
from pymc_infoplan.model.graph.tape import machine
from pymc_infoplan.model.graph.tape import tracing as tape
from tests.helpers import conjugate, draws, line_model, planner

SMALL = {"draws": 60, "chains": 2, "resample_below": 1}


def a_line():
    study = planner(line_model(), {"x": [0.0, 2.0]}, **SMALL)
    plan = study.ask()
    assert plan.action == {"x": 2.0}
    assert plan.mi == pytest.approx(0.5 * np.log(6), abs=0.25)
    study.tell(plan, 3.0)
    mean, _ = conjugate(np.eye(2), np.array([[1.0, 2.0]]), np.array([3.0]))
    assert [draws(study, name).mean() for name in "ab"] == pytest.approx(mean, abs=0.3)


def a_coin():
    with pm.Model() as model:
        logit = pm.Normal("b") * pm.Data("x", np.zeros(0))
        pm.Bernoulli("y", logit_p=logit, observed=np.zeros(0))
    scores = planner(model, {"x": [0.0, 1e4]}, **SMALL).ask().scores
    assert scores["mi"].tolist() == pytest.approx([0, np.log(2)], abs=0.05)


def a_network():
    genes = ip.GeneNetwork([*"ABC"], prior=ip.NetworkPrior(centre=0.0, scale=1.0))
    study = planner(genes, genes.knockouts(), **SMALL)
    plan = study.ask()
    study.tell(plan, {x: 0.5 for x in genes.genes if x != plan.action["knockout"]})
    assert np.isfinite(study.log_evidence)


def a_tape_beyond_the_range_of_floats():
    point = pt.vector(shape=(2,))
    program = tape.Tracer(pt.expm1(point[0]) + pt.gammaln(point[1]), point).program((), 1)
    points = np.array([[1e3, 1.0], [0.5, 0.0], [0.5, 2.5]])
    values, _ = machine.run(program, points, True)
    assert values == pytest.approx([np.inf, np.inf, np.expm1(0.5) + special.gammaln(2.5)])


if __name__ == "__main__":
    warnings.filterwarnings("error", category=RuntimeWarning, module="pymc_infoplan")
    a_line()
    a_coin()
    a_network()
    a_tape_beyond_the_range_of_floats()
