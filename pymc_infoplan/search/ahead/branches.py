"""The actions with which each of some sequences may go on.

Rules that are arrays, and the order of an input, are applied to all sequences at once. The user's
functions are called for each sequence, and find its steps among the pending runs.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pymc_infoplan.core.runs import Columns, action_at, length, stack, take
from pymc_infoplan.search.ahead.proposals import Hints, Proposals
from pymc_infoplan.search.choice import Choice
from pymc_infoplan.space.box import Box
from pymc_infoplan.space.carry import Carries, repeated
from pymc_infoplan.space.constraints import Constraints, unused
from pymc_infoplan.space.failures import Failures
from pymc_infoplan.space.rules import Pick, Picks, Rules
from pymc_infoplan.space.tables import Table
from pymc_infoplan.space.tally import Tally


@dataclass(frozen=True, eq=False)
class Outlook:
    """What a sequence depends on, beside the rules."""

    horizon: int
    carries: Carries
    candidates_after: Callable[[Picks], Table | Box] | None
    """The user's function for the actions, if there is one."""
    earlier_value: float
    earlier_cost: float
    """What the study's earlier runs were expected to give, and what they cost. A sequence is chosen
    for the whole study's value per unit cost, so that planning again keeps a good route."""


@dataclass(frozen=True, eq=False)
class Step:
    """One step of W sequences."""

    actions: Columns
    """With a row for each path of each sequence."""
    places: np.ndarray
    """(W,): positions in the table of candidates."""
    labels: np.ndarray
    costs: np.ndarray

    @classmethod
    def of(cls, pick: Pick) -> "Step":
        """Return one sequence's step, on one path."""
        labels, actions = np.fromiter([pick.label], object), stack([pick.action])
        return cls(actions, np.array([pick.index]), labels, np.array([pick.cost]))

    def rows(self, index: np.ndarray) -> np.ndarray:
        paths = length(self.actions) // len(self.costs)
        return np.asarray((index[:, None] * paths + np.arange(paths)).ravel())

    def take(self, index: np.ndarray) -> "Step":
        parts = (x[index] for x in (self.places, self.labels, self.costs))
        return Step(take(self.actions, self.rows(index)), *parts)

    def first_paths(self) -> Columns:
        return take(self.actions, slice(None, None, length(self.actions) // len(self.costs)))

    def pick(self, sequence: int) -> Pick:
        place, cost = int(self.places[sequence]), float(self.costs[sequence])
        return Pick(place, action_at(self.first_paths(), sequence), self.labels[sequence], cost)


@dataclass(frozen=True, eq=False)
class Children:
    """Up to K actions for each of W sequences, as rows of one table."""

    table: Table
    places: np.ndarray
    """Each row's position among the candidates."""
    which: np.ndarray
    """(W, K), as are the next two."""
    free: np.ndarray
    costs: np.ndarray

    @classmethod
    def only(cls, step: Step) -> "Children":
        """Return the one child that takes this step."""
        table = Table(step.first_paths(), pd.Index(step.labels))
        return cls(
            table, step.places, np.zeros((1, 1), int), np.ones((1, 1), bool), step.costs[None]
        )


class Branches:
    """`singles` holds the first step's candidates, each scored on its own."""

    def __init__(
        self,
        rules: Rules,
        candidates: Table | Box,
        outlook: Outlook,
        singles: Choice,
        rng: np.random.Generator,
    ) -> None:
        self.rules = rules
        self.outlook = outlook
        self.proposals = Proposals.of(candidates, first=True)
        self._counts = bool(rules.quotas or rules.plots)
        self.one_by_one = bool(rules.see_picks or self._counts or outlook.candidates_after)
        self.present = {name: singles.table.columns[name][:1] for name in outlook.carries}
        self._hints = Hints(rules, singles, bool(self.present), self.one_by_one, rng)

    def longest(self) -> int:
        """Return the horizon, or fewer steps if a table is sure to run out before."""
        horizon, varies = self.outlook.horizon, self.outlook.candidates_after
        return horizon if varies else self.proposals.longest(self.rules, horizon)

    def near(self, picks: Picks, scale: float) -> "Branches":
        """Return branches that prefer actions within this share of the range of a sequence's."""
        other = copy.copy(self)
        other._hints = replace(self._hints, guide=picks, scale=scale)
        return other

    def of(self, steps: Sequence[Step], carried: Columns, most: int) -> Children:
        """Return the children of sequences, whose first paths are in the states `carried`."""
        proposals, later = self.proposals, self.outlook.candidates_after
        pool = proposals.pool(self._hints, len(steps), most, ())
        if not self.one_by_one:
            terms = self._terms(pool, steps, self.rules.first, proposals.is_fixed)
            return self._chosen(pool, *terms, most)
        parts = []
        for sequence in range(len(steps[0].costs) if steps else 1):
            own = [step.take(np.array([sequence])) for step in steps]
            picks = [step.pick(0) for step in own]
            if picks and later:
                proposals = Proposals.of(later(picks), first=False)
            if picks and not proposals.is_fixed:
                pool = proposals.pool(self._hints, len(steps), most, picks)
            constraints = self.rules.constraints(picks) if picks else self.rules.first
            state = repeated(take(carried, slice(sequence, sequence + 1)), len(pool[0].labels))
            terms = self._terms(pool, own, constraints, proposals.is_fixed, state)
            parts.append(self._chosen(pool, *terms, most))
        return _joined(parts, shared=proposals.is_fixed and not later)

    def _terms(
        self,
        pool: tuple[Table, np.ndarray],
        steps: Sequence[Step],
        constraints: Constraints,
        is_fixed: bool,
        state: Columns | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return which of a pool's rows each sequence may take, (W, P), and their costs (P,)."""
        (table, order), rules = pool, self.rules
        seen = replace(table, columns=table.columns | (state or {}))
        now = table.columns | repeated(self.present, len(table.labels))
        free = replace(constraints, failures=Failures()).mask(seen) & rules.first.failures.spare(
            now
        )
        chosen = {x: column for x, column in now.items() if x not in self.present}
        earlier = [step.first_paths() for step in steps]
        if not constraints.repeat:
            free &= unused(now, [run.action for run in rules.used])
        if self._counts:
            both = {x: np.concatenate([*(y[x] for y in earlier), chosen[x]]) for x in chosen}
            rows = len(steps) + np.arange(len(free))
            tally, taken = Tally(rules.size, rules.quotas, rules.plots, both), range(len(steps))
            free &= tally.open(taken, rows)
            if constraints.ordering is not None:
                ranks = constraints.ordering.ranks(both)
                free &= ranks[rows] <= tally.deadline(taken, ranks)
        costs, chosen = constraints.costs(seen, free)[order], take(chosen, order)
        each = np.tile(free[order], (len(steps[0].costs) if steps else 1, 1))
        if steps and (ordering := constraints.ordering) is not None:
            each &= ordering.ranks(chosen) > ordering.ranks(earlier[-1])[:, None]
        for name in rules.shared if steps else ():
            each &= _equal(earlier[0], chosen, [name])
        for step, actions in zip(steps, earlier, strict=True) if not constraints.repeat else ():
            if is_fixed:
                each &= order != step.places[:, None]
            else:
                each &= ~_equal(actions, chosen, list(chosen))
        return each, costs

    def _chosen(
        self, pool: tuple[Table, np.ndarray], free: np.ndarray, costs: np.ndarray, most: int
    ) -> Children:
        table, order = pool
        preference, offered = np.arange(len(order)), free.any(axis=0)
        if offered.sum() > most and np.ptp(costs[offered]):
            cheapest = np.argsort(np.where(offered, costs, np.inf), kind="stable")
            preference = np.asarray(pd.unique(np.r_[0, cheapest[: most // 4], preference]))
        width = int(np.clip(free.sum(axis=1).max(), 1, most))
        best = preference[np.argsort(~free[:, preference], axis=1, kind="stable")[:, :width]]
        allowed = np.take_along_axis(free, best, axis=1)
        best = np.where(allowed, best, best[np.unravel_index(np.argmax(allowed), best.shape)])
        places, which = np.unique(order[best], return_inverse=True)
        rows = Table(take(table.columns, places), table.labels[places])
        return Children(rows, places, which.reshape(best.shape), allowed, costs[best])


def _equal(first: Columns, second: Columns, names: Sequence[str]) -> np.ndarray:
    """Return which actions of one table agree with which of another in these inputs."""
    same = [np.asarray(first[name][:, None] == second[name]) for name in names]
    return np.asarray(np.all([x.reshape(*x.shape[:2], -1).all(axis=2) for x in same], axis=0))


def _joined(parts: Sequence[Children], shared: bool) -> Children:
    """Put together the children of single sequences. If `shared`, one table served them all."""
    width, sizes = max(x.which.shape[1] for x in parts), [len(x.places) for x in parts]

    def padded(rows: Sequence[np.ndarray], mode: str) -> np.ndarray:
        return np.concatenate([np.pad(x, ((0, 0), (0, width - x.size)), mode) for x in rows])  # type: ignore[call-overload]

    offsets = np.cumsum([0, *sizes[:-1]])
    which = padded([x.which + offset for x, offset in zip(parts, offsets, strict=True)], "edge")
    free, costs = (
        padded([x.free for x in parts], "constant"),
        padded([x.costs for x in parts], "edge"),
    )
    which = np.where(free, which, which[np.unravel_index(np.argmax(free), free.shape)])
    places = np.concatenate([x.places for x in parts])
    keys = places if shared else np.arange(len(places))
    _, first, inverse = np.unique(keys[which], return_index=True, return_inverse=True)
    rows = which.ravel()[first]
    columns = {
        x: np.concatenate([y.table.columns[x] for y in parts]) for x in parts[0].table.columns
    }
    labels = parts[0].table.labels.append([x.table.labels for x in parts[1:]])
    table = Table(take(columns, rows), labels[rows])
    return Children(table, places[rows], inverse.reshape(which.shape), free, costs)
