"""Scored candidates, and the one that was picked."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pymc_infoplan.core.runs import action_at, take
from pymc_infoplan.estimators.estimate import Estimate, concatenate
from pymc_infoplan.space.rules import Pick, Picks, located
from pymc_infoplan.space.tables import Table
from pymc_infoplan.valuation.valuer import Method, Valuer


@dataclass(frozen=True, eq=False)
class Choice:
    """Each array has an entry for each row of the table."""

    table: Table
    estimate: Estimate
    """It has each score's error, and need not have their covariance."""
    costs: np.ndarray
    utility: np.ndarray
    """What the objective ranks by; -inf where a candidate may not be chosen."""
    p_best: Callable[[], np.ndarray]
    """Gives each candidate's chance of being the best, which few plans are asked for."""
    index: int
    method: Method

    @property
    def action(self) -> dict[str, Any]:
        return action_at(self.table.columns, self.index)

    def including(self, picks: Picks, valuer: Valuer) -> tuple["Choice", list[Pick]]:
        """Return the choice with a row for each of some picks, and the picks as those rows."""
        table, picks = located(self.table, picks)
        choice = replace(self, table=table, index=picks[0].index)
        added = len(table.labels) - len(self.costs)
        if not added:
            return choice, picks
        more = valuer.gains(take(table.columns, slice(-added, None)))
        costs = np.append(self.costs, np.zeros(added))
        costs[[pick.index for pick in picks]] = [pick.cost for pick in picks]
        estimate = concatenate([self.estimate.condensed(), more.condensed()])
        utility = np.append(self.utility, valuer.objective.ranking(estimate, costs)[-added:])
        p_best = partial(_padded, self.p_best, added)
        return replace(
            choice, estimate=estimate, costs=costs, utility=utility, p_best=p_best
        ), picks


def _padded(chances: Callable[[], np.ndarray], count: int) -> np.ndarray:
    return np.append(chances(), np.zeros(count))


def chances_among(
    p_best: Callable[..., np.ndarray],
    estimate: Estimate,
    costs: np.ndarray,
    rivals: np.ndarray,
    highest: float,
) -> np.ndarray:
    """Return each candidate's chance of being the best, given the estimate of the `rivals`."""
    chances = np.zeros(len(costs))
    chances[rivals] = p_best(estimate, costs[rivals], highest)
    return chances
