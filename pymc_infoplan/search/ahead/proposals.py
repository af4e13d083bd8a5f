"""Which of a table's rows, or of a Box's points, are tried as a step of some sequences.

Where more actions are allowed than a search can try, it gets the most promising, and others from
all over. A search that refines a sequence gets those near that sequence's own steps.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import qmc

from pymc_infoplan.core.runs import Columns, action_at
from pymc_infoplan.search.choice import Choice
from pymc_infoplan.space.box import Box, Ranges
from pymc_infoplan.space.rules import Menu, Picks, Rules
from pymc_infoplan.space.tables import Table

MAX_CORNERS, MAX_FEATURES = 16, 24
MAX_POOL, THIN_POOL = 2048, 192
"""How many rows of a table are put to rules that are arrays, and points of a Box to functions."""


def features(actions: Columns) -> np.ndarray:
    """Return actions as points of a unit cube, in which similar ones are close."""
    flat = [x.reshape(len(x), -1) for x in actions.values()]
    codes = [
        pd.factorize(x[:, 0].astype(str))[0][:, None] if x.dtype == object else x for x in flat
    ]
    points = np.hstack(codes, dtype=float)
    points = points[:, np.ptp(points, axis=0) > 0][:, :MAX_FEATURES]
    return np.asarray((points - points.min(axis=0)) / np.ptp(points, axis=0))


@dataclass(frozen=True, eq=False)
class Hints:
    """What is known about where good steps lie."""

    rules: Rules
    singles: Choice
    """The first step's candidates, each scored on its own."""
    has_state: bool
    one_by_one: bool
    """Whether the user's functions are called for each sequence."""
    rng: np.random.Generator
    guide: Picks = ()
    """The sequence that is being refined, if any."""
    scale: float = 0.0
    """The share of the range within which it is refined."""
    sobol: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def leaders(self) -> np.ndarray:
        return np.argsort(-self.singles.utility, kind="stable")


class Proposals(ABC):
    """The candidates for a step."""

    count: float
    is_fixed: bool
    """Whether every step is offered the same rows of one table."""

    @staticmethod
    def of(candidates: Table | Box, first: bool) -> "Proposals":
        """`first` says whether these are the candidates of the first step."""
        if isinstance(candidates, Box):
            return BoxProposals(Ranges.of(candidates))
        return TableProposals(candidates, first)

    @abstractmethod
    def pool(self, hints: Hints, depth: int, most: int, picks: Picks) -> tuple[Table, np.ndarray]:
        """Return a table, and its rows that are to be tried, in order of preference.

        About `most` are wanted. `picks` are the steps so far, if one sequence is concerned.
        """

    def longest(self, rules: Rules, horizon: int) -> int:
        """Return the horizon, or fewer steps if the candidates are sure to run out before."""
        return horizon

    @property
    def corners(self) -> int | None:
        """How many corners are worth trying, if there are any."""
        return None

    def is_corner(self, action: Mapping[str, Any]) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class TableProposals(Proposals):
    table: Table
    is_fixed: bool

    @property
    def count(self) -> float:  # type: ignore[override]
        return len(self.table.labels)

    def pool(self, hints: Hints, depth: int, most: int, picks: Picks) -> tuple[Table, np.ndarray]:
        count = len(self.table.labels)
        orders = [hints.rng.permutation(count)]
        if self.is_fixed and hints.guide:
            points = features(self.table.columns)
            own = hints.guide[min(depth, len(hints.guide) - 1)].index
            gaps = np.linalg.norm(points - points[own], axis=1) * (np.arange(count) != own)
            reach = 1 + (hints.scale * count / most) * hints.rng.random(count)
            orders = [np.array([own]), np.argsort(gaps * reach, kind="stable")]
        elif self.is_fixed:
            orders = [hints.leaders[: max(most // 4, 1)], *orders]
        order = pd.unique(np.concatenate(orders))
        return self.table, order if hints.one_by_one else order[: max(MAX_POOL, most)]

    def longest(self, rules: Rules, horizon: int) -> int:
        menu = Menu(self.table, replace(rules, size=horizon))
        room = [horizon, menu.capacity()]
        if (ordering := rules.first.ordering) is not None:
            ranks = ordering.ranks(self.table.columns)[menu.possible]
            room.append(len(np.unique(ranks[ranks > ordering.after])))
        return min(room)


@dataclass(frozen=True, eq=False)
class BoxProposals(Proposals):
    box: Ranges

    count = np.inf
    is_fixed = False

    def pool(self, hints: Hints, depth: int, most: int, picks: Picks) -> tuple[Table, np.ndarray]:
        unit = self._points(hints, depth, max(most, THIN_POOL * hints.one_by_one), picks)
        columns = self.box.at(unit)
        if self.box.choices or hints.one_by_one or not depth:
            columns = hints.rules.check(columns)
        return Table(columns, pd.RangeIndex(len(unit))), np.arange(len(unit))

    @property
    def corners(self) -> int:
        return min(int(2**self.box.dimensions), MAX_CORNERS)

    def is_corner(self, action: Mapping[str, Any]) -> bool:
        point = self.box.locate(action)
        return point is not None and bool(np.isin(point[self.box.widths > 0], (0, 1)).all())

    def _located(self, actions: Sequence[Mapping[str, Any]]) -> np.ndarray:
        points = [point for point in map(self.box.locate, actions) if point is not None]
        return np.reshape(points, (-1, self.box.dimensions))

    def _points(self, hints: Hints, depth: int, count: int, picks: Picks) -> np.ndarray:
        """Return about `count` points of the cube; twice as many if `picks` has a last step."""
        box, rng, size = self.box, hints.rng, self.box.dimensions
        if len(own := self._located([pick.action for pick in hints.guide[depth : depth + 1]])):
            steps = hints.scale * rng.standard_normal((count - 1, size)) * (box.widths > 0)
            steps *= rng.random(steps.shape) < max(0.5, 1 / size)
            return np.r_[own, own + steps]
        if size not in hints.sobol:
            hints.sobol[size] = qmc.Sobol(size, rng=int(rng.integers(2**62))).random_base2(10)
        start = depth * count % 1024 if count < 16 else 0
        spread = box.spread(np.take(hints.sobol[size], start + np.arange(count), 0, mode="wrap"))
        corners = np.round(rng.random((min(MAX_CORNERS, count // 2), size)))
        if 2**size <= max(len(corners), 4):
            corners = np.array(list(itertools.product((0.0, 1.0), repeat=size)))
        # What is best now may also be best later, unless the state has moved on.
        leaders = hints.leaders[: 0 if depth and hints.has_state else count // 8 + 1]
        known = self._located([action_at(hints.singles.table.columns, i) for i in leaders])
        if len(last := self._located([pick.action for pick in picks[-1:]])):
            # A rule may keep each step close to the one before.
            scales = 10 ** rng.uniform(-2.5, -0.5, (count, 1))
            close = last + scales * rng.standard_normal((count, size))
            spread = np.stack([spread, close], axis=1).reshape(-1, size)
            return np.r_[known, corners, last, spread]
        centre = np.full((int(count >= 12), size), 0.5)
        return np.r_[known, corners, centre, spread][: max(count, len(known) + len(corners))]
