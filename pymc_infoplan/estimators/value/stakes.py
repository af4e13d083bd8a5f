"""What each choice of a decision is worth under each particle, and estimates of what data add.

With u_d the utility of choice d, an outcome y has the expected value of sample information

    value = E_y[max_d E(u_d | y)] - max_d E(u_d)

The maximum of noisy means is too high, by some b. A choice that is made on one half of the
particles, and valued on the other, is too low by about 2 b. Each estimator gives both figures, and
the value lies a third of the way from the first to the second.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_infoplan.estimators.estimate import BATCHES, Estimate

BIAS_ERROR = 1 / 3
"""The standard error of the correction for bias, as a share of the gap between the two figures."""
NEGLIGIBLE = 1e-4
"""A value below this share of that of perfect information rests on too few particles to count."""


@dataclass(frozen=True, eq=False)
class Stakes:
    """The utilities (N, K) of K choices, under particles whose `weights` (N,) sum to one.

    The particles before `middle` are nearly independent of the others.
    """

    utilities: np.ndarray
    weights: np.ndarray
    middle: int
    doubt: float = 0.0
    """The error of the value of perfect information that the weights' own error gives."""

    def with_uncertain(self, groups: np.ndarray, errors: np.ndarray) -> "Stakes":
        """Return the stakes where the total weight of each group of particles has an error."""
        masses, sums = (
            np.bincount(groups, self.weights * x, len(errors)) for x in (1, self._gains.max(axis=1))
        )
        doubt = np.linalg.norm(errors * sums / np.maximum(masses, 1e-300))
        return replace(self, doubt=float(doubt))

    @property
    def halves(self) -> tuple[slice, slice]:
        return slice(0, self.middle), slice(self.middle, len(self.weights))

    @cached_property
    def _gains(self) -> np.ndarray:
        return self.utilities - self.utilities[:, [np.argmax(self.weights @ self.utilities)]]

    @cached_property
    def perfect(self) -> float:
        """The expected value of perfect information."""
        return float(self.weights @ self._gains.max(axis=1))

    @cached_property
    def scale(self) -> float:
        """The unit of `gains`."""
        return self.perfect or float(np.abs(self._gains).max()) or 1.0

    @cached_property
    def gains(self) -> np.ndarray:
        """(N, K): what each choice gains over the one that is best now, in single precision."""
        return np.clip(self._gains / self.scale, -1e15, 1e15).astype(np.float32)

    @cached_property
    def by_choice(self) -> np.ndarray:
        """`gains` as (K, N)."""
        return np.ascontiguousarray(self.gains.T)

    @cached_property
    def factors(self) -> tuple[np.ndarray, np.ndarray | None]:
        """`gains` as a product (N, r) @ (r, K), if that is much shorter, as on a smooth surface."""
        if not 32 < self.gains.shape[1] <= 1024:
            return self.gains, None
        sizes = np.maximum(np.linalg.norm(gains := self.gains.astype(float), axis=0), 1e-300)
        gains /= sizes
        values, axes = np.linalg.eigh(gains.T @ gains)
        axes = axes[:, np.cumsum(values) > 1e-8]
        if not 0 < axes.shape[1] < len(axes) / 2:
            return self.gains, None
        return (gains @ axes).astype(np.float32), (axes.T * sizes).astype(np.float32)

    def mean_gains(self, weights: np.ndarray, particles: slice) -> np.ndarray:
        """Return ``weights @ gains[particles]``."""
        left, right = self.factors
        found = weights @ left[particles]
        return np.asarray(found if right is None else found @ right)

    def rarest(self, mass: float) -> float:
        """Return the gain that perfect information has on the `mass` where that gain is largest."""
        gains, weights = self._by_gain
        shares = np.clip(mass - np.cumsum(weights) + weights, 0, weights)
        return float(shares @ gains)

    @cached_property
    def _by_gain(self) -> tuple[np.ndarray, np.ndarray]:
        gains = self.gains.max(axis=1)
        order = np.argsort(-gains)
        return gains[order], self.weights[order]

    @cached_property
    def tie(self) -> float:
        """The gap between the two figures for the best mean gain now, which ties widen."""
        first, second = (self.weights[half] @ self.gains[half] for half in self.halves)
        return max(-float(first[second.argmax()] + second[first.argmax()]), 0.0)

    @cached_property
    def best(self) -> np.ndarray:
        """(N,): the same number for particles that have the same best choice."""
        return np.unique(self.utilities.argmax(axis=1), return_inverse=True)[1]

    @cached_property
    def square(self) -> float:
        """One over the effective sample size."""
        return float(self.weights @ self.weights)

    @cached_property
    def relevance(self) -> np.ndarray:
        """(K,): turns squared changes of the mean gains into a share of their variance.

        A choice counts by the sd of its gain, and less the more sds it lies behind the best.
        """
        gains = self.gains.astype(float)
        mean = self.weights @ gains
        variance = self.weights @ (gains - mean) ** 2
        varies = variance > 1e-12 * mean**2
        variance = np.where(varies, variance, 1.0)
        share = varies * np.sqrt(variance) / (1 + mean**2 / variance) ** 2
        return np.asarray(share / (share.sum() or 1.0) / variance)


