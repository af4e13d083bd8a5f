"""Choose which households to ask whether they switched wells, and see what a wrong model costs.

python examples/benchmarks/replay_wells.py

After one long survey, the replay runs twice: on the recorded answers, and on answers drawn
from the logistic regression that fits them best, for which the model is right by construction.
"""

import numpy as np
import pandas as pd
import pymc as pm
from recorded import wells
from replay_common import QUIET, counted_warnings, print_paired, read_arguments
from scipy import optimize, special

import pymc_infoplan as ip

ASKED, OFFERED = 100, 1500
"""Each repeat asks this many households, from a random pool of that many."""
LONG_SURVEY = (100, 200, 400)


def best_fit(features: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Return the maximum likelihood coefficients."""
    return optimize.root(
        lambda beta: features.T @ (answers - special.expit(features @ beta)),
        np.zeros(features.shape[1]),
    ).x


def ask_more(planner: ip.Planner, pool: np.ndarray, answers: np.ndarray, total: int) -> None:
    """Ask the most informative households of the pool, each once, until `total` have answered."""
    left = set(pool) - set(planner.history["household"])
    for _ in range(total - len(planner.history)):
        plan = planner.ask({"household": sorted(left)})
        planner.tell(plan, answers[plan.action["household"]])
        left.remove(plan.action["household"])


def accuracy(planner: ip.Planner, reference: np.ndarray) -> tuple[float, float]:
    """Return the root mean square of the coefficients' errors, and of their posterior sds."""
    beta = planner.posterior("beta").to_numpy().reshape(-1, len(reference))
    return np.sqrt(np.mean((beta.mean(axis=0) - reference) ** 2)), np.sqrt(beta.var(axis=0).mean())


def replay(
    start: ip.Planner, features: np.ndarray, answers: np.ndarray, unit: int
) -> tuple[list[tuple], np.ndarray]:
    """Return each policy's record, and the households that the planner chose."""
    pool = np.random.default_rng([0, unit]).choice(len(answers), OFFERED, replace=False)
    planned, random = start.copy(random_seed=unit), start.copy(random_seed=unit)
    ask_more(planned, pool, answers, ASKED)
    random.tell(pd.DataFrame({"household": pool[:ASKED], "y": answers[pool[:ASKED]]}))
    reference = best_fit(features, answers)
    records = [(unit, "planned", *accuracy(planned, reference))]
    records += [(unit, "random", *accuracy(random, reference))]
    return records, planned.history["household"].to_numpy(int)


def long_survey(start: ip.Planner, features: np.ndarray, answers: np.ndarray, repeats: int) -> None:
    """Plan once with every household on offer, against several random surveys of each size."""
    planned, rng, reference = start.copy(), np.random.default_rng(2), best_fit(features, answers)
    print(
        "| Asked | Planned RMSE | Planned sd | Random RMSE | Random sd |",
        "|---" * 5 + "|",
        sep="\n",
    )
    for total in LONG_SURVEY:
        ask_more(planned, np.arange(len(answers)), answers, total)
        results = []
        for _ in range(repeats):
            random, asked = start.copy(), rng.choice(len(answers), total, replace=False)
            random.tell(pd.DataFrame({"household": asked, "y": answers[asked]}))
            results.append(accuracy(random, reference))
        (error, sd), (errors, sds) = accuracy(planned, reference), np.transpose(results)
        others = f"{errors.mean():.3f} ± {errors.std(ddof=1) / np.sqrt(repeats):.3f}"
        print(f"| {total} | {error:.3f} | {sd:.3f} | {others} | {sds.mean():.3f} |", flush=True)


def main() -> None:
    predictors = ["arsenic", "distance", "education"]
    data, repeats = wells(), read_arguments(__doc__, repeats=20).repeats
    scaled = (data[predictors] - data[predictors].mean()) / data[predictors].std()
    features, recorded = np.c_[np.ones(len(data)), scaled], (data["switch"] == "yes").to_numpy(int)
    chances = special.expit(features @ best_fit(features, recorded))
    with pm.Model() as model:
        pm.Normal("beta", 0, 1, shape=features.shape[1])

    def answer(m: pm.Model, household: object) -> object:
        return pm.Bernoulli.dist(logit_p=pm.math.constant(features)[household] @ m["beta"])

    households = {"household": range(len(data))}
    start = ip.Planner(model, households, likelihood=answer, draws=250, chains=2, **QUIET)
    long_survey(start, features, recorded, repeats)
    for world in ("recorded", "simulated"):
        records, chosen = [], []
        for unit in range(repeats):
            simulated = np.random.default_rng([1, unit]).binomial(1, chances)
            answers = recorded if world == "recorded" else simulated
            results, households = replay(start, features, answers, unit)
            records += results
            chosen.append(households)
        print(f"\nWith {world} answers")
        print_paired(pd.DataFrame(records, columns=["unit", "policy", "RMSE", "Posterior sd"]))
        if world == "recorded":
            table = data.assign(switched=recorded, fitted=chances)
            table["picks"] = np.bincount(np.concatenate(chosen), minlength=len(data))
            bands = table.groupby(pd.cut(data["arsenic"], [0, 1, 2, 4, np.inf]), observed=True)
            shares = {"households": bands.size() / len(data), "picks": bands["picks"].sum()}
            shares["picks"] /= ASKED * repeats
            print(bands[["switched", "fitted"]].mean().assign(**shares).round(2))


if __name__ == "__main__":
    with counted_warnings():
        main()
