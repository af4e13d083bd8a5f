"""The utility that a search maximises: expected information gain per unit cost.

A score s has a floor f, below which it cannot be told from Monte Carlo noise. With the cost c,

    utility = s / c                       if s >= f,
    utility = s (s / f)^4 / max(costs)    otherwise,

so that noise is never divided by a small cost.

For a decision, the utility is the value less the cost, where a value below its floor counts as 0.
Ties go to the action of most promise, and so does the pick, per unit cost, if no value counts.
"""

from typing import Protocol

import numpy as np

from pymc_infoplan.core.runs import Columns
from pymc_infoplan.eig.estimate import RESOLVED_FROM, ROUNDING, Estimate, chance_of_best
from pymc_infoplan.eig.value.stakes import Valuation

PLAUSIBLE = 2 / 3
"""`p_best_of` lowers the floor to this share, since a score a little under it may well be real."""
NEGLIGIBLE = 0.003
"""A search of a Box does not pursue gains below this share of the best utility."""


class Scores(Protocol):
    """What a search asks for. An action gets the same score in every call of one method.

    It may also have ``gradient(action, rough)``, which takes a table of one action. That returns
    the derivatives of its `ranking_score` by input, or None, and the search then takes differences.
    """

    rng: np.random.Generator

    @property
    def can_be_rough(self) -> bool:
        """Whether `roughly` is any cheaper than `score`."""

    def score(self, actions: Columns) -> Estimate: ...

    def roughly(self, actions: Columns) -> Estimate: ...

    def afresh(self, actions: Columns) -> Estimate:
        """Score with noise that no choice has seen."""


def utility_of(
    score: np.ndarray, floor: np.ndarray, costs: np.ndarray, highest: float | None = None
) -> np.ndarray:
    """Return score / cost, where a score is above its floor.

    Below it, a score is scaled by (score / floor)**4, so that noise loses to a smaller score that
    is real. It is also charged the `highest` cost, by default that of `costs`.
    """
    floor = np.maximum(floor, RESOLVED_FROM * ROUNDING)
    share = np.minimum(np.abs(score / floor), 1)
    highest = costs.max() if highest is None else highest
    return np.where(score >= floor, score / costs, score * share**4 / highest)


def promise_per_cost(estimate: Valuation, costs: np.ndarray) -> np.ndarray:
    """Return a positive ranking of runs that may be worth something only together."""
    costs = np.maximum(costs / (costs.max() or 1.0), 1e-9)
    return np.asarray((np.nan_to_num(estimate.promise) + 1e-30) / costs)


def ranking_of(
    estimate: Estimate, costs: np.ndarray, highest: float | None = None, pointwise: bool = False
) -> np.ndarray:
    """Return what a search maximises. It is not negative, so that ratios say what is close.

    With `pointwise`, the figures of several calls can be compared.
    """
    if not isinstance(estimate, Valuation):
        return utility_of(estimate.ranking_score, estimate.floor, costs, highest)
    counts = estimate.value > estimate.floor
    if not (pointwise or counts.any()):
        return promise_per_cost(estimate, costs)
    unit = estimate.negligible.max()
    net = (estimate.value * counts - costs) / unit + np.sqrt(estimate.promise)
    return np.asarray(np.exp(np.arcsinh(net)))


def reach_of(estimate: Estimate, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the utility with no regard to floors, and by how much it changes with the score."""
    if isinstance(estimate, Valuation):
        return estimate.value - costs, np.ones(len(costs))
    return estimate.ranking_score / costs, 1 / costs


def p_best_of(
    estimate: Estimate, costs: np.ndarray, rivals: np.ndarray, highest: float
) -> np.ndarray:
    """Return each candidate's chance of having the best utility of the `rivals`."""
    p_best, ranking_score, reach = np.zeros(len(costs)), estimate.ranking_score, 4 * estimate.se
    if isinstance(estimate, Valuation):
        own = estimate.take(rivals)
        net, unit = own.value - costs[rivals], own.negligible.max()
        influence = (own.influence / unit).astype(np.float32)
        p_best[rivals] = chance_of_best(net / unit, influence, own.unseen / unit)
        return p_best
    floor = PLAUSIBLE * estimate.floor
    bounds = np.array([ranking_score - reach, ranking_score + reach])[:, rivals]
    low, high = utility_of(bounds, floor[rivals], costs[rivals], highest)
    rivals = rivals[high >= low.max()]
    ranking_score, reach, floor, costs = (x[rivals] for x in (ranking_score, reach, floor, costs))
    influence, unseen = estimate.influence[rivals], estimate.unseen[rivals]

    def worth(draws: np.ndarray) -> np.ndarray:
        return utility_of(draws, floor[:, None], costs[:, None], highest)

    if np.any(ranking_score - reach < floor):
        p_best[rivals] = chance_of_best(ranking_score, influence, unseen, worth)
    else:
        scale = costs.min() / costs
        influence = influence * scale[:, None].astype(np.float32)
        p_best[rivals] = chance_of_best(ranking_score * scale, influence, unseen * scale)
    return p_best
