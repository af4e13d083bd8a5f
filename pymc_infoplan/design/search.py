"""Find the action of highest utility: in a table by racing, and in a Box by local search.

A Box is covered by a Sobol sequence. A small one is then searched at random around its best points,
at many scales. In a large one, or along the edge of a rule, such steps seldom gain, so the search
climbs from several points, until two climbs agree. All scores of one search share their random
numbers, so differences between candidates are more precise than the scores themselves.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.stats import qmc

from pymc_infoplan.core.progress import progress
from pymc_infoplan.core.runs import Columns, action_at, take
from pymc_infoplan.design.boundary import Boundary
from pymc_infoplan.design.box import Ranges
from pymc_infoplan.design.climb import Climb, LogUtility, Summit
from pymc_infoplan.design.constraints import Constraints
from pymc_infoplan.design.racing import Race
from pymc_infoplan.design.region import Region
from pymc_infoplan.design.tables import Table
from pymc_infoplan.design.utility import NEGLIGIBLE, Scores, p_best_of, ranking_of, reach_of
from pymc_infoplan.eig.estimate import Estimate, concatenate
from pymc_infoplan.eig.value.stakes import Valuation
from pymc_infoplan.errors import warn

MAX_FINALISTS = 6
CLIMB_FROM = 7
"""The dimensions from which random steps are not tried."""
MIN_CLIMBS, MAX_CLIMBS = 3, 12
AGREED, DOUBTFUL = 0.01, 0.05
"""The search ends once its two best climbs are as close as the first, in log utility. If they are
never as close as the second, it warns."""


@dataclass(frozen=True, eq=False)
class Choice:
    """Scored candidates, and the one that was picked."""

    table: Table
    estimate: Estimate
    """For a table it is condensed: it has each score's error, and no covariance."""
    costs: np.ndarray
    utility: np.ndarray
    """What `ranking_of` gives; -inf where a candidate may not be chosen."""
    p_best: Callable[[], np.ndarray]
    """Gives each candidate's chance of being the best, which few plans are asked for."""
    index: int
    explored: bool = False

    @property
    def action(self) -> dict[str, Any]:
        return action_at(self.table.columns, self.index)


def _finalists(estimate: Estimate, costs: np.ndarray) -> np.ndarray:
    """Return the roughly best point, and those most likely to beat it and each other.

    Neighbours share their error, so a full score of one speaks for the rest.
    """
    utility, (plain, slope) = ranking_of(estimate, costs), reach_of(estimate, costs)
    influence = estimate.influence * slope[:, None]
    chosen, spread = [int(np.argmax(utility))], np.full(len(costs), np.inf)
    if isinstance(estimate, Valuation):
        utility = plain - plain.min()
    while len(chosen) < MAX_FINALISTS and np.isfinite(utility[chosen[0]]):
        spread = np.minimum(spread, np.linalg.norm(influence - influence[chosen[-1]], axis=1))
        hope = utility + 2 * spread
        if not hope.max() > (1 + NEGLIGIBLE) * utility[chosen[0]]:
            break
        chosen.append(int(np.argmax(hope)))
    return np.sort(chosen)


def _final(
    scores: Scores, table: Table, rough: Estimate, costs: np.ndarray, polished: Sequence[int]
) -> Choice:
    """Pick among the points of a Box, by full scores of a few, the `polished` among them."""
    estimate, rivals = rough, np.arange(len(costs))
    if scores.can_be_rough:
        rivals = np.union1d(_finalists(rough, costs), np.array(polished, dtype=int))
        estimate = rough.replaced(rivals, scores.score(take(table.columns, rivals)))
    utility = ranking_of(estimate, costs)
    best = int(rivals[np.argmax(utility[rivals])])
    if utility.max() > utility[best]:
        # The search followed the noise in the rough scores upwards. The finalists show how far.
        excess = ranking_of(rough, costs).max() - utility[best]
        lowered = np.minimum(utility - excess, np.nextafter(utility[best], -np.inf))
        utility = np.where(np.isin(np.arange(len(costs)), rivals), utility, lowered)
    p_best = partial(p_best_of, estimate, costs, rivals, costs.max())
    return Choice(table, estimate, costs, utility, p_best, best)


def best_in_table(
    scores: Scores,
    table: Table,
    costs: np.ndarray,
    free: np.ndarray,
    scored: np.ndarray,
    explore: bool,
    progressbar: bool = False,
) -> Choice:
    """Pick among the `free` candidates. Those that are not to be `scored` get NaN."""
    race = Race(scores, table.columns, costs, free, scored, progressbar)
    index = scores.rng.choice(np.flatnonzero(free)) if explore else np.argmax(race.utility)
    return Choice(table, race.estimate, costs, race.utility, race.p_best, int(index), explore)


