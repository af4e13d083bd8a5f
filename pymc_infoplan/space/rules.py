"""The rules that hold inside a batch, and what they leave on offer after some picks."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pymc_infoplan.core.runs import Columns, Runs, action_at, matches, stack, take
from pymc_infoplan.errors import NoActionLeft, OptionError, listed, name_list
from pymc_infoplan.space.box import Box, Ranges
from pymc_infoplan.space.constraints import CandidateUsage, Constraints
from pymc_infoplan.space.quotas import (
    Quota,
    WholePlots,
    check_inputs,
    first_rows,
    levels_of,
    read_quotas,
    read_shared,
)
from pymc_infoplan.space.region import Region
from pymc_infoplan.space.tables import Table, check_count, read_table
from pymc_infoplan.space.tally import Tally

MAX_SETTINGS = 16
"""How many values of the shared inputs a Box is tried at, to begin with."""
MAX_SWEEPS = 8


@dataclass(frozen=True, eq=False)
class Pick:
    """One run of a batch."""

    index: int
    """Its position in the table from which it was picked."""
    action: dict[str, Any]
    label: Any
    cost: float
    explored: bool = False


Picks = Sequence[Pick]


@dataclass(frozen=True, eq=False)
class Rules:
    """What a batch of `size` runs must obey."""

    size: int
    constraints: Callable[[Picks], Constraints]
    """Gives those on the next pick, whose functions see the earlier ones as pending runs."""
    used: Runs
    """The told and the pending runs."""
    check: Callable[[Columns], Columns]
    quotas: tuple[Quota, ...] = ()
    shared: tuple[str, ...] = ()
    """The inputs that have one value in the whole batch."""
    plots: tuple[WholePlots, ...] = ()

    def within(self, candidates: Table | Box, per: Any, shared: Any) -> "Rules":
        """Return these rules with the arguments `per` and `shared`, if they fit the candidates."""
        box = Ranges.of(candidates) if isinstance(candidates, Box) else None
        inputs = _inputs_of(candidates)
        names, plots = read_shared(shared, inputs)
        quotas = read_quotas(per, inputs)
        if box is not None:
            self.first.check(candidates)
            _check_listed("per counts the runs at each value", box, [x.names for x in quotas])
            _check_listed("shared needs a list of blocks", box, [x.within for x in plots])
        rules = replace(self, quotas=quotas, shared=names, plots=tuple(plots) * (self.size > 1))
        if not quotas:
            return rules
        table = candidates if isinstance(candidates, Table) else rules._cells(Ranges.of(candidates))
        rules = replace(rules, quotas=tuple(quota.over(table.columns) for quota in quotas))
        for quota in rules.quotas:
            if quota.required > self.size:
                raise NoActionLeft(
                    f"per asks for {quota}, which takes {quota.required} runs: too many for a "
                    f"batch of {self.size}."
                )
        if box is not None:
            anywhere = replace(rules, constraints=lambda picks: Constraints(), used=(), plots=())
            anywhere = replace(anywhere, shared=tuple(x for x in names if x in box.choices))
            Menu(table, anywhere).settings()
        return rules

    def _cells(self, box: Ranges) -> Table:
        """Return an action for each combination of the choices that have quotas."""
        names = list(dict.fromkeys(name for quota in self.quotas for name in quota.names))
        sizes = [len(box.choices[name]) for name in names]
        check_count(math.prod(sizes))
        columns = box.at(np.full((math.prod(sizes), box.dimensions), 0.5))
        for name, places in zip(names, np.indices(sizes).reshape(len(sizes), -1), strict=True):
            columns[name] = box.choices[name][places]
        return Table(self.check(columns), pd.RangeIndex(math.prod(sizes)))

    @cached_property
    def first(self) -> Constraints:
        return self.constraints(())

    @property
    def see_picks(self) -> bool:
        """Whether the costs or the allowed actions may change from pick to pick."""
        return callable(self.first.cost) or callable(self.first.allowed)

    def tally(self, actions: Columns) -> Tally | None:
        """Return the quotas and the whole plots over a table, if there are any."""
        if self.quotas or self.plots:
            return Tally(self.size, self.quotas, self.plots, actions)
        return None

    def check_met(self, picks: Picks) -> None:
        """Raise if a batch falls short of a quota, as after a random pick that left no way."""
        tally = self.tally(stack([pick.action for pick in picks]))
        places = np.arange(len(picks))
        if tally and not all(tally.open(range(i), places[i : i + 1]) for i in places):
            raise dead_end(self, len(picks) - 1)

    def region(self, box: Ranges, picks: Picks) -> Region:
        """Return the part of a Box that is open to the next pick, whatever its plot's setting."""
        constraints = self.constraints(picks) if picks and self.see_picks else self.first
        actions = [pick.action for pick in picks]

        def allowed(frame: pd.DataFrame) -> np.ndarray:
            table = read_table(frame)
            earlier = stack(actions) if actions else take(table.columns, slice(0))
            both = {x: np.concatenate([earlier[x], table.columns[x]]) for x in table.columns}
            rows = len(actions) + np.arange(len(frame))
            return constraints.mask(table) & Tally(self.size, self.quotas, (), both).open(
                range(len(actions)), rows
            )

        used = [*(run.action for run in self.used), *actions]
        limited = replace(constraints, allowed=allowed) if self.quotas else constraints
        return Region(box, limited, used, self.check)

    def settings(self, box: Ranges, rng: np.random.Generator) -> list[Mapping[str, Any]]:
        """Return some allowed values of the shared inputs of a Box: all, if there are few."""
        if not self.shared:
            return [{}]
        sample = box.at(self.region(box, ()).sample(1024, rng))
        rows = first_rows(sample, self.shared)
        most = MAX_SETTINGS * (4 if all(name in box.choices for name in self.shared) else 1)
        return [action_at({name: sample[name] for name in self.shared}, i) for i in rows[:most]]