@dataclass(frozen=True)
class Valuation(Estimate):
    """The value of A actions for a decision, in the units of its utility."""

    promise: np.ndarray
    """The share of the variance of the utilities' differences that an outcome removes.

    It adds up over small runs, where values do not, and so it ranks those that have no value.
    """
    shortfall: np.ndarray
    """How far the value may be too low, where it is only a lower bound. Half is in `unseen`."""
    perfect: np.ndarray
    """The value of perfect information."""
    negligible: np.ndarray

    @property
    def se(self) -> np.ndarray:
        shared = np.einsum("ab,ab->a", self.influence, self.influence, dtype=float)
        return np.asarray(np.sqrt(shared + self.unseen**2))

    @property
    def is_bound(self) -> np.ndarray:
        return self.shortfall > 0

    @classmethod
    def mean_of(cls, parts: Sequence[Estimate]) -> Estimate:
        mean = super().mean_of(parts)
        # Most outcomes settle a decision, and a few conditions may miss those that leave it open.
        missed = np.max([part.value for part in parts], axis=0) / len(parts)
        return replace(mean, unseen=np.hypot(mean.unseen, missed))


@dataclass(frozen=True, eq=False)
class Bracket:
    """Two figures for one value, in the units of `Stakes.gains`."""

    plain: float
    crossed: float
    influence: np.ndarray
    """(BATCHES,), as in `Estimate`."""
    promise: float
    """Beyond what noise could give."""
    unseen: float = 0.0
    shortfall: float = 0.0
    tie: float = 0.0

    @property
    def _for_ties(self) -> float:
        """Between tied choices the crossed figure has no bias, so there it gets half the say."""
        return self.tie / 6 * self.plain / (self.plain + self.tie) if self.plain > 0 else 0.0

    @property
    def value(self) -> float:
        return max(self.plain - (self.plain - self.crossed) / 3 + self._for_ties, 0.0)

    @property
    def noise(self) -> float:
        return float(np.linalg.norm(self.influence))

    @property
    def bias_error(self) -> float:
        return BIAS_ERROR * abs(self.plain - self.crossed) + self._for_ties

    @property
    def se(self) -> float:
        return float(np.linalg.norm([self.noise, self.bias_error, self.unseen, self.shortfall / 2]))

    def valuation(self, stakes: Stakes) -> Valuation:
        """Return it as the estimate of one action, in the units of the utility."""
        scale, least = stakes.scale, stakes.square * (stakes.perfect > 0)
        doubt = stakes.doubt / scale * min(1.0, 2 * np.sqrt(self.value))
        # A value that noise could give is believed sooner if the outcome surely moves the means.
        error = np.linalg.norm([self.noise, self.bias_error, self.unseen])
        floor = max(NEGLIGIBLE, error * (0.5 if self.promise > 0 else 3))
        unseen = np.linalg.norm([self.bias_error, self.unseen, self.shortfall / 2, least, doubt])
        return Valuation.of(
            np.array([scale * min(self.value, stakes.perfect / scale)]),
            scale * self.influence.astype(float).reshape(1, BATCHES),
            samples=len(stakes.weights),
            floor=scale * floor,
            unseen=scale * unseen,
            promise=self.promise,
            shortfall=scale * self.shortfall,
            perfect=stakes.perfect,
            negligible=scale * NEGLIGIBLE,
        )


def beyond_noise(share: float, bias: float, square: float) -> float:
    """Return what is left of a share of variance, to which noise adds a chi-square.

    That has the mean `bias`, of which each degree of freedom gives `square`.
    """
    bias = max(bias, 0.0)
    return max(share - bias - min(12 * bias, 7 * np.sqrt(2 * bias * square)) - 1e-11, 0.0)
