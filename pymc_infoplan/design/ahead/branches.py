"""The actions with which each of some sequences may go on.

Rules that are arrays, and the order of an input, are applied to all sequences at once. The user's
functions are called for each sequence, and find its steps among the pending runs. Where more
actions are allowed than a search can try, it gets the most promising and the cheapest, and others
from all over.
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.stats import qmc

from pymc_infoplan.core.runs import Columns, action_at, length, stack, take
from pymc_infoplan.design.box import Box, Ranges
from pymc_infoplan.design.carry import Carries, repeated
from pymc_infoplan.design.constraints import Constraints, unused
from pymc_infoplan.design.failures import Failures
from pymc_infoplan.design.quotas import Tally
from pymc_infoplan.design.rules import Pick, Picks, Rules
from pymc_infoplan.design.search import Choice
from pymc_infoplan.design.tables import Table

MAX_CORNERS, MAX_FEATURES = 16, 24
MAX_POOL, THIN_POOL = 2048, 192
"""How many rows of a table are put to rules that are arrays, and points of a Box to functions."""


@dataclass(frozen=True, eq=False)
class Outline:
    """What links each step to the next, beside the rules."""

    horizon: int
    carries: Carries
    candidates_after: Callable[[Picks], Table | Box] | None
    """The user's function for the actions, if there is one."""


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


def features(actions: Columns) -> np.ndarray:
    """Return actions as points of a unit cube, in which similar ones are close."""
    flat = [x.reshape(len(x), -1) for x in actions.values()]
    codes = [
        pd.factorize(x[:, 0].astype(str))[0][:, None] if x.dtype == object else x for x in flat
    ]
    points = np.hstack(codes, dtype=float)
    points = points[:, np.ptp(points, axis=0) > 0][:, :MAX_FEATURES]
    return np.asarray((points - points.min(axis=0)) / np.ptp(points, axis=0))