def _inputs_of(candidates: Table | Box) -> list[str]:
    return (
        list(candidates.columns) if isinstance(candidates, Table) else Ranges.of(candidates).names
    )


def read_blocks(blocks: Any, candidates: Table | Box) -> list[str]:
    """Check the argument `blocks`."""
    if blocks is None or (isinstance(blocks, list | tuple) and not blocks):
        return []
    names = list(name_list("blocks", blocks))
    check_inputs("blocks", names, _inputs_of(candidates))
    return names


def _check_listed(reason: str, box: Ranges, inputs: Sequence[Sequence[str]]) -> None:
    if ranges := [name for names in inputs for name in names if name not in box.choices]:
        raise OptionError(
            f"{reason}, but {listed(ranges)} is a continuous range of the Box. Give it as a list "
            "of values."
        )


class Menu:
    """A table under a batch's rules. It offers the candidates at the sorted positions `rows`.

    The user's functions always get the whole table.
    """

    def __init__(self, table: Table, rules: Rules) -> None:
        self.table, self.rules, first = table, rules, rules.first
        self.left = CandidateUsage(table, first, rules.used).left
        self.rows = np.arange(len(self.left))
        self._first = self._terms(first)
        self.possible = self.left if callable(first.allowed) else self._first[0]
        """The candidates that some pick of the batch may be allowed."""
        self.tally = rules.tally(table.columns)

    def _terms(self, constraints: Constraints) -> tuple[np.ndarray, np.ndarray]:
        free = constraints.mask(self.table) & self.left
        return free, constraints.costs(self.table, free)

    def narrowed(self, rows: np.ndarray) -> "Menu":
        """Return the menu that offers only the candidates at these positions in the table."""
        menu = copy.copy(self)
        menu.rows = np.unique(rows)
        return menu

    def barring(self, rows: np.ndarray) -> "Menu":
        """Return the menu with the same places, on which these rows of the table are never free."""
        menu = copy.copy(self)
        open_rows = ~np.isin(np.arange(len(self.left)), rows)
        menu.left = self.left & open_rows
        menu.possible = self.possible & open_rows
        menu._first = self._first[0] & open_rows, self._first[1]
        return menu

    def blind(self) -> "Menu":
        """Return the menu on which the user's functions see no earlier picks."""
        menu = copy.copy(self)
        fixed = replace(self.rules.first, allowed=None, cost=None)
        menu.rules = replace(self.rules, constraints=lambda picks: fixed)
        return menu

    def sweeps(self) -> list[np.ndarray]:
        """Return keys that sort the offered candidates up and down each of the first few inputs."""
        columns = self.offered.columns
        keys = [
            x.astype(float) if x.dtype.kind in "biuf" else levels_of(columns, [name])
            for name, x in columns.items()
            if x.ndim == 1
        ]
        return [sign * key for key in keys if np.ptp(key) for sign in (1, -1)][:MAX_SWEEPS]

    @property
    def offered(self) -> Table:
        if len(self.rows) == len(self.left):
            return self.table
        return Table(take(self.table.columns, self.rows), self.table.labels[self.rows])

    def place(self, pick: Pick) -> int:
        """Return where a pick stands among the offered candidates."""
        return int(np.searchsorted(self.rows, pick.index))

    def pick(self, place: int, cost: float, explored: bool = False) -> Pick:
        """Return one of the offered candidates as a pick."""
        index, table = int(self.rows[place]), self.table
        return Pick(
            index, action_at(table.columns, index), table.labels[index], float(cost), explored
        )

    def offer(self, picks: Picks) -> tuple[np.ndarray, np.ndarray]:
        """Return which candidates the next pick may be, and their costs."""
        rules, taken = self.rules, [pick.index for pick in picks]
        terms = self._terms(rules.constraints(picks)) if picks and rules.see_picks else self._first
        whole = len(self.rows) == len(self.left)
        free, costs = terms[0][self.rows], terms[1] if whole else terms[1][self.rows]
        if not rules.first.repeat:
            free &= ~np.isin(self.rows, taken)
        return free if self.tally is None else free & self.tally.open(taken, self.rows), costs

    def capacity(self, picks: Picks = ()) -> int:
        """Return for how many more runs there is room; -1 if the least numbers are out of reach."""
        taken, rows = [pick.index for pick in picks], self.rows[self.possible[self.rows]]
        each = self.rules.size if self.rules.first.repeat else 1
        rows = rows if self.rules.first.repeat else np.setdiff1d(rows, taken)
        return len(rows) * each if self.tally is None else self.tally.capacity(taken, rows, each)

    @property
    def has_dead_ends(self) -> bool:
        return self.tally is not None and self.tally.has_dead_ends

    def choose(
        self, picks: Picks, free: np.ndarray, best: Callable[[np.ndarray], int]
    ) -> int | None:
        """Return `best` of the `free` places, but none after which the batch cannot be finished."""
        while free.any():
            place, rest = best(free), self.rules.size - len(picks) - 1
            if not (self.has_dead_ends and rest):
                return place
            if self.capacity([*picks, self.pick(place, 1)]) >= rest:
                return place
            assert self.tally is not None
            free = free & (self.tally.cells[self.rows] != self.tally.cells[self.rows[place]])
        return None

    def in_order(self, picks: Picks) -> list[Pick] | None:
        """Return the picks with their costs, in an order in which each is allowed, or None."""
        ordered, waiting = list[Pick](), list(picks)
        while waiting:
            free, costs = self.offer(ordered)
            if (pick := next((x for x in waiting if free[self.place(x)]), None)) is None:
                return None
            waiting.remove(pick)
            ordered.append(self.pick(self.place(pick), costs[self.place(pick)], pick.explored))
        return ordered

    def settings(self) -> list["Menu"]:
        """Return a menu for each value of the shared inputs that has room for the batch."""
        rules, left, free = self.rules, self.left, self._first[0]
        if not free.any():
            raise NoActionLeft(f"{self._state()}, so none is left.")
        menus = [self]
        if rules.shared:
            rows = self.rows[self.possible]
            groups = pd.Series(rows).groupby(levels_of(self.table.columns, rules.shared)[rows])
            menus = [self.narrowed(x.to_numpy()) for _, x in groups if free[x].any()]
        elif rules.size == 1 and not rules.quotas:
            return menus
        rooms = [menu.capacity() for menu in menus]
        if max(rooms) < rules.size:
            causes = [self._state()] * bool(
                not (left & self.possible).all() or not rules.first.repeat
            )
            causes += [f"per allows {' and '.join(map(str, rules.quotas))}"] * bool(rules.quotas)
            causes += [f"all runs share one {listed(rules.shared)}"] * bool(rules.shared)
            causes += map(str, rules.plots)
            result = f"leaves {max(rooms)}: too few for" if max(rooms) >= 0 else "cannot be met by"
            raise NoActionLeft(f"{', and '.join(causes)}, which {result} a batch of {rules.size}.")
        return [menu for menu, room in zip(menus, rooms, strict=True) if room >= rules.size]

    def _state(self) -> str:
        used, barred = np.sum(~self.left), np.sum(self.left & ~self._first[0])
        failed = np.sum(self.left & ~self.rules.first.failures.spare(self.table.columns))
        counts = f"{used} are used{f', {failed} have failed' * bool(failed)} and {barred - failed}"
        ordering = self.rules.first.ordering
        past = f", or do not come after the last {ordering.name!r}" if ordering else ""
        return f"Of {len(self.left)} candidates, {counts} not allowed{past}"


