"""The random design problems of docs/benchmarks/designs.md.

python -m examples.benchmarks.random_designs --count 200
"""

import argparse

import pandas as pd

from tests.generator.designs import judged

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    table = pd.DataFrame(map(judged, seeds)).set_index("seed")
    print(table[~(table["good"] & table["honest"])].round(3).to_string())
    print(f"within 0.1 nats of the plain designs, or above: {table['good'].mean():.1%}")
    print(f"mi within 0.05 nats and three errors of the truth: {table['honest'].mean():.1%}")
    print(f"median se / mi: {(table['se'] / table['mi']).median():.1%}")
    print(f"mean gain over the plain designs: {(table['exact'] - table['plain']).mean():.2f} nats")
    print(f"CPU seconds for a plan: {table['seconds'].quantile([0.5, 0.9, 1]).round(1).tolist()}")
