"""Posteriors and evidence of random everyday models, against quadrature.

    python -m examples.benchmarks.random_models results.jsonl --seeds 1000 1300

Results are added to the file as they come, and a later call goes on from there.
"""

import argparse
import json
import logging
from pathlib import Path

import pandas as pd

from tests.generator.judging import LIMITS, judged


def summarise(path: Path) -> None:
    """Print the share that is right, by kind, and every case that is wrong or warns."""
    table = pd.read_json(path, lines=True)
    warned = table["warning"] != ""
    refused = table["mean"].isna()
    table = table.assign(
        wrong_and_silent=~table["right"] & ~warned & ~refused,
        wrong_and_warns=~table["right"] & warned & ~refused,
        refused=refused,
        right_and_warns=table["right"] & warned,
    )
    counted = ["right", "wrong_and_silent", "wrong_and_warns", "refused", "right_and_warns"]
    counts = table.groupby("kind")[counted].sum().assign(models=table["kind"].value_counts())
    print(pd.concat([counts, counts.sum().to_frame("all").T]).to_string())
    print(table[[*LIMITS, "seconds"]].abs().quantile([0.5, 0.97, 1]).round(3).to_string())
    covered = table["evidence"].abs() <= 2 * table["se"]
    print(f"log evidence within two standard errors: {covered.mean():.1%}")
    odd = table.loc[~table["right"] | warned, ["seed", "model", "ratio", "singly", *LIMITS]]
    print(odd.assign(warning=table["warning"].str[:50]).dropna(subset="seed").round(2).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seeds", type=int, nargs=2, default=[1000, 1300], metavar=("FROM", "TO"))
    arguments = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    path = arguments.results
    done = set(pd.read_json(path, lines=True)["seed"]) if path.exists() else set()
    for seed in sorted(set(range(*arguments.seeds)) - done):
        row = json.dumps(judged(seed))
        with path.open("a") as file:
            print(row, file=file)
    summarise(path)
