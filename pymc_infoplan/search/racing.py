"""Score a table of candidates, in time and memory that grow in proportion to its length.

Racing gives every candidate of a large table a cheap, rough score, and a full score only to those
within four standard errors of the leader. The covariance of the scores takes 512 bytes a candidate,
and is kept only for the best, among which `p_best` is shared.
"""

from functools import partial

import numpy as np

from pymc_infoplan.core.progress import progress
from pymc_infoplan.core.runs import take
from pymc_infoplan.criteria.objective import Objective
from pymc_infoplan.estimators.estimate import Estimate, concatenate
from pymc_infoplan.search.choice import Choice, chances_among
from pymc_infoplan.space.tables import Table
from pymc_infoplan.valuation.valuer import Valuer

RACE_FROM = 512
"""Beyond this many candidates, all get a rough score first, and only contenders a full one."""
CHUNK = 8192
"""The candidates that are scored in one call."""
MAX_RIVALS = 8192


class Race:
    """Finds the best of the `free` candidates of a table."""

    def __init__(
        self,
        valuer: Valuer,
        objective: Objective,
        table: Table,
        costs: np.ndarray,
        free: np.ndarray,
    ) -> None:
        self.valuer = valuer
        self.objective = objective
        self.table = table
        self.costs = costs
        self.free = free
        self.highest = costs[free].max()
        self.estimate: Estimate | None = None
        self.utility = np.full(len(costs), -np.inf)
        self.final = np.zeros(len(costs), dtype=bool)
        self._rivals = np.zeros(0, dtype=int)
        self._joint: list[Estimate] = []

    def run(self, scored: np.ndarray, race_from: int = RACE_FROM) -> Choice:
        """Return the choice. Candidates that are not to be `scored` get NaN."""
        rough = scored.sum() > race_from and self.valuer.can_be_rough
        estimate, count = self._score(np.flatnonzero(scored), rough), race_from // 2
        while (contenders := self._contenders(estimate, count)).size:
            self._score(contenders, rough=False)
            count += count // 2
        utility, free = self.utility, self.free
        utility[free] = self.objective.ranking(estimate.take(free), self.costs[free])
        known = self._joint[0], self.costs, self._rivals, self.highest
        p_best = partial(chances_among, self.objective.p_best, *known)
        best = int(np.argmax(utility))
        return Choice(self.table, estimate, self.costs, utility, p_best, best, self.valuer.method)

    def _score(self, index: np.ndarray, rough: bool) -> Estimate:
        """Score some candidates, and return the condensed estimate of all."""
        gains = self.valuer.rough_gains if rough else self.valuer.gains
        shown = self.valuer.question.belief.settings.progressbar and len(index) > CHUNK
        with progress("Scoring", len(index), shown) as advance:
            for part in np.array_split(index, -(-len(index) // CHUNK)):
                estimate, free = gains(take(self.table.columns, part)), self.free[part]
                if self.estimate is None:
                    unknown = np.full(len(self.costs), np.nan)
                    self.estimate = estimate.of(unknown, unseen=np.nan, samples=np.inf)
                self.estimate.put(part, estimate.condensed())
                utility = self.objective.utility(estimate, self.costs[part], self.highest)
                self.utility[part[free]] = utility[free]
                self.final[part] = not rough
                if not rough:
                    self._keep_best(part[free], estimate.take(free))
                advance(len(part))
        assert self.estimate is not None
        return self.estimate

    def _keep_best(self, index: np.ndarray, estimate: Estimate) -> None:
        rivals = np.concatenate([self._rivals, index])
        kept = np.argsort(-self.utility[rivals], kind="stable")[:MAX_RIVALS]
        kept = kept[np.argsort(rivals[kept])]
        self._rivals = rivals[kept]
        self._joint = [concatenate([*self._joint, estimate]).take(kept)]

    def _contenders(self, estimate: Estimate, count: int) -> np.ndarray:
        """Return the next to get a full score: none, once the best has one."""
        objective, costs, waiting = self.objective, self.costs, self.free & ~self.final
        if not waiting.any():
            return np.flatnonzero(waiting)
        best = np.argmax(self.utility)
        standing = objective.weighed(estimate.ranking_score, estimate.floor, costs, self.highest)
        # A full score may be clear of a floor that hides the rough one.
        hope = np.maximum(objective.net(estimate.ranking_score, costs), standing)
        if self.final[best] and not hope[waiting].max() > standing[best]:
            return np.zeros(0, dtype=int)
        margin = 4 * estimate.se * objective.slope(costs)
        close = np.flatnonzero(waiting & (hope + margin >= standing[best] - margin[best]))
        return np.sort(close[np.lexsort([-self.utility[close], -hope[close]])[:count]])
