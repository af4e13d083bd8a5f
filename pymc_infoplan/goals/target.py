"""Expected information gain about a target t, a function of the latents x.

The particles are sorted into bins of t, and the score is I(y; bin). Where bins are too coarse, the
chain rule serves instead, with draws of x that share a value of t:

    I(y; t) = I(y; x) - I(y; x | t)
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import stats

from pymc_infoplan.core.resampling import systematic
from pymc_infoplan.core.runs import Columns, length, take
from pymc_infoplan.eig.estimate import RESOLVED_FROM, Estimate, average
from pymc_infoplan.errors import ModelError, OptionError
from pymc_infoplan.goals.goal import Goal
from pymc_infoplan.goals.information import InformationScorer
from pymc_infoplan.posterior.belief import Belief
from pymc_infoplan.problem import Target

MAX_CATEGORIES = 256
CONDITIONAL_COUNTS = (128, 512, 2048)
"""Conditional draws per value of the target; more are taken while the estimate is saturated."""
CONDITIONAL_ERROR = 0.015
"""Conditional draws are grown from one particle, and may miss this share of the first nat."""
RESOLUTION = 2.3
"""Where conditional draws hold the target only roughly, a score of this many nats is a tenth of a
nat too low, and is marked as a lower bound."""


@dataclass(frozen=True)
class TargetInformation(Goal):
    """Learn about some variables, with the others integrated out."""

    names: str | Sequence[str] | None

    def subject(self, belief: Belief) -> Target:
        target = belief.problem.quantities.target(self.names)
        assert target is not None
        return target

    def scorer(self, belief: Belief, seed: int) -> "TargetScorer":
        return TargetScorer(belief, seed, self.subject(belief))

    def is_direct(self, belief: Belief, actions: Columns) -> bool:
        estimate = self.scorer(belief, 0).by_bins(actions)
        return estimate is not None and not estimate.saturated.any()


def bins_of(target: Target, points: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
    """Return each particle's bin of the target, or None if it has too many. Weights are (C, n)."""
    weights = weights.ravel() / len(weights)
    values = np.where(weights[:, None] > 0, target.values(points), 0.0)
    if np.isnan(values).any():
        raise ModelError(f"The target is NaN for {np.isnan(values).any(1).sum()} particles.")
    if target.discrete:
        categories, bins = np.unique(values, axis=0, return_inverse=True)
        if len(categories) <= MAX_CATEGORIES:
            return bins.ravel()
    if values.shape[1] > 1:
        return None
    count = max(2, round(0.63 / np.sqrt(weights @ weights)))
    order = np.argsort(values[:, 0], kind="stable")
    bins = np.empty(len(order), dtype=int)
    bins[order] = np.minimum((np.cumsum(weights[order]) - weights[order] / 2) * count, count - 1)
    return bins


def too_coarse(estimate: Estimate, target: Target, bins: np.ndarray) -> np.ndarray:
    """Return where an outcome leaves few particles in each bin, or resolves less than one."""
    sharp = (estimate.mi > np.log(bins.max() + 1) - 2.2) & (not target.discrete)
    return np.asarray(sharp | (estimate.coarseness > 0.03))


class TargetScorer(InformationScorer):
    """Uses bins where they serve, and conditional draws for the other actions."""

    about_all = False

    def __init__(self, belief: Belief, seed: int, target: Target) -> None:
        super().__init__(belief, seed)
        self.target = target
        self._conditional: dict[int, np.ndarray] = {}

    def _estimate(self, actions: Columns) -> Estimate:
        """Return the information that each action gives about the target."""
        if (estimate := self.by_bins(actions)) is None:
            return self._by_difference(actions)
        doubtful = estimate.saturated
        if self.target.sample_conditional is None or not doubtful.any():
            return estimate
        return estimate.replaced(doubtful, self._by_difference(take(actions, doubtful)))

    def by_bins(self, actions: Columns) -> Estimate | None:
        """Return the information about the target's bin, marked saturated where it is doubtful."""
        if (bins := self._bins) is None:
            return None
        estimate = self._about(actions, self.points, self.weights, self.estimator, self.seed, bins)
        estimate.saturation[:] = too_coarse(estimate, self.target, bins)
        return estimate

    @cached_property
    def _bins(self) -> np.ndarray | None:
        return bins_of(self.target, self.points, self.weights)

    def _by_difference(self, actions: Columns) -> Estimate:
        """Use I(y; target) = I(y; all latents) - I(y; the rest | target)."""
        total = self._about(actions, self.points, self.weights, self.estimator.scaled(4), self.seed)
        draws = self._conditional_draws(CONDITIONAL_COUNTS[0])
        if not np.ptp(draws, axis=1).any():  # the target determines the particle
            return total
        rest = self._given_target(actions, CONDITIONAL_COUNTS[0])
        for count in CONDITIONAL_COUNTS[1:]:
            # Saturation falls in proportion to the count, so a hopeless count is skipped.
            again = rest.saturation > 0.04
            if again.any() and (
                count == CONDITIONAL_COUNTS[-1] or rest.saturation[again].min() < 0.16
            ):
                rest = rest.replaced(again, self._given_target(take(actions, again), count))
        saturation = np.maximum(total.saturation, rest.saturation)
        mi, zeros = np.maximum(total.mi - rest.mi, 0), np.zeros(length(actions))
        if self._is_blurred:
            saturation[mi > RESOLUTION] = 1.0
        excess = np.maximum(total.excess - rest.excess, 0)
        influence = total.influence - rest.influence[:, ::-1]
        # Where the rest saturates, the two terms fall short by amounts that need not cancel.
        biases = CONDITIONAL_ERROR * np.minimum(rest.mi, 1), rest.saturation**2 / 2
        unseen = np.linalg.norm([total.unseen, rest.unseen, *biases], axis=0)
        both = Estimate(mi, influence, saturation, excess, total.samples, zeros, zeros, unseen)
        return replace(both, floor=RESOLVED_FROM * both.se)

    @cached_property
    def _is_blurred(self) -> bool:
        """Whether the target varies within a population of conditional draws, beyond rounding."""
        some = self._conditional_draws(CONDITIONAL_COUNTS[0])[:, :8]
        values = self.target.values(some.reshape(-1, some.shape[2])).reshape(*some.shape[:2], -1)
        within = np.median(np.ptp(values, axis=1), axis=0)
        return bool(np.any(within > 1e-7 * stats.iqr(values[:, 0], axis=0)))

    def _conditional_draws(self, count: int) -> np.ndarray:
        if self.target.sample_conditional is None:
            raise OptionError("This target has too many values to be scored. Choose a scalar.")
        if count not in self._conditional:
            rng = np.random.default_rng([self.seed, count])
            sample = self.points[systematic(self.weights.ravel(), len(self.points), rng.random())]
            self._conditional[count] = self.target.sample_conditional(
                sample, self.belief.history, count, rng
            )
        return self._conditional[count]

    def _given_target(self, actions: Columns, count: int) -> Estimate:
        estimator, equal = self.estimator.scaled(1 / 16), np.full((1, count), 1 / count)
        return average(
            [
                self._about(actions, points, self._merged(points, equal), estimator, self.seed + i)
                for i, points in enumerate(self._conditional_draws(count), start=1)
            ]
        )
