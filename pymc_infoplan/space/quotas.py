"""Quotas: the most runs of a batch that may share a value of some inputs.

One quota can be met by picking freely among the levels that have room. With several, an early pick
can make the rest impossible, so an integer program checks that a batch can still be finished.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, sparse

from pymc_infoplan.core.runs import Columns, length, plain
from pymc_infoplan.errors import OptionError, listed, whole_number

MAX_QUOTA = 10**9


def levels_of(actions: Columns, names: Sequence[str]) -> np.ndarray:
    """Number the distinct values of some inputs, in the order in which they first come."""
    codes = np.zeros(length(actions), dtype=int)
    for name in names:
        for column in actions[name].reshape(len(codes), -1).T:
            own, values = pd.factorize(column, use_na_sentinel=False)
            codes = pd.factorize(codes * len(values) + own)[0]
    return codes


def _as_typed(level: Any) -> Any:
    """Drop the rounding error that keeps ``3 * 0.1`` from being 0.3."""
    if isinstance(level, tuple):
        return tuple(map(_as_typed, level))
    return float(f"{level:.14g}") if isinstance(level, float) else level


def check_inputs(option: str, names: Sequence[Any], inputs: Sequence[str]) -> None:
    """Raise unless these are inputs of the candidates."""
    if unknown := [name for name in names if name not in inputs]:
        raise OptionError(
            f"{option} names {listed(unknown)}, which is no input of the candidates. They have "
            f"{listed(inputs)}."
        )


@dataclass(frozen=True)
class Quota:
    """`limit` is one number, or a number for each of some levels."""

    names: tuple[str, ...]
    limit: int | Mapping[Any, int]

    def __str__(self) -> str:
        if isinstance(self.limit, int):
            return f"at most {self.limit} for each {' and '.join(self.names)}"
        return f"the limits for each {' and '.join(self.names)}"

    def _level(self, actions: Columns, row: int) -> Any:
        values = (plain(actions[name][row]) for name in self.names)
        level = tuple(tuple(x.flat) if isinstance(x, np.ndarray) else x for x in values)
        return level if len(level) > 1 else level[0]

    def levels(self, actions: Columns) -> tuple[np.ndarray, dict[Any, int]]:
        """Return each action's level, and in that order the levels with their limits."""
        codes, limit = levels_of(actions, self.names), self.limit
        levels = (self._level(actions, row) for row in np.unique(codes, return_index=True)[1])
        if isinstance(limit, int):
            return codes, dict.fromkeys(levels, limit)
        typed = {_as_typed(level): most for level, most in limit.items()}
        return codes, {x: typed.get(_as_typed(x), MAX_QUOTA) for x in levels}

    def check_levels(self, actions: Columns) -> None:
        """Raise if a limit is for a level that no candidate has."""
        if not isinstance(self.limit, int):
            known = self.levels(actions)[1]
            typed = set(map(_as_typed, known))
            if unknown := [level for level in self.limit if _as_typed(level) not in typed]:
                raise OptionError(
                    f"per has a limit for {listed(unknown)}, but the candidates' values of "
                    f"{listed(self.names)} are {listed(known)}."
                )


def read_quotas(per: Any, inputs: Sequence[str]) -> tuple[Quota, ...]:
    """Check the argument `per`."""
    if per is not None and not isinstance(per, Mapping):
        raise OptionError(f"per must map inputs to limits, as in {{'compound': 12}}; got {per!r}.")
    quotas = []
    for given, limit in (per or {}).items():
        names = given if isinstance(given, tuple) and given else (given,)
        check_inputs("per", names, inputs)
        if isinstance(limit, Mapping | pd.Series):
            limit = {
                x: whole_number(f"per[{given!r}][{x!r}]", n, 0, MAX_QUOTA) for x, n in limit.items()
            }
        else:
            limit = whole_number(f"per[{given!r}]", limit, 1, MAX_QUOTA)
        quotas.append(Quota(names, limit))
    return tuple(quotas)


class Tally:
    """The quotas over one table of candidates. Picks are positions in it."""

    def __init__(self, quotas: Sequence[Quota], actions: Columns) -> None:
        found = [quota.levels(actions) for quota in quotas]
        self.codes = [codes for codes, _ in found]
        self.limits = [np.array(list(limits.values())) for _, limits in found]
        self.cells = levels_of(actions, [name for quota in quotas for name in quota.names])
        """Candidates of one cell have the same level in every quota."""

    def room(self, picks: Sequence[int]) -> list[np.ndarray]:
        """Return, for each quota, how many more runs each level may have."""
        pairs = zip(self.codes, self.limits, strict=True)
        return [
            most - np.bincount(codes[list(picks)], minlength=len(most)) for codes, most in pairs
        ]

    def open(self, picks: Sequence[int], rows: np.ndarray) -> np.ndarray:
        """Return which of some candidates are within every quota."""
        pairs = zip(self.codes, self.room(picks), strict=True)
        return np.all([room[codes[rows]] > 0 for codes, room in pairs], axis=0) & (rows >= 0)

    def capacity(self, picks: Sequence[int], rows: np.ndarray, each: int) -> int:
        """Return the most runs that can be added from some candidates, `each` from one."""
        if not (self.codes and len(rows)):
            return len(rows) * each
        _, first, counts = np.unique(self.cells[rows], return_index=True, return_counts=True)
        supply, room = counts * each, self.room(picks)
        levels = [codes[rows[first]] for codes in self.codes]
        if len(levels) == 1:
            return int(np.minimum(supply, room[0][levels[0]]).sum())
        ones, cells = np.ones(len(first)), np.arange(len(first))
        limits = [
            optimize.LinearConstraint(
                sparse.coo_array((ones, (x, cells)), (len(most), len(ones))), 0, most
            )
            for x, most in zip(levels, room, strict=True)
        ]
        bounds = optimize.Bounds(0, supply)
        best = optimize.milp(-ones, integrality=ones.astype(int), bounds=bounds, constraints=limits)
        return round(-(best.fun or 0))
