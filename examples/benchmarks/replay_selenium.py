"""Choose doses for ten groups of ten flies, to learn the LD50 of four types of selenium.

python examples/benchmarks/replay_selenium.py

A group is drawn without replacement from the flies that were recorded at its dose.
"""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from recorded import selenium
from replay_common import QUIET, counted_warnings, print_paired, read_arguments
from scipy import optimize, special, stats

import pymc_infoplan as ip

FLIES, GROUPS = 10, 10


def mortality(conc: Any, log_ld50: Any, slope: Any, control: Any, math: Any = np) -> Any:
    """A log-logistic curve that starts from the mortality of the controls."""
    logit = slope * (math.log(math.maximum(conc, 1e-9)) - log_ld50)
    return control + (1 - control) * (conc > 0) / (1 + math.exp(-logit))


def misfit(doses: pd.DataFrame) -> str:
    """Describe the deviance of the best curve through all of one type's flies."""
    conc, total, dead = doses[["conc", "total", "dead"]].to_numpy().T

    def deviance(x: np.ndarray) -> float:
        fitted = mortality(conc, x[0], np.exp(x[1]), special.expit(x[2]))
        exact, curve = (stats.binom.logpmf(dead, total, p).sum() for p in (dead / total, fitted))
        return 2 * (exact - curve)

    least, free = optimize.minimize(deviance, [5, 0, -3], method="Nelder-Mead").fun, len(conc) - 3
    return (
        f"deviance {least:.1f} on {free} degrees of freedom, p = {stats.chi2.sf(least, free):.1g}"
    )


def estimate(planner: ip.Planner) -> tuple[float, float]:
    """Return the posterior mean and sd of log LD50."""
    draws = planner.posterior("log_ld50")
    return float(draws.mean()), float(draws.std())


def replay(planner: ip.Planner, doses: pd.DataFrame, policy: str, seed: list[int]) -> None:
    """Test the groups. For one seed, both policies meet each dose's flies in the same order."""
    rng, groups, done = np.random.default_rng(seed), {}, []
    for conc, total, dead in doses[["conc", "total", "dead"]].to_numpy():
        flies = rng.permutation(np.arange(total) < dead)[: total // FLIES * FLIES]
        groups[conc] = flies.reshape(-1, FLIES).sum(axis=1).tolist()
    for _ in range(GROUPS):
        left = [conc for conc in groups if groups[conc]]
        if policy == "random":
            conc = rng.choice(left)
            done.append({"conc": conc, "flies": FLIES, "dead": groups[conc].pop()})
        else:
            plan = planner.ask({"conc": left, "flies": FLIES})
            planner.tell(plan, groups[plan.action["conc"]].pop())
    if done:
        planner.tell(pd.DataFrame(done))


def main() -> None:
    data, repeats = selenium(), read_arguments(__doc__, repeats=40).repeats
    with pm.Model() as model:
        conc, flies = pm.Data("conc", np.zeros(0)), pm.Data("flies", np.zeros(0, int))
        log_ld50, slope = pm.Normal("log_ld50", np.log(150), 1.5), pm.LogNormal("slope", 0.5, 0.6)
        p = mortality(conc, log_ld50, slope, pm.Beta("control", 1, 19), pm.math)
        pm.Binomial("dead", flies, p, observed=np.zeros(0, int))
    actions = {"conc": data["conc"].unique(), "flies": FLIES}
    start = ip.Planner(model, actions, target="log_ld50", draws=500, **QUIET)

    for kind, doses in data.groupby("type"):
        whole, records = start.copy(), []
        whole.tell(doses[["conc", "total", "dead"]].rename(columns={"total": "flies"}))
        reference, width = estimate(whole)
        print(f"\nType {kind}: log LD50 {reference:.2f} ± {width:.2f}; {misfit(doses)}")
        for unit in range(repeats):
            for policy in ("planned", "random"):
                planner = start.copy(random_seed=unit)
                replay(planner, doses, policy, [kind, unit])
                mean, sd = estimate(planner)
                records.append((unit, policy, abs(mean - reference), sd))
        columns = ["unit", "policy", "Absolute error", "Posterior sd"]
        print_paired(pd.DataFrame(records, columns=columns))


if __name__ == "__main__":
    with counted_warnings():
        main()
