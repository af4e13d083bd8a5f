"""Beam search over sequences, with the diversity of dynamic programming.

Each step extends every kept sequence by its allowed actions, and keeps the best few of the results.
The best so far are often the worst placed: they have used up the time, or stayed where it is cheap.
So sequences compete mainly with those that end in a similar action and state, as in the Viterbi
algorithm. A carried state has too many dimensions for that alone. If what a sequence can still gain
is convex in its state, the best one maximises its gain so far plus some linear function of the
state, so the winners under many random slopes are kept too.

Where no more sequences exist than the beam is wide, all are tried.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pymc_infoplan.core.runs import Columns, length, take
from pymc_infoplan.criteria.objective import Objective
from pymc_infoplan.errors import ActionError
from pymc_infoplan.search.ahead.branches import Branches, Children, Step
from pymc_infoplan.search.ahead.paths import Paths, path_shares
from pymc_infoplan.search.ahead.proposals import features
from pymc_infoplan.space.carry import finite_rows, repeated
from pymc_infoplan.space.rules import Pick
from pymc_infoplan.valuation.sequences import SequenceValuer, Totals

GRIDS = (2, 3, 5, 8, 14, 24, 48, 128, 1024)
"""Into how many cells each feature of a last step is divided, from coarse to fine."""
EARLY = 1e-3
"""The weight of the mean score along the way. Of equal sequences, it picks the one that starts
best, since a gain that is always planned for later never comes."""


@dataclass(frozen=True, eq=False)
class Sequences:
    """W sequences of one length."""

    steps: Sequence[Step]
    scores: np.ndarray
    """(W, steps): cumulative."""

    def take(self, index: np.ndarray) -> "Sequences":
        return Sequences([step.take(index) for step in self.steps], self.scores[index])

    @property
    def costs(self) -> np.ndarray:
        return np.asarray(np.sum([step.costs for step in self.steps], axis=0))

    @property
    def worth(self) -> np.ndarray:
        return np.asarray(self.scores[:, -1] + EARLY * self.scores.mean(axis=1))

    def picks(self) -> list[Pick]:
        """Return the first sequence."""
        return [step.pick(0) for step in self.steps]

    def valued(self, valuer: SequenceValuer) -> Totals:
        """Return the totals (W, steps) after each step, as means over the paths."""
        found = valuer.along([step.actions for step in self.steps])
        each = found.mapped(lambda x: x.reshape(len(self.scores), -1, x.shape[1]))
        shares = path_shares(each.value.shape[1])
        means = each.mapped(lambda x: shares @ x)
        spread = np.sqrt(shares**2 @ (each.value - means.value[:, None]) ** 2)
        return replace(means, se=np.hypot(means.se, spread))


@dataclass(frozen=True, eq=False)
class Beam:
    """A search that keeps `width` sequences, and tries at least `each` actions after each."""

    branches: Branches
    paths: Paths
    valuer: SequenceValuer
    width: int
    each: int
    objective: Objective

    def grow(self, horizon: int, first: Step | None) -> Iterator[tuple[Sequences, np.ndarray]]:
        """Yield the kept sequences of each length, and which of them cannot go on.

        `first` is the only first step, if that is not to be chosen.
        """
        paths, valuer, now = self.paths.count, self.valuer, Sequences([], np.zeros((1, 0)))
        carried = repeated(self.branches.present, paths)
        entries, alive = np.zeros(paths, dtype=int), np.ones(1, dtype=bool)
        for depth in range(horizon):
            children = self._children(now, take(carried, slice(None, None, paths)), first)
            free = children.free & alive[:, None]
            if free.any():
                actions, which = self._actions(children, carried)
                scores, advance = valuer.step(entries, actions, which)
                scores = self.paths.shares @ scores.reshape(len(free), paths, -1)
                free &= np.isfinite(scores)
            if depth:
                yield now, ~free.any(axis=1)
            if not free.any():
                return
            parents, places = self._kept(now, children, carried, scores, free)
            rows = (parents[:, None] * paths + np.arange(paths)).ravel()
            chosen = children.which[parents, places]
            labels = children.table.labels.to_numpy()[chosen]
            own = take(actions, which[rows, places.repeat(paths)])
            step = Step(own, children.places[chosen], labels, children.costs[parents, places])
            before = now.take(parents)
            now = Sequences([*before.steps, step], np.c_[before.scores, scores[parents, places]])
            if depth + 1 < horizon:
                valuer, entries = advance(rows, places.repeat(paths)), np.arange(len(rows))
                carried, alive = self._following(own, depth)
        yield now, np.ones(len(now.scores), dtype=bool)

    def _children(self, now: Sequences, carried: Columns, first: Step | None) -> Children:
        if first is not None and not now.steps:
            return Children.only(first)
        most = self.each * self.width // len(now.scores)
        return self.branches.of(
            now.steps, carried, most if now.steps else min(most, max(4 * self.each, 64))
        )

    def _actions(self, children: Children, carried: Columns) -> tuple[Columns, np.ndarray]:
        """Return the actions to value, and those (W * paths, K) that each path goes on with."""
        if not carried:
            return children.table.columns, children.which
        which = children.which.repeat(self.paths.count, axis=0)
        actions = take(children.table.columns, which.ravel()) | repeated(carried, which.shape[1])
        return actions, np.arange(which.size).reshape(which.shape)

    def _following(self, actions: Columns, depth: int) -> tuple[Columns, np.ndarray]:
        """Return the next states, and which sequences have a usable one on every path."""
        if not (carried := self.paths.following(actions, depth)):
            return {}, np.ones(length(actions), dtype=bool)
        good = finite_rows(carried)
        for name, values in carried.items():
            usable = good.reshape(-1, *(1,) * (values.ndim - 1))
            carried[name] = values if good.all() else np.where(usable, values, actions[name])
        if any(values.dtype.kind != "f" for values in carried.values()):
            try:
                checked = self.branches.rules.check(actions | carried)
            except ActionError as error:
                raise ActionError(
                    f"Step {depth + 1} of a sequence would leave a state that the model cannot "
                    f"take. {error} Rule such steps out with allowed=."
                ) from None
            carried = {name: checked[name] for name in carried}
        return carried, np.asarray(good.reshape(-1, self.paths.count).all(axis=1))

    def _kept(
        self,
        now: Sequences,
        children: Children,
        carried: Columns,
        scores: np.ndarray,
        free: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows and the columns of the children that stay in the beam, best first."""
        parents, places = np.nonzero(free)
        costs = children.costs[free] + (now.costs[parents] if now.steps else 0)
        worth = scores[free] + EARLY * now.scores.sum(axis=1)[parents] / (len(now.steps) + 1)
        outlook = self.branches.outlook
        merits = self.objective.net(outlook.earlier_value + worth, outlook.earlier_cost + costs)
        order = np.argsort(-merits, kind="stable")
        parents, places = parents[order], places[order]
        if len(order) > self.width:
            chosen = {x: c for x, c in children.table.columns.items() if x not in carried}
            where = features(chosen)[children.which[parents, places]]
            leaders = np.arange(self.width // 4 + 1)
            if now.steps and not carried:
                # What later steps can add depends on the earlier ones too.
                earlier = {
                    x: np.concatenate([y.first_paths()[x] for y in now.steps]) for x in chosen
                }
                points = features(earlier)
                centres = points.reshape(len(now.steps), len(now.scores), points.shape[1]).mean(
                    axis=0
                )
                where = np.c_[where, centres[parents]]
            if carried:
                where = np.c_[where, features(carried)[parents * self.paths.count]]
                leaders = _on_the_hull(where, merits[order], self.width)
            kept = _diverse(where, leaders, self.width)
            parents, places = parents[kept], places[kept]
        return parents, places


def _on_the_hull(points: np.ndarray, merits: np.ndarray, width: int) -> np.ndarray:
    """Of points in order of merit, return the first few, and those that some slope would favour."""
    rng, count = np.random.default_rng(0), 4 * width
    slopes = rng.standard_normal((points.shape[1], count))
    slopes *= merits.std() * 10 ** rng.random(count) / np.linalg.norm(slopes, axis=0).clip(1e-12)
    favoured = np.argmax(
        merits[:, None] + (points / points.std(axis=0).clip(1e-9)) @ slopes, axis=0
    )
    return np.asarray(pd.unique(np.r_[: width // 10 + 1, favoured]))[: width - width // 5]


def _diverse(points: np.ndarray, leaders: np.ndarray, count: int) -> np.ndarray:
    """Of points in order of merit, return the leaders and the best of ever finer cells."""
    weights = np.random.default_rng(0).integers(1, 2**40, points.shape[1])
    kept = np.isin(np.arange(len(points)), leaders)
    for grid in GRIDS:
        cells = (points * (grid - 1e-9)).astype(int) @ weights
        best = np.sort(np.unique(cells, return_index=True)[1])
        kept[best[~kept[best]][: count - kept.sum()]] = True
        if kept.sum() >= count:
            return np.flatnonzero(kept)
    order = np.argsort(cells, kind="stable")
    ranks = np.empty(len(points), dtype=int)
    ranks[order] = np.arange(len(points)) - np.searchsorted(cells[order], cells[order])
    return np.sort(np.argsort(np.where(kept, -1, ranks), kind="stable")[:count])