def dead_end(rules: Rules, picks: int) -> NoActionLeft:
    """Return the error for a batch that the rules ended early."""
    notes = [f" per asks for {quota}." for quota in rules.quotas]
    notes += [f" shared says that {plots}." for plots in rules.plots]
    if (ordering := rules.first.ordering) is not None:
        return NoActionLeft(
            f"Only {picks} more runs were found that are allowed and whose {ordering.name!r} "
            f"rises: too few for a batch of {rules.size}.{''.join(notes)}"
        )
    if rules.see_picks or not notes:
        notes.append(" The function `allowed` finds the earlier picks in planner.pending.")
    return NoActionLeft(
        f"After {picks} picks no candidate is allowed and left, and no other way was found to "
        f"fill a batch of {rules.size}.{''.join(notes)}"
    )


def located(table: Table, picks: Picks) -> tuple[Table, list[Pick]]:
    """Return the picks as rows of a table, and that table with rows added for any that it lacks."""
    found = []
    for pick in picks:
        row = pick.index
        if not matches(take(table.columns, slice(row, row + 1)), pick.action).any():
            row = int(np.append(matches(table.columns, pick.action), True).argmax())
        if row == len(table.labels):
            own = stack([pick.action])
            columns = {x: np.concatenate([column, own[x]]) for x, column in table.columns.items()}
            table = replace(table, columns=columns, labels=pd.RangeIndex(row + 1))
        found.append(replace(pick, index=row, label=table.labels[row]))
    return table, found
