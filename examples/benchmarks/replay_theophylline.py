"""Choose three of a new subject's ten blood samples, to learn their clearance of theophylline.

python examples/benchmarks/replay_theophylline.py

Each subject is left out in turn. Their prior comes from least-squares fits to the others.
"""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from recorded import theophylline
from replay_common import QUIET, counted_warnings, print_paired, read_arguments
from scipy import optimize

import pymc_infoplan as ip

SAMPLES = 3
EARLY_MIDDLE_LATE = [2, 6, 9]
"""Positions of the samples at about 1, 7 and 24 hours."""


def concentration(logs: Any, dose: Any, time: Any, exp: Any = np.exp) -> Any:
    """One compartment with first-order absorption; `logs` are of absorption, clearance, volume."""
    absorption, volume, elimination = exp(logs[0]), exp(logs[2]), exp(logs[1] - logs[2])
    rise_and_fall = exp(-elimination * time) - exp(-absorption * time)
    return dose * absorption / (volume * (absorption - elimination)) * rise_and_fall


def least_squares(rows: pd.DataFrame) -> np.ndarray:
    """Return one subject's three log parameters, and their residual variance."""
    result = optimize.least_squares(
        lambda logs: concentration(logs, rows["Dose"], rows["Time"]) - rows["conc"], [0.5, -3, -0.7]
    )
    return np.r_[result.x, 2 * result.cost / (len(rows) - 3)]


def subject_planner(rows: pd.DataFrame, others: np.ndarray) -> ip.Planner:
    """Return a planner for a subject of whom only the dose and the sampling times are known."""
    with pm.Model(coords={"parameter": ["absorption", "clearance", "volume"]}) as model:
        covariance = np.cov(others[:, :3].T) * (1 + 1 / len(others))
        logs = pm.MvNormal("log", others[:, :3].mean(axis=0), covariance, dims="parameter")
        mean = concentration(logs, rows["Dose"].iloc[0], rows["Time"].to_numpy(), pm.math.exp)
        pm.Normal("conc", mean, np.sqrt(others[:, 3].mean()))
    return ip.Planner(model, ip.Rows("conc"), target="log[clearance]", **QUIET)


def estimate(start: ip.Planner, rows: pd.DataFrame, chosen: Any) -> tuple[float, float]:
    """Return the posterior mean and sd of log clearance, given the chosen samples."""
    planner = start.copy()
    planner.tell(pd.DataFrame({"row": chosen, "conc": rows["conc"].to_numpy()[chosen]}))
    draws = planner.posterior("log").sel(parameter="clearance")
    return float(draws.mean()), float(draws.std())


def main() -> None:
    data, repeats = theophylline(), read_arguments(__doc__, repeats=20).repeats
    subjects = [rows for _, rows in data[data["Time"] > 0].groupby("Subject")]
    fits, rng = np.array([least_squares(rows) for rows in subjects]), np.random.default_rng(1)
    records, hours = [], []
    for unit, rows in enumerate(subjects):
        start = subject_planner(rows, np.delete(fits, unit, axis=0))
        planner, values = start.copy(), rows["conc"].to_numpy()
        planner.run(lambda row, values=values: values[row], SAMPLES)
        planned = planner.history["row"].tolist()
        hours.append(rows["Time"].to_numpy()[planned].round().astype(int).tolist())
        designs = [("planned", planned), ("at 1, 7 and 24 h", EARLY_MIDDLE_LATE)]
        designs += [("random", rng.choice(len(rows), SAMPLES, False)) for _ in range(repeats)]
        reference, _ = estimate(start, rows, np.arange(len(rows)))
        for policy, chosen in designs:
            mean, sd = estimate(start, rows, chosen)
            records.append((unit, policy, abs(mean - reference), sd))
    print_paired(
        pd.DataFrame(records, columns=["unit", "policy", "Absolute error", "Posterior sd"])
    )
    print("Hours chosen, by subject:", hours)


if __name__ == "__main__":
    with counted_warnings():
        main()
