"""Score a table of candidates, in time and memory that grow in proportion to its length.

Racing gives every candidate of a large table a cheap, rough score, and a full score only to those
within four standard errors of the leader. The covariance of the scores takes 512 bytes a candidate,
and is kept only for the best, among which `p_best` is shared.
"""

from collections.abc import Callable
from dataclasses import fields
from functools import partial

import numpy as np

from pymc_infoplan.core.progress import progress
from pymc_infoplan.core.runs import Columns, take
from pymc_infoplan.design.utility import Scores, p_best_of, ranking_of, reach_of
from pymc_infoplan.eig.estimate import Estimate, concatenate
from pymc_infoplan.eig.value.stakes import Valuation

RACE_FROM = 512
"""Beyond this many candidates, all get a rough score first, and only contenders a full one."""
CHUNK = 8192
"""The candidates that are scored in one call."""
MAX_RIVALS = 8192


class Race:
    """Finds the best of the `free` candidates. Those that are not to be `scored` get NaN."""

    estimate: Estimate
    """Condensed, for every candidate."""

    def __init__(
        self,
        scores: Scores,
        actions: Columns,
        costs: np.ndarray,
        free: np.ndarray,
        scored: np.ndarray,
        progressbar: bool,
    ) -> None:
        self.scores, self.actions, self.costs, self.free = scores, actions, costs, free
        self.progressbar, self.highest = progressbar, costs[free].max()
        self.utility, self.final = np.full(len(costs), -np.inf), np.zeros(len(costs), dtype=bool)
        self._rivals = np.zeros(0, dtype=int)
        self._joint: list[Estimate] = []
        self._score(np.flatnonzero(scored), scored.sum() > RACE_FROM and scores.can_be_rough)
        count = 256
        while (contenders := self._contenders(count)).size:
            self._score(contenders, rough=False)
            count += count // 2
        if isinstance(self.estimate, Valuation):  # only now is it known whether any value counts
            self.utility[free] = ranking_of(self.estimate.take(free), costs[free])

    @property
    def p_best(self) -> Callable[[], np.ndarray]:
        return partial(_chances, self._joint[0], self.costs, self._rivals, self.highest)

    def _score(self, index: np.ndarray, rough: bool) -> None:
        score = self.scores.roughly if rough else self.scores.score
        with progress("Scoring", len(index), self.progressbar and len(index) > CHUNK) as advance:
            for part in np.array_split(index, -(-len(index) // CHUNK)):
                estimate, free = score(take(self.actions, part)), self.free[part]
                if not hasattr(self, "estimate"):
                    self.estimate = _blank(type(estimate), len(self.costs))
                self.estimate.put(part, estimate.condensed())
                utility = ranking_of(estimate, self.costs[part], self.highest, pointwise=True)
                self.utility[part[free]], self.final[part] = utility[free], not rough
                if not rough:
                    self._keep_best(part[free], estimate.take(free))
                advance(len(part))

    def _keep_best(self, index: np.ndarray, estimate: Estimate) -> None:
        rivals = np.concatenate([self._rivals, index])
        kept = np.argsort(-self.utility[rivals], kind="stable")[:MAX_RIVALS]
        kept = kept[np.argsort(rivals[kept])]
        self._rivals, self._joint = rivals[kept], [concatenate([*self._joint, estimate]).take(kept)]

    def _contenders(self, count: int) -> np.ndarray:
        """Return the next to get a full score: none, once the best has one."""
        waiting, utility = self.free & ~self.final, self.utility
        if not waiting.any():
            return np.flatnonzero(waiting)
        (hope, slope), best = reach_of(self.estimate, self.costs), np.argmax(utility)
        if isinstance(self.estimate, Valuation):
            utility = hope
        # A full score may be clear of a floor that hides the rough one.
        hope = np.maximum(hope, utility)
        if self.final[best] and not hope[waiting].max() > utility[best]:
            return np.zeros(0, dtype=int)
        margin = 4 * self.estimate.se * slope
        close = np.flatnonzero(waiting & (hope + margin >= utility[best] - margin[best]))
        return np.sort(close[np.lexsort([-self.utility[close], -hope[close]])[:count]])


def _chances(joint: Estimate, costs: np.ndarray, rivals: np.ndarray, highest: float) -> np.ndarray:
    """Return each candidate's chance of being the best, given the estimate of the `rivals`."""
    chances = np.zeros(len(costs))
    chances[rivals] = p_best_of(joint, costs[rivals], np.arange(len(rivals)), highest)
    return chances


def _blank(kind: type[Estimate], count: int) -> Estimate:
    """Return a condensed estimate of candidates that are not scored."""
    unknown = ("mi", "unseen", "value", "mi_se")
    blank = {x.name: np.full(count, np.nan if x.name in unknown else 0.0) for x in fields(kind)}
    return kind(**blank | {"influence": np.zeros((count, 0)), "samples": np.full(count, np.inf)})
