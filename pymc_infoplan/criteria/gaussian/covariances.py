"""Expected information gain by a Gaussian approximation, for whole designs and large targets.

Around a draw s the posterior has the covariance C_s. Runs with the Fisher matrix G_s' G_s then
teach

    I(y; x) = mean over s of log det(I + G_s C_s G_s') / 2.

For a target t with the Jacobian T_s, the same with the covariance given t is subtracted:

    I(y; t) = I(y; x) - I(y; x | t),        K_s = C_s - C_s T_s' (T_s C_s T_s')^-1 T_s C_s.

This is exact for a linear model with Normal priors and known noise. Elsewhere it is the usual
large-sample approximation (Chaloner and Verdinelli 1995), with a mean over draws in place of one
linearisation. Covariances are held as roots R, with C = R R', which keep their digits where a run
is a million times sharper than the prior.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np

from pymc_infoplan.core.runs import Columns, distinct, length, take
from pymc_infoplan.criteria.gaussian.dispersion import recounted
from pymc_infoplan.criteria.gaussian.folds import missed_share
from pymc_infoplan.criteria.gaussian.spreads import Spreads, given
from pymc_infoplan.errors import NotGaussian
from pymc_infoplan.estimators.estimate import Estimate, batched, concatenate
from pymc_infoplan.inference.gaussian import Neighbourhood, is_constant

Values = Callable[[np.ndarray], np.ndarray]

SIGNS = np.array([1.0, -1.0])
"""Of the information about all latents, and about the rest given the target."""
MAX_ELEMENTS = 2**22
"""The most numbers in the factors of one block of actions."""
DIGITS = 1e-6
"""The relative error that central differences leave."""
SPREAD_ERROR = 0.15
"""The posterior of a hierarchy's spread stays skewed. This share of what is learnt about it counts
as error."""
CHECKED_ELEMENTS = 3
"""How many of a target's numbers are checked for folds."""


