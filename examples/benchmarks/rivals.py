"""How many trials it takes to tell hyperbolic from exponential discounting, against random trials.

A person chooses between R now and 100 after D days. Truths come equally from the two models. A
study ends when the Bayes factor passes 100, for either model.
"""

import argparse
import warnings

import numpy as np
import pymc as pm
from scipy import special

import pymc_infoplan as ip

MAX_TRIALS = 200
DISCOUNTS = {"hyperbolic": lambda kd: 1 / (1 + kd), "exponential": lambda kd: np.exp(-kd)}


def chance_of_waiting(name, log_k, alpha, now, delay, cdf=special.ndtr):
    return 0.01 + 0.98 * cdf((100 * DISCOUNTS[name](np.exp(log_k) * delay) - now) / alpha)


def model_of(name: str) -> pm.Model:
    with pm.Model() as model:
        latents = pm.Normal("log_k", -4.25, 1.5), pm.HalfNormal("alpha", 2)
        offer = pm.Data("now", np.zeros(0)), pm.Data("delay", np.zeros(0))
        chance = chance_of_waiting(name, *latents, *offer, cdf=pm.math.invprobit)
        pm.Bernoulli("waits", chance, observed=np.zeros(0))
    return model


def study(planner: ip.Planner, pick, truth: tuple, rng: np.random.Generator) -> tuple[int, bool]:
    """Return the trials taken, and whether the wrong model won."""
    for trial in range(1, MAX_TRIALS + 1):
        action = pick(planner)
        planner.tell(action, rng.random() < chance_of_waiting(*truth, **action))
        if planner.model_probabilities.max() > 100 / 101:
            return trial, planner.model_probabilities.idxmax() != truth[0]
    return MAX_TRIALS, False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, default=40)
    people, rng = parser.parse_args().people, np.random.default_rng(0)
    warnings.simplefilter("ignore", ip.InfoplanWarning)  # a lapse is a surprise
    offers = ip.grid(now=np.linspace(0, 100, 21), delay=np.linspace(0, 365, 15))
    rivals = ip.compare_models({name: model_of(name) for name in DISCOUNTS})
    start = ip.Planner(rivals, offers, random_seed=0, progressbar=False)
    policies = {
        "adaptive": lambda planner: planner.ask().action,
        "random": lambda planner: offers.iloc[rng.integers(len(offers))].to_dict(),
    }
    truths = [
        (list(DISCOUNTS)[i % 2], rng.normal(-4.25, 1.5), abs(rng.normal(0, 2)))
        for i in range(people)
    ]
    for name, pick in policies.items():
        trials, wrong = np.array([study(start.copy(rng), pick, x, rng) for x in truths]).T
        print(
            f"{name}: quartiles of trials {np.quantile(trials, [0.25, 0.5, 0.75])}, "
            f"undecided {np.sum(trials == MAX_TRIALS)}, wrong {wrong.sum()} of {people}",
            flush=True,
        )


if __name__ == "__main__":
    main()
