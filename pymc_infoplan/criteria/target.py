"""Expected information gain about a target t, a function of the latents x.

The particles are sorted into bins of t, and the score is I(y; bin). Where bins are too coarse, the
chain rule serves instead, with draws of x that share a value of t:

    I(y; t) = I(y; x) - I(y; x | t)
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy import stats

from pymc_infoplan.core.combinations import Feature, refuse_clashes
from pymc_infoplan.core.resampling import systematic
from pymc_infoplan.core.runs import Columns, take
from pymc_infoplan.criteria.criterion import Approximation, Criterion, Reach
from pymc_infoplan.criteria.gaussian.covariances import Covariances
from pymc_infoplan.criteria.reweighted import Gain
from pymc_infoplan.criteria.scorer import Actions, ParticleScorer
from pymc_infoplan.errors import ModelError, NotGaussian
from pymc_infoplan.estimators.estimate import RESOLVED_FROM, Estimate, average
from pymc_infoplan.estimators.estimator import Estimator
from pymc_infoplan.estimators.predictive.base import Predictive
from pymc_infoplan.inference.belief import Belief
from pymc_infoplan.problem import Target

MAX_CATEGORIES = 256
MAX_SEARCHED_CATEGORIES = 16
"""The search of a design holds few particles for each study, which more categories would split."""
MAX_COARSENESS = 0.03
"""Bins mislead once the correction for having few particles in each passes this many nats."""
CONDITIONAL_COUNTS = (128, 512, 2048)
"""Conditional draws per value of the target; more are taken while the estimate is saturated."""
CONDITIONAL_ERROR = 0.015
"""Conditional draws are grown from one particle, and may miss this share of the first nat."""
RESOLUTION = 2.3
"""Where conditional draws hold the target only roughly, a score of this many nats is a tenth of a
nat too low, and is marked as a lower bound."""


@dataclass(frozen=True)
class TargetInformation(Criterion):
    """Learn about some variables, with the others integrated out."""

    names: str | Sequence[str] | None

    has_rough_scorer = False  # bins need all the particles

    def _target(self, belief: Belief) -> Target:
        target = belief.problem.quantities.target(self.names)
        assert target is not None
        return target

    def at(self, belief: Belief) -> Criterion:
        target, particles = self._target(belief), belief.particles
        if target.sample_conditional is None:
            weights = particles.weights.ravel() / particles.chains
            if bins_of(target, particles.flat, weights) is None:
                refuse_clashes({Feature.SEVERAL_NUMBERS, *belief.problem.features})
        return self

    def gain(self, belief: Belief, points: np.ndarray) -> Gain | None:
        target = self._target(belief)
        values = target.values(points)
        if not target.discrete:
            return partial(_divergence_by_quantile, values[:, 0]) if values.shape[1] == 1 else None
        codes = np.unique(values, axis=0, return_inverse=True)[1].ravel()
        if codes.max() >= MAX_SEARCHED_CATEGORIES:
            return None
        return lambda index, before, after: _divergence_by_bin(codes[index], before, after)

    def scorer(self, belief: Belief, seed: int, rough: bool = False) -> "TargetScorer":
        return TargetScorer(belief, seed, self._target(belief))

    def reach(self, belief: Belief, actions: Columns) -> Reach:
        estimate = self.scorer(belief, 0).by_bins(actions)
        return Reach.SLOW if estimate is None or estimate.saturated.any() else Reach.DIRECT

    def gaussian(self, belief: Belief) -> Approximation:
        target = self._target(belief)
        if target.discrete:
            raise NotGaussian("the target is discrete")
        return lambda around, rough: Covariances.of(around, target.values)


def _divergence_by_quantile(
    values: np.ndarray, index: np.ndarray, before: np.ndarray, after: np.ndarray
) -> np.ndarray:
    """Each study gets bins of equal mass under its own posterior, which may be narrow already."""
    order = np.argsort(values[index], axis=1)
    sorted_weights = np.take_along_axis(before, order, axis=1)
    levels = np.cumsum(sorted_weights, axis=1) - sorted_weights / 2
    bins = np.empty(index.shape, dtype=int)
    np.put_along_axis(bins, order, levels * round(0.75 * np.sqrt(index.shape[1])), axis=1)
    return _divergence_by_bin(bins, before, after)


def _divergence_by_bin(bins: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The divergence of the bins' masses, with the correction for bias of `pairwise.py`."""
    members = (bins[..., None] == np.arange(bins.max() + 1)).astype(after.dtype)
    weighted = before[..., None] * members
    old, squares = before[:, None] @ members, before[:, None] @ weighted
    new = after @ members
    tiny = np.finfo(after.dtype).tiny
    ratio = (new + tiny) / (old + tiny)
    scatter = after**2 @ members - 2 * ratio * (after @ weighted) + ratio * (ratio * squares)
    return np.asarray(np.sum(new * np.log(ratio) - 0.5 * scatter / (new + tiny), axis=2))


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