@dataclass(frozen=True, eq=False)
class Covariances:
    """The posterior's covariance at S draws, after some runs that have no outcome yet."""

    around: Neighbourhood
    roots: np.ndarray
    """(H, S, D, D): of the latents and, if there is a target, of the latents given it."""
    spreads: Spreads | None
    rank: int = 0
    """How many free numbers the target has."""
    target: Values | None = None

    @classmethod
    def of(cls, around: Neighbourhood, target: Values | None) -> "Covariances":
        """Return the present covariances, for a target given as a function of points."""
        roots, effects = around.roots, around.frame.smooth.effects
        spreads = Spreads(around, effects) if effects else None
        return cls(around, roots[None], spreads).about(target)

    def about(self, target: Values | None) -> "Covariances":
        """Return the same covariances, with another target."""
        around, roots = self.around, self.roots[0]
        if target is None:
            return replace(self, roots=roots[None], rank=0, target=None)
        slopes = around.jacobian(target)
        if not np.isfinite(slopes).all():
            raise NotGaussian("the target has no slope at some particles")
        if not slopes.any():
            raise NotGaussian("the target changes only by steps")
        slopes = _decorrelated(slopes)
        lengths = np.linalg.norm(slopes, axis=2, keepdims=True)
        _, values, axes = np.linalg.svd(slopes / np.maximum(lengths, 1e-300), full_matrices=False)
        used = values > 100 * DIGITS
        both = np.stack([roots, given(roots, axes * used[..., None])])
        return replace(self, roots=both, rank=int(used.sum(axis=1).max()), target=target)

    def some(self, draws: slice) -> Self:
        """Return the covariances at some of the draws, with no correction for spreads."""
        around = self.around
        around = replace(around, centres=around.centres[draws], stretch=around.stretch[draws])
        return replace(self, around=around, roots=self.roots[:, draws], spreads=None)

    def side_by_side(self, roots: np.ndarray) -> Self:
        """Return W sets of roots (H, W, S, D, D) as one at W S draws. It has no `rows`."""
        return replace(self, roots=roots.reshape(len(roots), -1, *roots.shape[3:]))

    def each(self, rows: np.ndarray) -> np.ndarray:
        """Return the gain (S, A) of each action on its own."""
        return np.asarray(np.tensordot(SIGNS[: len(self.roots)], gains_of(self.leverages(rows)), 1))

    def rows(self, actions: Columns) -> np.ndarray:
        """Return the Fisher factors (S, D, r, A) of some actions."""
        return self.around.factors(actions)

    def _blocks(self, actions: Columns) -> list[slice]:
        """Split actions into blocks whose factors fit in memory."""
        most = max(1, MAX_ELEMENTS // (2 * self.around.centres.size))
        return [slice(start, start + most) for start in range(0, length(actions), most)]

    def after_rows(self, rows: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return the covariances after runs with these factors, and linear gains (H, S)."""
        white = rows.reshape(*rows.shape[:2], -1).mT @ self.roots
        prior = np.broadcast_to(np.eye(rows.shape[1]), self.roots.shape)
        upper = np.linalg.qr(np.concatenate([prior, white], axis=2), mode="r")
        gains = np.log(np.abs(np.diagonal(upper, axis1=2, axis2=3))).sum(axis=2)
        roots = self.roots @ np.linalg.inv(upper)
        return replace(self, roots=roots), self.taught(self.roots, roots, gains)

    def taught(self, before: np.ndarray, after: np.ndarray, gains: np.ndarray) -> np.ndarray:
        """Return the gains (H, S) between two roots, given those about the latents."""
        return gains

    def additions(self, rows: np.ndarray, leverages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what each action would add, and the floor below which that may be noise."""
        means = gains_of(leverages).mean(axis=1)
        return np.maximum(SIGNS[: len(means)] @ means, 0), self.floor(means[0])

    @property
    def work(self) -> float:
        """About how many microseconds `additions` takes for a row, beyond its leverages."""
        return 0.0

    def after(self, actions: Sequence[Mapping[str, Any]]) -> tuple[Self, np.ndarray]:
        """Return the covariances after these runs, and their joint gains (H, S)."""
        blocks = [
            (partial(self.around.kept_factors, take(columns, block)), repeats[block])
            for columns, repeats in distinct(actions)
            for block in self._blocks(columns)
        ]
        return self.after_blocks(blocks) if blocks else (self, np.zeros(self.roots.shape[:2]))

    def after_blocks(
        self, blocks: Sequence[tuple[Callable[[], np.ndarray], np.ndarray]]
    ) -> tuple[Self, np.ndarray]:
        """Do as `after`, for blocks of actions that give their factors and have their counts."""
        rows_of = lru_cache(maxsize=1)(lambda place: blocks[place][0]())
        ranks = []

        def told(finished: Covariances | None) -> tuple[Self, np.ndarray]:
            later = self
            total = np.zeros(self.roots.shape[:2])
            for place, (_, repeats) in enumerate(blocks):
                rows = rows_of(place)
                ranks.append(rows.shape[2])
                if finished is not None:
                    rows = recounted(rows, self._outcome_size, self.roots[0], finished.roots[0])
                later, gains = later.after_rows(rows * np.sqrt(repeats))
                total += gains
            return later, total

        linear: tuple[Self, np.ndarray] = told(None)
        return self.mended(*(told(linear[0]) if max(ranks) > self._outcome_size else linear))

    @property
    def _outcome_size(self) -> int:
        return min(example.size for example in self.around.frame.examples.values())

    @property
    def is_linear(self) -> bool:
        """Whether the target has the same slopes at every draw. That of ``abs(a)`` has not."""
        return self.target is None or is_constant(self.around.jacobian(self.target))

    @property
    def attainable(self) -> float:
        """The most that any runs could add."""
        return np.inf

    def target_columns(self) -> np.ndarray:
        """Return which latents (D,) the target depends on."""
        if self.target is None:
            return np.ones(self.roots.shape[2], dtype=bool)
        return np.asarray(self.around.jacobian(self.target).any(axis=(0, 1)))

    def misjudged(self, later: Self, value: float) -> tuple[float, float]:
        """Return what to add to the `value` of runs that lead to `later`, and its error.

        These are the faults of a linearisation that small parts of a design would not show.
        """
        skew = SPREAD_ERROR * min(value, self.about_spreads(later))
        if (target := self.target) is None or self.is_linear:
            return 0.0, skew
        varying = np.flatnonzero(np.ptp(target(self.around.frame.belief.particles.flat[::50]), 0))
        some = varying[np.unique(np.linspace(0, len(varying) - 1, CHECKED_ELEMENTS).astype(int))]
        roots = self.roots[0], later.roots[0]
        missed = [missed_share(partial(_element, target, x), self.around, *roots) for x in some]
        share, doubt = np.mean(missed, axis=0)
        # What is missed about one of several numbers need not be missed about them together.
        shift = share * value * (len(varying) == 1)
        return shift, float(np.hypot(skew, doubt * value - abs(shift) / 2))

    def mended(self, later: Self, gains: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return the results of `after_rows` with what they miss about a hierarchy's spreads."""
        if self.spreads is None:
            return later, gains
        roots, more = self.spreads.corrected(self.roots, later.roots)
        return replace(later, roots=roots), gains + more

    def about_spreads(self, later: "Covariances") -> float:
        """Return what runs that lead to `later` teach about a hierarchy's spreads, if any."""
        if self.spreads is None:
            return 0.0
        old, new = (self.spreads.axes @ x.roots[0] for x in (self, later))
        logs = np.linalg.slogdet(old @ old.mT)[1] - np.linalg.slogdet(new @ new.mT)[1]
        return float(logs.mean()) / 2

    def leverages(self, rows: np.ndarray) -> np.ndarray:
        """Return G C G' for each action, (H, S, r, r, A)."""
        white = self.roots.mT @ rows.reshape(*rows.shape[:2], -1)
        white = white.reshape(-1, *rows.shape)
        return np.asarray(np.einsum("hsdia,hsdja->hsija", white, white))

    def singles(self, actions: Columns) -> Estimate:
        """Return the information of each action on its own."""
        parts = []
        for block in self._blocks(actions):
            rows = self.rows(take(actions, block))
            more = self.spreads.single_gains(self.roots, rows) if self.spreads else 0
            rows = recounted(rows, self._outcome_size, self.roots[0], None)
            parts.append(self.estimate(gains_of(self.leverages(rows)) + more))
        return concatenate(parts)

    def floor(self, whole: np.ndarray) -> np.ndarray:
        """Return the most that noise could add to the score of runs that teach `whole` in all."""
        chance = (self.rank + 8 * np.sqrt(self.rank)) * self.around.frame.noise
        return np.asarray(chance * np.minimum(whole, 0.5) + DIGITS**2 * whole)

    def estimate(self, gains: np.ndarray) -> Estimate:
        """Return the mean of gains (H, S, A), with the error of the draws and of the particles."""
        frame, values = self.around.frame, np.tensordot(SIGNS[: len(gains)], gains, 1).T
        draws, mi = values.shape[1], np.maximum(values.mean(axis=1), 0)
        spread = (values - values.mean(axis=1, keepdims=True)) / np.sqrt(draws * max(draws - 1, 1))
        floor = self.floor(gains[0].mean(axis=0))
        errors = np.sqrt(frame.noise * np.minimum(2 * mi**2, mi)), floor / 3, DIGITS * mi
        unseen = np.linalg.norm(errors, axis=0)
        return Estimate.of(mi, batched(spread), samples=draws, floor=floor, unseen=unseen)


def _element(target: Values, place: int, points: np.ndarray) -> np.ndarray:
    return target(points)[:, place : place + 1]


def _decorrelated(slopes: np.ndarray) -> np.ndarray:
    """Return the slopes (S, k, D) of uncorrelated combinations of a target's T numbers.

    An uncentred intercept is nearly parallel to its slope, and would pass for a copy of it.
    """
    flat = slopes.swapaxes(0, 1).reshape(slopes.shape[1], -1)
    lengths = np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), 1e-300)
    mixtures, sizes, _ = np.linalg.svd(np.transpose(np.linalg.qr((flat / lengths).T, mode="r")))
    real = sizes > DIGITS / 10
    return np.asarray((mixtures[:, : len(sizes)][:, real] / sizes[real]).T @ (slopes / lengths))


def gains_of(leverages: np.ndarray) -> np.ndarray:
    """Return log det(I + leverages) / 2, (H, S, A), by elimination over all actions at once."""
    total = np.zeros(())
    while leverages.shape[2]:
        pivot, column = np.maximum(leverages[:, :, 0, 0], 0), leverages[:, :, 1:, 0]
        total = total + np.log1p(pivot)
        outer = column[:, :, :, None] * (column / (1 + pivot[:, :, None]))[:, :, None]
        leverages = leverages[:, :, 1:, 1:] - outer
    return total / 2
