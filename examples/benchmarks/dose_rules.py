"""Two dose-finding rules as policies, against their known operating characteristics.

python examples/benchmarks/dose_rules.py [trials] [processes]
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pymc as pm
from scipy import optimize, stats

import pymc_infoplan as ip

TARGET, COHORTS = 0.25, 10
RISKS = np.array([0.05, 0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95])
UP_TO, DOWN_FROM = 0.197, 0.298


def tally(planner: ip.Planner) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the patients and the toxicities at each dose, and the last dose."""
    history = planner.history
    doses = history["dose"].to_numpy(int)
    toxic = np.bincount(doses, history["toxic"].to_numpy(float), len(RISKS))
    return 3 * np.bincount(doses, minlength=len(RISKS)), toxic, doses[-1] if len(doses) else 0


def safe_doses(treated: np.ndarray, toxic: np.ndarray) -> int:
    """Return how many doses lie below the first that is very probably too toxic."""
    unsafe = (treated > 0) & (stats.beta.sf(TARGET, 1 + toxic, 1 + treated - toxic) > 0.95)
    return int(np.argmax([*unsafe, True]))


def boin(planner: ip.Planner, rng: np.random.Generator) -> dict[str, int] | None:
    treated, toxic, dose = tally(planner)
    if treated[dose]:
        rate = toxic[dose] / treated[dose]
        dose += int(rate <= UP_TO) - int(rate >= DOWN_FROM)
    safe = safe_doses(treated, toxic)
    return {"dose": int(np.clip(dose, 0, safe - 1))} if safe else None


def boin_selects(planner: ip.Planner) -> int:
    """Return the dose whose isotonic estimate is nearest the target; -1 for none."""
    treated, toxic, _ = tally(planner)
    count = min(safe_doses(treated, toxic), np.count_nonzero(treated))
    if not count:
        return -1
    posterior = stats.beta(toxic[:count] + 0.05, (treated - toxic)[:count] + 0.05)
    rates = optimize.isotonic_regression(posterior.mean(), weights=1 / posterior.var()).x
    return int(np.argmin(np.abs(rates + 1e-10 * np.arange(count) - TARGET)))


def three_plus_three(planner: ip.Planner, rng: np.random.Generator) -> dict[str, int] | None:
    """Go up after 0 of 3 or 1 of 6, and end at two toxicities."""
    treated, toxic, dose = tally(planner)
    step = bool(treated[dose] and (not toxic[dose] or treated[dose] == 6))
    return None if toxic[dose] > 1 or dose + step == len(RISKS) else {"dose": dose + step}


def exact_three_plus_three() -> float:
    """Return the chance that it ends at the third dose, and so selects the second."""
    passes = (1 - RISKS) ** 3 * (1 + 3 * RISKS * (1 - RISKS) ** 2)
    return passes[0] * passes[1] * (1 - passes[2])


def main(trials: int = 2000, processes: int = 2) -> None:
    with pm.Model() as model:
        dose = pm.Data("dose", np.zeros(0))
        odds = pm.Normal("a", -1, 2) + pm.LogNormal("b", -0.5, 0.5) * (dose - 2)
        pm.Binomial("toxic", 3, logit_p=odds, observed=np.zeros(0))
    planner = ip.Planner(model, {"dose": range(len(RISKS))}, random_seed=1, progressbar=False)
    rules = {
        "BOIN": (boin, lambda study, truth: boin_selects(study) == 1, 0.790),
        "3+3": (
            three_plus_three,
            lambda study, truth: tally(study)[2] == 2,
            exact_three_plus_three(),
        ),
    }
    for name, (policy, correct, known) in rules.items():
        started = time.perf_counter()
        with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
            result = ip.simulate(
                planner,
                steps=COHORTS,
                repeats=trials,
                policies={name: policy},
                truth={"risks": RISKS},
                experiment=lambda run, truth, rng: rng.binomial(
                    3, truth["risks"][int(run["dose"])]
                ),
                metrics={"correct": correct},
                executor=pool,
                random_seed=1,
            )
        mean, se, _ = result.metrics.loc["default", name, "correct"]
        seconds = time.perf_counter() - started
        print(f"{name}: {mean:.3f} ± {se:.3f}, against {known:.3f}; {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