class Branches:
    """`singles` holds the first step's candidates, each scored on its own."""

    def __init__(
        self,
        rules: Rules,
        candidates: Table | Box,
        outline: Outline,
        singles: Choice,
        rng: np.random.Generator,
    ) -> None:
        self.rules, self.candidates, self.outline = rules, candidates, outline
        self.singles, self.rng = singles, rng
        self.one_by_one = bool(rules.see_picks or rules.quotas or outline.candidates_after)
        self.present = {name: singles.table.columns[name][:1] for name in outline.carries}
        self._leaders = np.argsort(-singles.utility, kind="stable")
        self._guide: tuple[Picks, float] | None = None
        self._spread: dict[int, np.ndarray] = {}

    def near(self, picks: Picks, scale: float) -> "Branches":
        """Return branches that prefer actions within this share of the range of a sequence's."""
        other = copy.copy(self)
        other._guide = picks, scale
        return other

    def of(self, steps: Sequence[Step], carried: Columns, most: int) -> Children:
        """Return the children of sequences, whose first paths are in the states `carried`."""
        pool = self._pool(self.candidates, len(steps), most, ())
        if not self.one_by_one:
            return self._chosen(pool, *self._terms(pool, steps, self.rules.first), most)
        parts, later = list[Children](), self.outline.candidates_after
        for sequence in range(len(steps[0].costs) if steps else 1):
            own = [step.take(np.array([sequence])) for step in steps]
            picks = [step.pick(0) for step in own]
            candidates = later(picks) if later and picks else self.candidates
            if picks and (later or isinstance(candidates, Box)):
                pool = self._pool(candidates, len(steps), most, picks)
            constraints = self.rules.constraints(picks) if picks else self.rules.first
            state = repeated(take(carried, slice(sequence, sequence + 1)), len(pool[0].labels))
            parts.append(self._chosen(pool, *self._terms(pool, own, constraints, state), most))
        return _joined(parts, shared=not later and isinstance(self.candidates, Table))

    def _pool(
        self, candidates: Table | Box, depth: int, most: int, picks: Picks
    ) -> tuple[Table, np.ndarray]:
        """Return a table, and the rows that are to be tried, in order of preference."""
        if isinstance(candidates, Table):
            order = self._preferred(candidates, depth, most)
            return candidates, order if self.one_by_one else order[: max(MAX_POOL, most)]
        box = Ranges.of(candidates)
        unit = self._points(box, depth, max(most, THIN_POOL * self.one_by_one), picks)
        columns = box.at(unit)
        needs_check = box.choices or self.one_by_one or not depth
        columns = self.rules.check(columns) if needs_check else columns
        return Table(columns, pd.RangeIndex(len(unit))), np.arange(len(unit))

    def _preferred(self, table: Table, depth: int, most: int) -> np.ndarray:
        count = len(table.labels)
        orders = [self.rng.permutation(count)]
        if table is self.candidates:
            orders = [self._leaders[: max(most // 4, 1)], *orders]
        if self._guide is not None and table is self.candidates:
            points = features(table.columns)
            own = self._guide[0][min(depth, len(self._guide[0]) - 1)].index
            gaps = np.linalg.norm(points - points[own], axis=1) * (np.arange(count) != own)
            reach = 1 + (self._guide[1] * count / most) * self.rng.random(count)
            orders = [np.array([own]), np.argsort(gaps * reach, kind="stable")]
        return pd.unique(np.concatenate(orders))

    def _points(self, box: Ranges, depth: int, count: int, picks: Picks) -> np.ndarray:
        """Return about `count` points of the cube; twice as many if `picks` has a last step."""
        rng, size = self.rng, box.dimensions

        def located(actions: Sequence[dict]) -> np.ndarray:
            return np.reshape([x for x in map(box.locate, actions) if x is not None], (-1, size))

        if self._guide is not None:
            guide, scale = self._guide
            if len(own := located([pick.action for pick in guide[depth : depth + 1]])):
                steps = scale * rng.standard_normal((count - 1, size)) * (box.widths > 0)
                steps *= rng.random(steps.shape) < max(0.5, 1 / size)
                return np.r_[own, own + steps]
        if size not in self._spread:
            self._spread[size] = qmc.Sobol(size, rng=int(rng.integers(2**62))).random_base2(10)
        start = depth * count % 1024 if count < 16 else 0
        spread = box.spread(np.take(self._spread[size], start + np.arange(count), 0, mode="wrap"))
        corners = np.round(rng.random((min(MAX_CORNERS, count // 2), size)))
        if 2**size <= max(len(corners), 4):
            corners = np.array(list(itertools.product((0.0, 1.0), repeat=size)))
        # What is best now may also be best later, unless the state has moved on.
        leaders = self._leaders[: count // 8 + 1 if not (depth and self.present) else 0]
        known = located([action_at(self.singles.table.columns, i) for i in leaders])
        if len(last := located([pick.action for pick in picks[-1:]])):
            # A rule may keep each step close to the one before.
            scales = 10 ** rng.uniform(-2.5, -0.5, (count, 1))
            close = last + scales * rng.standard_normal((count, size))
            spread = np.stack([spread, close], axis=1).reshape(-1, size)
            return np.r_[known, corners, last, spread]
        centre = np.full((int(count >= 12), size), 0.5)
        return np.r_[known, corners, centre, spread][: max(count, len(known) + len(corners))]

    def _terms(
        self,
        pool: tuple[Table, np.ndarray],
        steps: Sequence[Step],
        constraints: Constraints,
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
        if rules.quotas and steps:
            both = {x: np.concatenate([*(y[x] for y in earlier), chosen[x]]) for x in chosen}
            rows = len(steps) + np.arange(len(free))
            free &= Tally(rules.quotas, both).open(range(len(steps)), rows)
        costs, chosen = constraints.costs(seen, free)[order], take(chosen, order)
        each = np.tile(free[order], (len(steps[0].costs) if steps else 1, 1))
        if steps and (ordering := constraints.ordering) is not None:
            each &= ordering.ranks(chosen) > ordering.ranks(earlier[-1])[:, None]
        for name in rules.shared if steps else ():
            each &= _equal(earlier[0], chosen, [name])
        for step, actions in zip(steps, earlier, strict=True) if not constraints.repeat else ():
            own = table is self.candidates
            each &= order != step.places[:, None] if own else ~_equal(actions, chosen, list(chosen))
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
