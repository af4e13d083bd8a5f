"""How close does the search of a Box come to the best action, and what does a long table cost?

python examples/benchmarks/boxes.py search [--seeds 20] [--draws 1000] [problem ...]
python examples/benchmarks/boxes.py table 1000000
"""

import argparse
import logging
import resource
import time
import warnings

import numpy as np
import pymc as pm
from boxes_problems import PROBLEMS

import pymc_infoplan as ip

QUIET = {"progressbar": False, "cores": 1}


def search(name: str, seeds: int, draws: int) -> None:
    """Print the exact utility of the chosen action as a share of the best. Seeds share nothing."""
    problem, shares, seconds, warned = PROBLEMS[name](), [], [], 0
    for seed in range(seeds):
        options = problem.options | QUIET | {"random_seed": seed, "draws": draws}
        planner = ip.Planner(problem.model, problem.box, **options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ip.InfoplanWarning)
            started = time.process_time()
            plan = planner.ask()
            seconds.append(time.process_time() - started)
        warned += any("not converged" in str(warning.message) for warning in caught)
        shares.append(problem.exact(plan.action["x"]) / problem.best)
        if "allowed" in options:
            assert options["allowed"](plan.actions, planner).all()
    print(
        f"{name:16} best {problem.best:.3f}  worst {min(shares):.1%}  median "
        f"{np.median(shares):.1%}  at 98% {np.sum(np.array(shares) >= 0.98)}/{seeds}  "
        f"warned {warned}  {np.median(seconds):.1f} s",
        flush=True,
    )


def table(count: int) -> None:
    """Print the time of one ask, and the peak memory of the whole process (on Linux)."""
    with pm.Model() as model:
        x = pm.Data("x", np.zeros(0))
        pm.Normal("y", pm.Normal("a") + pm.Normal("b") * x, observed=np.zeros(0))
    planner = ip.Planner(model, {"x": np.linspace(-3, 2, count)}, random_seed=1, **QUIET)
    planner.ask({"x": np.linspace(-3, 2, 1000)})
    started = time.process_time()
    plan = planner.ask()
    seconds, mi = time.process_time() - started, plan.scores["mi"].max()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{count:,} candidates: {seconds:.1f} s, {peak:.2f} GB; {plan.action}, {mi:.3f} nats")


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["search", "table"])
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--draws", type=int, default=1000)
    given = parser.parse_intermixed_args()
    if given.job == "table":
        table(int(given.cases[0]))
    else:
        for case in given.cases or PROBLEMS:
            search(case, given.seeds, given.draws)
