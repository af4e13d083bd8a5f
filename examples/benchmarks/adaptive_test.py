"""An adaptive ability test, replayed on the real answers of the ICAR-16 sample.

python examples/benchmarks/adaptive_test.py ability.rda

The data are from Condon and Revelle (2014), as in the R package psychTools. A two-parameter
logistic model is calibrated on half of the people who left no blank. The others are then tested
item by item.
"""

import argparse

import numpy as np
import pandas as pd
import pymc as pm
from recorded import icar16

import pymc_infoplan as ip

ITEMS_ASKED = 8


def read_answers(path: str) -> pd.DataFrame:
    table = icar16(path)
    complete = table.dropna()
    print(f"{len(complete)} of {len(table)} people answered every item")
    return complete.astype(int)


def calibrate(answers: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    with pm.Model(coords={"item": answers.columns}):
        ability = pm.Normal("ability", shape=(len(answers), 1))
        slope = pm.LogNormal("slope", 0, 0.5, dims="item")
        difficulty = pm.Normal("difficulty", 0, 2, dims="item")
        pm.Bernoulli("right", logit_p=slope * (ability - difficulty), observed=answers.to_numpy())
        fit = pm.sample(400, tune=400, chains=2, cores=1, random_seed=0, progressbar=False)
    return tuple(
        fit.posterior[x].mean(("chain", "draw")).to_numpy() for x in ("slope", "difficulty")
    )


def examiner(items: pd.Index, slope: np.ndarray, difficulty: np.ndarray) -> ip.Planner:
    with pm.Model(coords={"item": items}) as model:
        pm.Bernoulli("right", logit_p=slope * (pm.Normal("ability") - difficulty), dims="item")
    return ip.Planner(model, ip.Rows("right"), random_seed=0, progressbar=False)


def errors(start: ip.Planner, answers: pd.Series, rng: np.random.Generator) -> np.ndarray:
    """Return the errors (adaptive, random) after each item, against the ability from all items."""
    adaptive, random, whole = (start.copy(rng) for _ in range(3))
    whole.tell(pd.DataFrame({"row": answers.index, "right": answers.to_numpy()}))
    means = []
    for item in rng.permutation(answers.index)[:ITEMS_ASKED]:
        adaptive.run(lambda row: answers[row], 1)
        random.tell({"row": item}, answers[item])
        means.append([planner.posterior("ability").mean() for planner in (adaptive, random)])
    return np.array(means) - float(whole.posterior("ability").mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="ability.rda, of the R package psychTools")
    parser.add_argument("--people", type=int, default=300)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    people = read_answers(options.path).sample(frac=1, random_state=0)
    known, tested = people[: len(people) // 2], people[len(people) // 2 :][: options.people]
    start = examiner(people.columns, *calibrate(known))
    squares = np.array([errors(start, answers, rng) for _, answers in tested.iterrows()]) ** 2
    resampled = np.sqrt(squares[rng.integers(len(squares), size=(1000, len(squares)))].mean(axis=1))
    spread = (resampled[..., 0] / resampled[..., 1]).std(axis=0)
    print(f"| Items | Adaptive RMSE | Random RMSE | Reduction, over {len(tested)} people |")
    for items, (a, b) in enumerate(np.sqrt(squares.mean(axis=0))):
        reduction = f"{100 - 100 * a / b:.0f} ± {100 * spread[items]:.0f}%"
        print(f"| {items + 1} | {a:.3f} | {b:.3f} | {reduction} |")


if __name__ == "__main__":
    main()
