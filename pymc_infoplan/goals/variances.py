"""Information about predictions by the Gaussian approximation, for whole designs.

With g the Fisher factor of a new outcome y*, and C the covariance around a draw, runs Y teach

    I(Y; y*) = I(y*; x) - I(y*; x | Y) = [log det(I + g C g') - log det(I + g C_Y g')] / 2.

With a threshold, g is the slope of the mean, and the runs leave a share q of its variance. If the
mean is now z standard deviations from the threshold, the entropy of its side is expected to be

    log(2) sqrt(q / s) exp(-c z^2 / s),     s = q + 2 c (1 - q),     c = 1 / (pi log 2),

by the approximation of Houlsby et al. (2011) to the entropy of a probit.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from scipy import special

from pymc_infoplan.core.runs import Columns, by_measure, length, take
from pymc_infoplan.eig.estimate import Estimate, concatenate
from pymc_infoplan.eig.predictive import Predictive
from pymc_infoplan.errors import NotGaussian, OutcomeError
from pymc_infoplan.goals.gaussian import MAX_ELEMENTS, Covariances, gains_of
from pymc_infoplan.goals.inputs import Inputs, predicted
from pymc_infoplan.posterior.belief import Belief
from pymc_infoplan.posterior.gaussian import Neighbourhood

_C = 1 / (np.pi * np.log(2))


@dataclass(frozen=True, eq=False, kw_only=True)
class PredictionCovariances(Covariances):
    """Covariances whose gains concern the predictions at M inputs."""

    slopes: np.ndarray
    """(S, D, r, M). With a threshold they are scaled so that the present variances are one."""
    shares: np.ndarray
    distances: np.ndarray | None
    """(M,): z, if there is a threshold."""

    @classmethod
    def at(cls, around: Neighbourhood, inputs: Inputs) -> "PredictionCovariances":
        """Return the present covariances."""
        roots, belief, distances = around.roots, around.frame.belief, None
        if inputs.threshold is None:
            try:
                slopes = around.factors(inputs.columns)
            except OutcomeError:
                raise NotGaussian("the predicted outcome depends on another") from None
        else:
            means, particles = partial(_means, belief, inputs.columns), belief.particles
            slopes = np.nan_to_num(around.jacobian(means).mT, posinf=0, neginf=0)
            slopes /= np.maximum(np.linalg.norm(roots.mT @ slopes, axis=1, keepdims=True), 1e-300)
            above = particles.weights.ravel() @ (means(particles.flat) > inputs.threshold)
            slopes = slopes[:, :, None]
            distances = special.ndtri(np.clip(above / particles.chains, 1e-9, 1 - 1e-9))
        return cls(
            around, roots[None], None, slopes=slopes, shares=inputs.weights, distances=distances
        )

    def some(self, draws: slice) -> Self:
        return replace(super().some(draws), slopes=self.slopes[draws])

    def side_by_side(self, roots: np.ndarray) -> Self:
        slopes = np.tile(self.slopes, (roots.shape[1], 1, 1, 1))
        return replace(super().side_by_side(roots), slopes=slopes)

    def _entropy(self, left: np.ndarray) -> np.ndarray:
        """Return the entropies of the sides, if these shares (..., M) of the variances are left."""
        assert self.distances is not None
        left = np.clip(left, 0, 1)
        spread = left + 2 * _C * (1 - left)
        return np.asarray(
            np.log(2) * np.sqrt(left / spread) * np.exp(-_C * self.distances**2 / spread)
        )

    def unknown(self, roots: np.ndarray) -> np.ndarray:
        """Return what is still to be learnt about each input, (S, M)."""
        leverages = replace(self, roots=roots).leverages(self.slopes)
        return (
            gains_of(leverages)[0]
            if self.distances is None
            else self._entropy(leverages[0, :, 0, 0])
        )

    def taught(self, before: np.ndarray, after: np.ndarray, gains: np.ndarray) -> np.ndarray:
        return np.asarray((self.unknown(before) - self.unknown(after))[None] @ self.shares)

    def each(self, rows: np.ndarray) -> np.ndarray:
        """Return each action's gain (S, A). The rows of an input's factor count one by one."""
        runs, inputs = (
            _whitened(self.roots[0], rows, True),
            _whitened(self.roots[0], self.slopes, self.distances is None),
        )
        (draws, size, rank, count), gains = runs.shape, []
        for draw in range(draws):
            products = runs[draw].reshape(size, -1).T @ inputs[draw].reshape(size, -1)
            explained = np.square(products, out=products).reshape(rank, count, -1).sum(axis=0)
            if self.distances is None:
                logs = np.log1p(-np.minimum(explained, 1 - 1e-15))
                gains.append(logs @ np.tile(self.shares / -2, inputs.shape[2]))
            else:
                left = np.sum(inputs[draw, :, 0] ** 2, axis=0)
                gains.append((self._entropy(left) - self._entropy(left - explained)) @ self.shares)
        return np.array(gains)

    def additions(self, rows: np.ndarray, leverages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gains = np.maximum(self.each(rows).mean(axis=0), 0)
        return gains, self.floor(gains)

    @property
    def work(self) -> float:
        return self.slopes[:, 0].size / (100 if self.distances is None else 30)

    def singles(self, actions: Columns) -> Estimate:
        count = -(
            -length(actions) * max(self.slopes[0, 0].size, self.around.centres.size) // MAX_ELEMENTS
        )
        blocks = np.array_split(np.arange(length(actions)), min(count, length(actions)))
        return concatenate(
            [self.estimate(self.each(self.rows(take(actions, x)))[None]) for x in blocks]
        )


def _whitened(roots: np.ndarray, rows: np.ndarray, noisy: bool) -> np.ndarray:
    """Return R' G' (S, D, r, A); if `noisy`, that of whitened outcomes."""
    white = (roots.mT @ rows.reshape(*rows.shape[:2], -1)).reshape(rows.shape)
    if not noisy:
        return np.asarray(white)
    rank = rows.shape[2]
    covariance = np.einsum("sdia,sdja->sija", white, white) + np.eye(rank)[..., None]
    for i in range(rank):
        column = covariance[:, i] / np.sqrt(np.maximum(covariance[:, i, i], 1))[:, None]
        white[:, :, i] /= np.maximum(column[:, None, i], 1)
        white[:, :, i + 1 :] -= white[:, :, i, None] * column[:, None, i + 1 :]
        covariance -= column[:, :, None] * column[:, None]
    return np.asarray(white)


def _means(belief: Belief, inputs: Columns, points: np.ndarray) -> np.ndarray:
    """Return the outcome's means (N, M)."""
    found = np.empty((length(inputs), len(points)))
    for kind in by_measure(inputs):
        for index in np.array_split(kind, -(-len(kind) // 32)):
            predictive: Predictive = predicted(belief, points, take(inputs, index))
            if (means := predictive.means()) is None:
                raise NotGaussian("the outcome's mean has no formula")
            found[index] = means[:, 0]
    return found.T
