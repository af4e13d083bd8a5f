"""Where the columns of a table were found in a model, as a plain value."""

from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd


class Match(NamedTuple):
    """One use of a column."""

    step: str
    """What the model makes of it, such as ``log(dose)``."""
    shape: tuple[int, ...]
    """That of the array in which it was found."""
    used_in: str
    """The nearest named variable that is computed from that array."""


def match_table(matches: Iterable[tuple[str, Match]]) -> pd.DataFrame:
    """Return matches, each with the name of its column, as `Planner.matched` shows them."""
    rows = [(name, *match) for name, match in matches]
    return pd.DataFrame(rows, columns=["column", *Match._fields])
