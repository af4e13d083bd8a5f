"""Find the action of highest utility in a Box, by local search.

A Box is covered by a Sobol sequence. A small one is then searched at random around its best points,
at many scales. In a large one, or along the edge of a rule, such steps seldom gain, so the search
climbs from several points, until two climbs agree. All scores of one search share their random
numbers, so differences between candidates are more precise than the scores themselves.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.stats import qmc

from pymc_infoplan.core.progress import progress
from pymc_infoplan.core.runs import take
from pymc_infoplan.criteria.objective import Objective
from pymc_infoplan.errors import warn
from pymc_infoplan.estimators.estimate import Estimate, concatenate
from pymc_infoplan.search.choice import Choice, chances_among
from pymc_infoplan.search.climb import NEGLIGIBLE, Climb, LogUtility, Summit
from pymc_infoplan.space.boundary import Boundary
from pymc_infoplan.space.region import Region
from pymc_infoplan.valuation.valuer import Valuer

MAX_FINALISTS = 6
CLIMB_FROM = 7
"""The dimensions from which random steps are not tried."""
MIN_CLIMBS, MAX_CLIMBS = 3, 12
AGREED, DOUBTFUL = 0.01, 0.05
"""The search ends once its two best climbs are as close as the first, in log utility. If they are
never as close as the second, it warns."""


@dataclass(eq=False)
class BoxSearch:
    """The allowed points of a Box that have been tried, with their rough scores."""

    valuer: Valuer
    objective: Objective
    region: Region
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self.box = self.region.box
        self.unit = np.zeros((0, self.box.dimensions))
        self.costs = np.zeros(0)
        self.utility = np.zeros(0)
        self.parts: list[Estimate] = []
        self._places: dict[tuple[Any, ...], int] = {}

    def run(self, landmarks: np.ndarray, explore: bool, progressbar: bool) -> Choice:
        """Start from a Sobol sample, landmarks and the earlier actions, and refine the best."""
        box, size, rng = self.box, self.box.dimensions, self.rng
        sobol = qmc.Sobol(size, rng=int(rng.integers(2**62)))
        first = int(np.clip(np.ceil(np.log2(32 * size)), 5, 9))
        thin = len(self._add(box.spread(sobol.random_base2(first)))) < 2**first / 4
        if thin:
            self._add(self.region.sample(min(2**first, max(128, 2 * size)), rng))
        uniform = len(self.unit)
        corners = np.round(rng.random((2 * min(size, 8), size)))
        self._add(
            np.array([*self.region.earlier(), *landmarks, *corners, *self._around_best(16, 4)])
        )
        polished = []
        if size >= CLIMB_FROM or box.blends or not self._refine() or (thin and box.continuous > 1):
            polished = self._climb(self.unit[:uniform], progressbar)

        choice = self._choice(polished)
        if explore:
            choice = replace(choice, index=int(rng.integers(uniform)))
        # The best of many noisy scores is too high, so the winner is scored again.
        winner = np.array([choice.index])
        fresh = self.valuer.fresh_gains(take(choice.table.columns, winner))
        return replace(choice, estimate=choice.estimate.replaced(winner, fresh))

    def _add(self, unit: np.ndarray) -> list[int]:
        """Score the points that are allowed and new. Return where each allowed one is kept."""
        unit = self.box.nearest(unit)
        table, places = self.region.table(unit), []
        free = self.region.free_in(table)
        flat = [map(tuple, x.reshape(len(unit), -1).tolist()) for x in table.columns.values()]
        for i, row in enumerate(zip(*flat, strict=True)):
            if free[i]:
                free[i] = row not in self._places
                places.append(self._places.setdefault(row, len(self._places)))
        if free.any():
            self.parts.append(self.valuer.rough_gains(take(table.columns, free)))
            self.unit = np.concatenate([self.unit, unit[free]])
            self.costs = np.append(self.costs, self.region.constraints.costs(table, free)[free])
            self.utility = self.objective.ranking(concatenate(self.parts), self.costs)
        return places

    def _around_best(self, count: int, leaders: int) -> np.ndarray:
        """Propose points near the best so far, at scales from a third of the Box to 1/3000."""
        rng, box, utility = self.rng, self.box, self.utility
        top = self.unit[np.argsort(-utility, kind="stable")[:leaders]]
        points = top[np.arange(count) % len(top)]
        scale = 10 ** (-0.5 - 3 * rng.permutation(np.arange(count) + rng.random()) / count)
        moving = rng.random(points.shape) < rng.uniform(0.3, 1.5, (count, 1))
        moving[np.arange(count), rng.integers(box.dimensions, size=count)] = True
        step = scale[:, None] * moving * rng.standard_normal(points.shape)
        # Differences among good points run along a ridge, which no blind step follows.
        elite = self.unit[np.argsort(-utility, kind="stable")[: 4 * leaders]]
        along = elite[rng.integers(len(elite), size=count)] - points
        follows = rng.random((count, 1)) < 0.25
        step = np.where(follows, rng.normal(0, 1, (count, 1)) * along + step / 30, step)
        points = np.clip(points + step, 0, 1)
        switch = (rng.random(points.shape) < 0.2) & (np.arange(box.dimensions) >= box.continuous)
        return np.where(switch, rng.random(points.shape), points)

    def _refine(self) -> bool:
        """Take random steps around the best points. Return whether that is enough."""
        box, size = self.box, self.box.dimensions
        records, patience, refused = [self.utility.max()], 1 + size // 2, 0
        for turn in range(1 + 2 * size if box.continuous else 2):
            count = min(16 * size, 48)
            refused = count - len(self._add(self._around_best(count, 4 if turn < size else 2)))
            records.append(self.utility.max())
            earlier = records[-1 - patience] if len(records) > patience else 0
            if 0 < records[-1] < (1 + NEGLIGIBLE) * earlier:
                break
        # On a narrow ridge few random steps survive, so each input also tries both its ends.
        best = self.unit[np.argmax(self.utility)]
        self._add(np.concatenate([np.where(np.eye(size), end, best) for end in (0.0, 1.0)]))
        gaining = size > 2 and records[-1] > (1 + AGREED) * records[-2]
        return not (gaining or (refused and box.continuous > 2))

    def _climb(self, sample: np.ndarray, progressbar: bool) -> list[int]:
        """Climb on rough scores, and then on full ones. Return the places of the last summits."""
        rough = LogUtility(self.valuer, self.objective, self.region, self.costs.max(), rough=True)
        boundary, tried = Boundary(self.region, sample), self.unit[np.argsort(-self.utility)]
        summits: list[Summit] = []
        with progress("Searching", MAX_CLIMBS, progressbar) as advance:
            for start in _far_apart(tried):
                summits.append(Climb(rough, boundary, start, self.rng).run())
                summits.sort(key=lambda summit: -summit.value)
                advance(1)
                if len(summits) >= MIN_CLIMBS and summits[0].value - summits[1].value < AGREED:
                    break
            self._add(np.array([summit.point for summit in summits]))
            best = summits[:1]
            if self.valuer.can_be_rough:
                full = replace(rough, rough=False)
                starts = np.unique(
                    [*self.unit[self._finalists()], *(x.point for x in summits)], axis=0
                )
                starts = starts[np.argsort(-full(starts), kind="stable")[:2]]
                if np.abs(starts[0] - starts[-1]).max() < 0.05:
                    starts = starts[:1]
                best = [Climb(full, boundary, start, self.rng, rough).run() for start in starts]
        _warn(summits, max(best, key=lambda summit: summit.value))
        return self._add(np.array([summit.point for summit in best]))

    def _finalists(self) -> np.ndarray:
        """Return the roughly best point, and those most likely to beat it and each other.

        Neighbours share their error, so a full score of one speaks for the rest.
        """
        estimate, costs = concatenate(self.parts), self.costs
        standing = self.objective.weighed(
            estimate.ranking_score, estimate.floor, costs, costs.max()
        )
        standing = standing - min(standing.min(), 0)
        influence = estimate.influence * self.objective.slope(costs)[:, None]
        chosen, spread = [int(np.argmax(self.utility))], np.full(len(costs), np.inf)
        while len(chosen) < MAX_FINALISTS and np.isfinite(standing[chosen[0]]):
            spread = np.minimum(spread, np.linalg.norm(influence - influence[chosen[-1]], axis=1))
            hope = standing + 2 * spread
            if not hope.max() > (1 + NEGLIGIBLE) * standing[chosen[0]]:
                break
            chosen.append(int(np.argmax(hope)))
        return np.sort(chosen)

    def _choice(self, polished: Sequence[int]) -> Choice:
        """Pick by the full scores of a few points, the `polished` among them."""
        table, costs = self.region.table(self.unit), self.costs
        estimate, rivals = concatenate(self.parts), np.arange(len(costs))
        if self.valuer.can_be_rough:
            rivals = np.union1d(self._finalists(), np.array(polished, dtype=int))
            estimate = estimate.replaced(rivals, self.valuer.gains(take(table.columns, rivals)))
        utility = self.objective.ranking(estimate, costs)
        best = int(rivals[np.argmax(utility[rivals])])
        if utility.max() > utility[best]:
            # The search followed the noise in the rough scores upwards. The finalists show how far.
            excess = self.utility.max() - utility[best]
            lowered = np.minimum(utility - excess, np.nextafter(utility[best], -np.inf))
            utility = np.where(np.isin(np.arange(len(costs)), rivals), utility, lowered)
        known = estimate.take(rivals), costs, rivals, costs.max()
        p_best = partial(chances_among, self.objective.p_best, *known)
        return Choice(table, estimate, costs, utility, p_best, best, self.valuer.method)


def _far_apart(points: np.ndarray) -> list[np.ndarray]:
    """Return the first of the points, and later ones that are not close to those before."""
    near = np.median(np.linalg.norm(points - points[0], axis=1)) / 2
    chosen: list[np.ndarray] = []
    while len(points) and len(chosen) < MAX_CLIMBS:
        chosen.append(points[0])
        points = points[np.linalg.norm(points - points[0], axis=1) > near]
    return chosen


def _warn(summits: Sequence[Summit], best: Summit) -> None:
    if not best.converged:
        cause = "its score was still rising when it stopped"
    elif len(summits) > 1 and summits[0].value - summits[1].value > DOUBTFUL:
        cause = "no second start came near the best score"
    elif summits[0].value < np.log(1e-12):
        cause = "no action that it tried teaches anything"
    else:
        return
    warn(
        f"The search of the Box has not converged: {cause}, so a much better action may exist. "
        "Narrow the Box, put a range that spans orders of magnitude on a log scale, or give a "
        "table of candidates."
    )
