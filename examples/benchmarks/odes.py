"""CPU seconds for a model that solves an ODE by `scan`, and its error against SciPy's solver.

python -m examples.benchmarks.odes
"""

import argparse
import os
import time

import numpy as np

import pymc_infoplan as ip
from tests.model.graph import odes

SAMPLES = 10


def timed(function, *arguments, **options):
    """Return the CPU seconds of a call, those of any C compiler included, and its result."""

    def clock():
        return time.process_time() + sum(os.times()[2:4])

    started = clock()
    result = function(*arguments, **options)
    return clock() - started, result


def study(spelling, steps):
    places = np.linspace(steps / 24 - 1, steps - 1, 24).astype(int)
    model, actions, hours, doses = odes.elimination(spelling, steps, places)
    wrapping, planner = timed(ip.Planner, model, actions, random_seed=0, progressbar=False)
    first, plan = timed(planner.ask)

    latents = [planner.posterior(name).to_numpy().ravel() for name in odes.PRIOR]
    exact = [odes.solution(t, *latents, dose) for t, dose in zip(hours, doses, strict=True)]
    error = np.abs(planner.predict(actions).to_numpy().reshape(-1, 24).T - exact).max()

    tells, asks, rng = [], [], np.random.default_rng(0)
    for _ in range(SAMPLES):
        i = plan.scores["utility"].argmax()
        [level] = odes.solution(hours[i], np.array([0.7]), np.array([2.5]), doses[i])
        tells.append(timed(planner.tell, plan, rng.normal(level, odes.NOISE))[0])
        seconds, plan = timed(planner.ask)
        asks.append(seconds)
    return (
        f"wrapping {wrapping:.1f}, first ask {first:.1f}, slowest later ask {max(asks):.2f}, "
        f"tell {np.median(tells):.3f} in the median and {max(tells):.2f} at most; error {error:.0e}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=96)
    steps = parser.parse_args().steps
    for spelling in odes.SPELLINGS:
        print(f"{spelling.__name__}: {study(spelling, steps)}", flush=True)
