"""Replay a classic measurement of the threshold of vision, with adaptive flashes.

    python examples/benchmarks/choosing_hecht.py HSP.rda

The data are from Hecht, Shlaer and Pirenne, J. Gen. Physiol. 25 (1942), as in the R package MPDiR:
``Q`` quanta per flash, ``p`` per cent seen of ``N``, by ``Obs`` and ``Run``. The simulated observer
is their own curve, fitted to observer SS, run R1: a flash is seen if enough of its quanta are
absorbed. The planner's model is a probit curve, so it is slightly wrong, as in real use.
"""

import argparse
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from recorded import vision
from scipy import optimize, special, stats

import pymc_infoplan as ip

LEVEL = 0.6


def fit_observer(data: pd.DataFrame) -> tuple[float, float]:
    """Return the most likely number of quanta needed, and share absorbed."""
    seen = np.round(data["p"] * data["N"] / 100)

    def loss(logs: np.ndarray) -> float:
        chance = special.gammainc(np.exp(logs[0]), np.exp(logs[1]) * data["Q"])
        return -stats.binom.logpmf(seen, data["N"], chance).sum()

    return tuple(np.exp(optimize.minimize(loss, np.log([5, 0.05]), method="Nelder-Mead").x))


def main(path: str, trials: int, repeats: int) -> None:
    """Print the error in log10 Q at 60% seen, by trial."""
    data = vision(path).query("Obs == 'SS' and Run == 'R1'")
    needed, absorbed = fit_observer(data)
    threshold = np.log10(special.gammaincinv(needed, LEVEL) / absorbed)
    print(
        f"Observer: {needed:.2f} quanta needed, {absorbed:.4f} absorbed; log10 Q = {threshold:.3f}"
    )

    def observer(action: dict[str, Any], truth: Any, rng: np.random.Generator) -> bool:
        return rng.random() < special.gammainc(needed, absorbed * 10 ** action["log_q"])

    used = np.log10(data["Q"].to_numpy())
    with pm.Model() as model:
        log_q = pm.Data("log_q", np.zeros(0))
        centre = pm.Normal("threshold", used.mean(), 0.5)
        width = pm.LogNormal("width", np.log(0.2), 0.5)
        chance = pm.math.invprobit((log_q - centre) / width + special.ndtri(LEVEL))
        pm.Bernoulli("seen", chance, observed=np.zeros(0))
    levels = {"log_q": np.linspace(used.min(), used.max(), 21)}
    planner = ip.Planner(model, levels, target="threshold", random_seed=0, cores=1)
    result = ip.simulate(
        planner,
        steps=trials,
        repeats=repeats,
        policies={"adaptive": "adaptive", "cycle": {"log_q": used}},
        truth={"threshold": threshold},
        experiment=observer,
        checkpoints=range(6, trials, 6),
        random_seed=0,
    )
    print(result.summary().round(4).to_string())
    print(result.compare("cycle").round(4).to_string())
    print(result.seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="HSP.rda, of the R package MPDiR")
    parser.add_argument("--trials", type=int, default=36)
    parser.add_argument("--repeats", type=int, default=100)
    arguments = parser.parse_args()
    main(arguments.data, arguments.trials, arguments.repeats)
