"""Find where a yes becomes 75% likely: the 2-D problem of Letham et al. (AISTATS 2022).

python examples/benchmarks/level_set.py [repeats] [trials] [first seed]
"""

import sys
import time

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special
from scipy.stats import qmc

import pymc_infoplan as ip

LEVEL, START, DRAWS = 0.75, 10, 250


def chance(x: np.ndarray) -> np.ndarray:
    first, second = x[..., 0], x[..., 1]
    return special.ndtr((1 + second) / (0.05 + 0.4 * first**2 * (0.2 * first - 1) ** 2))


def sobol(count: int, seed: int) -> np.ndarray:
    return 2 * qmc.Sobol(2, rng=seed).random(1024)[:count] - 1


def classifier() -> pm.Model:
    """A Gaussian process with a logit link, whose length scales and amplitude are learnt."""
    with pm.Model() as model:
        lengths, amplitude = pm.LogNormal("length", 0, 0.5, shape=2), pm.LogNormal("amplitude")
        kernel = amplitude**2 * pm.gp.cov.ExpQuad(2, lengths)
        process = pm.gp.HSGP(m=[8, 8], c=2.5, cov_func=kernel)
        process.prior_linearized(np.array([[-1.0, -1], [1, 1]]))  # centres it on the square
        f = pm.Normal("typical", 0, 2) + process.prior("f", pm.Data("x", np.zeros((0, 2))))
        pm.Bernoulli("y", logit_p=f, observed=np.zeros(0))
    return model


def study(trials: int, seed: int) -> tuple[float, float]:
    """Return the score, which is twice the Brier score, and the CPU seconds for a trial."""
    rng, test, first = np.random.default_rng(seed), sobol(1000, 1), sobol(START, seed + 2)
    box = ip.Box(x=([-1, -1], [1, 1]))
    target = ip.Predictions(threshold=LEVEL)
    options = {"draws": DRAWS, "random_seed": seed, "progressbar": False, "cores": 1}
    planner = ip.Planner(classifier(), box, target=target, **options)
    planner.tell(pd.DataFrame({"x": list(first), "y": rng.binomial(1, chance(first))}))
    started = time.process_time()
    planner.run(lambda x: rng.binomial(1, chance(x)), trials - START)
    seconds = (time.process_time() - started) / (trials - START)
    below = (planner.predict({"x": test}) < LEVEL).mean(["chain", "draw"]).to_numpy()
    return 2 * np.mean((below - (chance(test) < LEVEL)) ** 2), seconds


if __name__ == "__main__":
    repeats, trials, first = [*map(int, sys.argv[1:]), *(20, 250, 0)[len(sys.argv) - 1 :]]
    results = []
    for seed in range(first, first + repeats):
        results.append(study(trials, seed))
        print(
            f"seed {seed}: score {results[-1][0]:.4f}, {results[-1][1]:.3f} s a trial", flush=True
        )
    print(pd.DataFrame(results, columns=["score", "seconds"]).agg(["mean", "sem"]).round(4))
