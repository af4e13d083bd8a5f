"""Large updates against a fit by `pm.sample`, and the evaluators of their densities.

python -m examples.benchmarks.updates tell plate curve
python -m examples.benchmarks.updates evaluators plate curve
"""

import argparse
import functools
import logging
import time
from unittest import mock

import numba
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.transform.optimization import freeze_dims_and_data
from pymc.pytensorf import join_nonshared_inputs, rewrite_pregrad

import pymc_infoplan as ip
from examples.benchmarks import updates_problems
from pymc_infoplan.model.graph import evaluate
from pymc_infoplan.model.graph.tape import tracing as tape
from pymc_infoplan.planner import study_of


def timed(function):
    started = time.perf_counter()
    result = function()
    return time.perf_counter() - started, result


def problem(name):
    return getattr(updates_problems, name)(np.random.default_rng(0))


def told(name, seed=0):
    """Return a new planner after all the runs, and the seconds of `tell`."""
    model, actions, runs = problem(name)
    planner = ip.Planner(model, actions, random_seed=seed, progressbar=False)
    return planner, timed(lambda: planner.tell(runs))[0]


def fit(model, **options):
    options |= {"chains": 4, "cores": 2, "random_seed": 0, "progressbar": False}
    return pm.sample(model=model, **options).posterior


def tell(name, seeds):
    planners, seconds = zip(*(told(name, seed) for seed in range(seeds)), strict=True)
    model = planners[0].to_model()
    if name == "curve":  # at a dose of 0 PyTensor's gradient is NaN, and every draw diverges
        empty, actions, runs = problem(name)
        floored = ip.Planner(empty, actions, progressbar=False)
        floored.tell(runs.assign(dose=runs["dose"].clip(lower=1e-30)))
        model = floored.to_model()
    posterior = fit(model, draws=2500, target_accept=0.95)  # this also fills PyTensor's cache
    sampling = timed(lambda: fit(model))[0]
    ratio = np.median(seconds) / sampling
    print(f"{name}: tell {np.round(seconds, 1)} s; fit {sampling:.1f} s")
    print(f"  ratio {ratio:.2f}; log evidence {np.round([x.log_evidence for x in planners], 2)}")
    for planner in planners:
        gaps, ratios = [], []
        for rv in model.free_RVs:
            ours, theirs = planner.posterior(rv.name), posterior[rv.name]
            sd = theirs.std(("chain", "draw"))
            gaps += [
                np.max(abs(ours.mean(("chain", "draw")) - theirs.mean(("chain", "draw"))) / sd)
            ]
            ratios += [np.max(abs(ours.std(("chain", "draw")) / sd - 1))]
        print(f"  means within {max(gaps):.2f} sd, sds within {max(ratios):.0%}", flush=True)


def looped(model, names):
    """PyTensor's Numba code for one particle, called for each from a compiled loop."""
    values = [model.rvs_to_values[model[name]] for name in names]
    [logp], point = join_nonshared_inputs(model.initial_point(), [model.datalogp], values)
    logp = rewrite_pregrad(logp)
    single = pm.compile([point], [logp, pt.grad(logp, point)], mode="NUMBA").vm.jit_fn

    @numba.njit
    def loop(points):
        values, gradients = np.empty(len(points)), np.empty(points.shape)
        for i in range(len(points)):
            value, gradients[i] = single(points[i])
            values[i] = value.item()
        return values, gradients

    return loop


def evaluators(name, particles=1000):
    planner, _ = told(name)
    belief = study_of(planner).belief
    points = belief.particles.flat[:particles].copy()
    frozen = freeze_dims_and_data(planner.to_model())

    def term():
        model, actions, _ = problem(name)
        fresh = study_of(ip.Planner(model, actions, draws=50, progressbar=False)).belief.problem
        return lambda: functools.partial(fresh.likelihood.term(belief.history, ()), gradient=True)

    def measure(label, build):
        setup, function = timed(build)
        first, (values, _) = timed(lambda: function(points))
        each = min(timed(lambda: function(points))[0] for _ in range(5))
        nanoseconds = 1e9 * each / particles / len(belief.history)
        print(
            f"{name}, {label}: ready in {setup + first - each:.1f} s, {nanoseconds:.1f} ns a row, "
            f"median value {np.median(values):.6g}",
            flush=True,
        )

    measure("tape", term())
    with mock.patch.object(tape.Tracer, "term", return_value=None):
        measure("NumPy", term())
        build, batched = term(), functools.partial(evaluate.compiled_function, mode="NUMBA")
        with mock.patch.object(evaluate, "for_particles", batched):
            measure("Numba, batched", build)
    measure("Numba, looped", lambda: looped(frozen, belief.problem.latents.columns))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["tell", "evaluators"])
    parser.add_argument("problems", nargs="+", choices=["plate", "curve", "regression", "groups"])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    for name in arguments.problems:
        tell(name, arguments.seeds) if arguments.what == "tell" else evaluators(name)