class TargetScorer(ParticleScorer):
    """Uses bins where they serve, and conditional draws for the other actions."""

    def __init__(self, belief: Belief, seed: int, target: Target) -> None:
        super().__init__(belief, seed, rough=False)
        self.target = target
        self._conditional: dict[int, np.ndarray] = {}

    def __call__(self, actions: Columns) -> Estimate:
        estimate = self.by_bins(actions)
        if estimate is None:
            estimate = self._by_difference(actions)
        elif self.target.sample_conditional is not None and estimate.saturated.any():
            doubtful = estimate.saturated
            estimate = estimate.replaced(doubtful, self._by_difference(take(actions, doubtful)))
        return self._with_tails(actions, estimate)

    def together(self, actions: Actions, effort: float = 1) -> Estimate | None:
        return None if self._bins is None else super().together(actions, effort)

    def by_bins(self, actions: Columns) -> Estimate | None:
        """Return the information about the target's bin, marked saturated where it is doubtful."""
        return None if self._bins is None else super().__call__(actions)

    @cached_property
    def _bins(self) -> np.ndarray | None:
        return bins_of(self.target, self.points, self.weights)

    def _estimate(
        self, predictive: Predictive, weights: np.ndarray, estimator: Estimator
    ) -> Estimate:
        bins = self._bins
        assert bins is not None
        estimate = estimator.estimate(predictive, weights, self.seed, bins)
        # An outcome may leave few particles in each bin, or resolve less than one bin.
        sharp = (estimate.value > np.log(bins.max() + 1) - 2.2) & (not self.target.discrete)
        return replace(estimate, saturation=1.0 * (sharp | (estimate.coarseness > MAX_COARSENESS)))

    def _about_all(
        self, actions: Columns, points: np.ndarray, weights: np.ndarray, effort: float, seed: int
    ) -> Estimate:
        def estimate(predictive: Predictive, weights: np.ndarray, estimator: Estimator) -> Estimate:
            return estimator.estimate(predictive, weights, seed, None)

        return self._each(actions, estimate, points, weights, self.estimator.scaled(effort))

    def _by_difference(self, actions: Columns) -> Estimate:
        """Use I(y; target) = I(y; all latents) - I(y; the rest | target)."""
        draws = self._conditional_draws(CONDITIONAL_COUNTS[0])
        total = self._about_all(actions, self.points, self.weights, 4, self.seed)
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
        value = np.maximum(total.value - rest.value, 0)
        saturation = np.maximum(total.saturation, rest.saturation)
        if self._is_blurred:
            saturation[value > RESOLUTION] = 1.0
        # Where the rest saturates, the two terms fall short by amounts that need not cancel.
        biases = CONDITIONAL_ERROR * np.minimum(rest.value, 1), rest.saturation**2 / 2
        both = Estimate.of(
            value,
            total.influence - rest.influence[:, ::-1],
            saturation=saturation,
            excess=np.maximum(total.excess - rest.excess, 0),
            samples=total.samples,
            unseen=np.linalg.norm([total.unseen, rest.unseen, *biases], axis=0),
        )
        return replace(both, floor=RESOLVED_FROM * both.se)

    @cached_property
    def _is_blurred(self) -> bool:
        """Whether the target varies within a population of conditional draws, beyond rounding."""
        some = self._conditional_draws(CONDITIONAL_COUNTS[0])[:, :8]
        values = self.target.values(some.reshape(-1, some.shape[2])).reshape(*some.shape[:2], -1)
        within = np.median(np.ptp(values, axis=1), axis=0)
        return bool(np.any(within > 1e-7 * stats.iqr(values[:, 0], axis=0)))

    def _conditional_draws(self, count: int) -> np.ndarray:
        assert self.target.sample_conditional is not None
        if count not in self._conditional:
            rng = np.random.default_rng([self.seed, count])
            sample = self.points[systematic(self.weights.ravel(), len(self.points), rng.random())]
            self._conditional[count] = self.target.sample_conditional(
                sample, self.belief.history, count, rng
            )
        return self._conditional[count]

    def _given_target(self, actions: Columns, count: int) -> Estimate:
        equal = np.full((1, count), 1 / count)
        return average(
            [
                self._about_all(actions, points, self._merged(points, equal), 1 / 16, self.seed + i)
                for i, points in enumerate(self._conditional_draws(count), start=1)
            ]
        )