@dataclass(eq=False)
class BoxSearch:
    """The allowed points of a Box that have been tried, with their rough scores."""

    scores: Scores
    box: Ranges
    constraints: Constraints
    used: Sequence[Mapping[str, Any]]
    check: Callable[[Columns], Columns]

    def __post_init__(self) -> None:
        self.region = Region(self.box, self.constraints, self.used, self.check)
        self.unit, self.costs = np.zeros((0, self.box.dimensions)), np.zeros(0)
        self.parts: list[Estimate] = []
        self.utility = np.zeros(0)
        self._places: dict[tuple[Any, ...], int] = {}

    def add(self, unit: np.ndarray) -> list[int]:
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
            self.parts.append(self.scores.roughly(take(table.columns, free)))
            self.unit = np.concatenate([self.unit, unit[free]])
            self.costs = np.concatenate([self.costs, self.constraints.costs(table, free)[free]])
            self.utility = ranking_of(concatenate(self.parts), self.costs)
        return places

    def around_best(self, count: int, leaders: int) -> np.ndarray:
        """Propose points near the best so far, at scales from a third of the Box to 1/3000."""
        rng, box, utility = self.scores.rng, self.box, self.utility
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


def best_in_box(search: BoxSearch, explore: bool, progressbar: bool = False) -> Choice:
    """Start from a Sobol sample and the earlier actions, and refine the best few."""
    scores, box, size, rng = search.scores, search.box, search.box.dimensions, search.scores.rng
    sobol = qmc.Sobol(size, rng=int(rng.integers(2**62)))
    first = int(np.clip(np.ceil(np.log2(32 * size)), 5, 9))
    thin = len(search.add(box.spread(sobol.random_base2(first)))) < 2**first / 4
    if thin:
        search.add(search.region.sample(min(2**first, max(128, 2 * size)), rng))
    uniform = len(search.unit)
    corners = np.round(rng.random((2 * min(size, 8), size)))
    search.add(np.array([*search.region.earlier(), *corners, *search.around_best(16, 4)]))
    polished = []
    if size >= CLIMB_FROM or box.blends or not _refine(search) or (thin and box.continuous > 1):
        polished = _climb(search, search.unit[:uniform], progressbar)

    table = search.region.table(search.unit)
    choice = _final(scores, table, concatenate(search.parts), search.costs, polished)
    if explore:
        choice = replace(choice, index=int(rng.integers(uniform)), explored=True)
    # The best of many noisy scores is too high, so the winner is scored again.
    winner = np.array([choice.index])
    fresh = choice.estimate.replaced(winner, scores.afresh(take(table.columns, winner)))
    return replace(choice, estimate=fresh)


def _refine(search: BoxSearch) -> bool:
    """Take random steps around the best points. Return whether that is enough."""
    box, size = search.box, search.box.dimensions
    records, patience, refused = [search.utility.max()], 1 + size // 2, 0
    for turn in range(1 + 2 * size if box.continuous else 2):
        count = min(16 * size, 48)
        refused = count - len(search.add(search.around_best(count, 4 if turn < size else 2)))
        records.append(search.utility.max())
        if len(records) > patience and 0 < records[-1] < (1 + NEGLIGIBLE) * records[-1 - patience]:
            break
    gaining = size > 2 and records[-1] > (1 + AGREED) * records[-2]
    return not (gaining or (refused and box.continuous > 2))


def _climb(search: BoxSearch, sample: np.ndarray, progressbar: bool) -> list[int]:
    """Climb on rough scores, and from the best summits on full ones. Return the latter's places."""
    scores, region = search.scores, search.region
    search.add(_landmarks(search.box, sample, scores.rng))
    rough = LogUtility(scores, region, search.costs.max(), rough=True)
    boundary, tried = Boundary(region, sample), search.unit[np.argsort(-search.utility)]
    summits: list[Summit] = []
    with progress("Searching", MAX_CLIMBS, progressbar) as advance:
        for start in _far_apart(tried):
            summits.append(Climb(rough, boundary, start).run())
            summits.sort(key=lambda summit: -summit.value)
            advance(1)
            if len(summits) >= MIN_CLIMBS and summits[0].value - summits[1].value < AGREED:
                break
        search.add(np.array([summit.point for summit in summits]))
        best = summits[:1]
        if scores.can_be_rough:
            full = replace(rough, rough=False)
            finalists = search.unit[_finalists(concatenate(search.parts), search.costs)]
            starts = np.unique([*finalists, *(summit.point for summit in summits)], axis=0)
            starts = starts[np.argsort(-full(starts), kind="stable")[:2]]
            if np.abs(starts[0] - starts[-1]).max() < 0.05:
                starts = starts[:1]
            best = [Climb(full, boundary, start, rough).run() for start in starts]
    _warn(summits, max(best, key=lambda summit: summit.value))
    return search.add(np.array([summit.point for summit in best]))


def _landmarks(box: Ranges, sample: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the centre, and blends of one or two parts: points that a sample is far from."""
    points = [np.where(box.widths > 0, sample.mean(axis=0), sample[0])]
    for name in box.blends:
        axes = range(box.dimensions)[box.axes[name]]
        pairs = rng.permutation(list(itertools.combinations(axes, 2)))[:256]
        for i, parts in enumerate([*([axis] for axis in axes), *pairs]):
            points.append(sample[i % len(sample)].copy())
            points[-1][axes] = 0
            points[-1][parts] = 2
    return np.array(points)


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
