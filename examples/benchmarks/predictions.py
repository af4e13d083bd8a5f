"""The CPU time of an ask for predictions, as a multiple of one with no target.

python examples/benchmarks/predictions.py
"""

import time
import warnings

import numpy as np
import pymc as pm

import pymc_infoplan as ip

NONE = np.zeros(0)
OUTCOMES = {
    "Normal": lambda f: pm.Normal("y", f, 0.5, observed=NONE),
    "Bernoulli": lambda f: pm.Bernoulli("y", logit_p=f, observed=NONE),
    "Poisson": lambda f: pm.Poisson("y", pm.math.exp(f / 2), observed=NONE),
    "Student-t": lambda f: pm.StudentT("y", nu=4, mu=f, sigma=0.5, observed=NONE),
    "gp.Marginal": None,
}


def model_of(name: str) -> pm.Model:
    with pm.Model() as model:
        x = pm.Data("x", np.zeros((0, 2)))
        if (outcome := OUTCOMES[name]) is not None:
            outcome(pm.Normal("a") + x @ pm.Normal("b", shape=2))
        else:
            kernel = pm.gp.cov.Matern52(2, pm.LogNormal("length", 0, 0.3))
            pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x, NONE, sigma=0.2)
    return model


def seconds(planner: ip.Planner, actions: object, target: ip.Predictions | None) -> float:
    """The best of two asks, each after a tell, so that nothing is kept from an earlier one."""
    times = []
    for _ in range(2):
        fresh = planner.copy()
        fresh.tell({"x": [0.0, 0.0]}, 1)
        started = time.process_time()
        fresh.ask(actions, target=target)
        times.append(time.process_time() - started)
    return min(times)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ip.InfoplanWarning)
    rng = np.random.default_rng(0)
    sets = [{"x": rng.uniform(-1, 1, (count, 2))} for count in (30, 100, 500, 2000)]
    for name in OUTCOMES:
        planner = ip.Planner(model_of(name), sets[0], random_seed=0, progressbar=False, cores=1)
        for run in range(8):
            planner.tell({"x": rng.uniform(-1, 1, 2)}, run % 2)
        cells = []
        for actions in [*sets, ip.Box(x=([-1, -1], [1, 1]))]:
            if name == "gp.Marginal" and any(actions is x for x in sets[2:]):
                cells.append("")
                continue
            targets = None, ip.Predictions(actions), ip.Predictions(actions, threshold=0.5)
            plain, *others = (seconds(planner, actions, target) for target in targets)
            cells.append(" / ".join(f"{x / plain:.1f}" for x in others))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
