"""Choose 20 topsoil samples on the Meuse flood plain, to map log zinc at 55 sites held back.

python examples/benchmarks/replay_meuse.py meuse.rda
"""

import numpy as np
import pandas as pd
import pymc as pm
from recorded import meuse
from replay_common import QUIET, counted_warnings, print_paired, read_arguments

import pymc_infoplan as ip

HELD_BACK, SAMPLES = 55, 20
MEAN, SD, LENGTH_METRES, NOISE = 5.9, 0.75, 500.0, 0.25


def kriged(covariance: np.ndarray, chosen: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the exact posterior mean at every site."""
    among = covariance[np.ix_(chosen, chosen)] + NOISE**2 * np.eye(len(chosen))
    return MEAN + covariance[:, chosen] @ np.linalg.solve(among, values[chosen] - MEAN)


def main() -> None:
    arguments = read_arguments(__doc__, repeats=20, file="meuse.rda, of the R package sp")
    data, splits = meuse(arguments.path), arguments.repeats
    sites, zinc = data[["x", "y"]].to_numpy(float), np.log(data["zinc"].to_numpy())
    sites = sites - sites.mean(axis=0)
    with pm.Model() as model:
        kernel = SD**2 * pm.gp.cov.Matern32(2, LENGTH_METRES)
        gp = pm.gp.Latent(mean_func=pm.gp.mean.Constant(MEAN), cov_func=kernel)
        pm.Normal("zinc", gp.prior("f", sites), NOISE)
    start, records = ip.Planner(model, ip.Rows("zinc"), draws=250, chains=2, **QUIET), []
    covariance = kernel(sites).eval()

    for unit in range(splits):
        order = np.random.default_rng(unit).permutation(len(sites))
        held, at_random = order[:HELD_BACK], order[HELD_BACK : HELD_BACK + SAMPLES]
        planned, random = start.copy(random_seed=unit), start.copy(random_seed=unit)
        for _ in range(SAMPLES):
            plan = planned.ask(allowed=lambda rows, _, held=held: ~rows["row"].isin(held))
            planned.tell(plan, zinc[plan.action["row"]])
        random.tell(pd.DataFrame({"row": at_random, "zinc": zinc[at_random]}))
        for policy, planner in (("planned", planned), ("random", random)):
            f = planner.posterior("f").to_numpy().reshape(-1, len(sites))
            exact = kriged(covariance, planner.history["row"].to_numpy(int), zinc)
            errors = [np.sqrt(np.mean((x - zinc)[held] ** 2)) for x in (f.mean(axis=0), exact)]
            records.append((unit, policy, *errors, f.std(axis=0)[held].mean()))
    measures = ["RMSE", "RMSE by exact kriging", "Posterior sd"]
    print_paired(pd.DataFrame(records, columns=["unit", "policy", *measures]))


if __name__ == "__main__":
    with counted_warnings():
        main()
