"""What the replays on recorded data share: their arguments, and a paired summary."""

import argparse
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd

import pymc_infoplan as ip

QUIET = {"random_seed": 1, "progressbar": False, "cores": 1}


def read_arguments(description: str, repeats: int, file: str | None = None) -> argparse.Namespace:
    """Return the command line's `repeats`, and its `path` if the replay reads a file."""
    parser = argparse.ArgumentParser(description=description)
    if file:
        parser.add_argument("path", help=file)
    parser.add_argument("--repeats", type=int, default=repeats)
    arguments = parser.parse_args()
    if arguments.repeats < 2:
        parser.error("a standard error needs at least 2 repeats")
    return arguments


@contextmanager
def counted_warnings() -> Iterator[None]:
    """Print how often the planner warned, by the first words of each message."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ip.InfoplanWarning)
        yield
    for start, count in Counter(" ".join(str(x.message).split()[:3]) for x in caught).items():
        print(f"{count} warnings began {start!r}")


def print_paired(records: pd.DataFrame) -> None:
    """Print each policy's means, and their paired differences from random choice.

    `records` has the columns unit and policy, and one for each measure. Units are independent.
    """
    means = records.groupby(["policy", "unit"], sort=False).mean()
    print("| Policy |", " | ".join(f"{name} | minus random's" for name in means), "|")
    print("|---" * (1 + 2 * means.shape[1]) + "|")
    for policy in records["policy"].unique():
        own, cells = means.loc[policy], []
        for name in means:
            gap = own[name] - means.loc["random", name]
            paired = f"{gap.mean():+.3f} ± {gap.std() / np.sqrt(len(gap)):.3f}"
            cells += [f"{own[name].mean():.3f}", "" if policy == "random" else paired]
        print(f"| {policy} |", " | ".join(cells), "|", flush=True)
