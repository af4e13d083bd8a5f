"""The Gaussian approximation for criteria that add up a loss over many quantities.

Each of M quantities is linearised, with the slopes g. Its loss is a rising function of its variance
g C g', and runs are worth the weighted fall in the losses.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from pymc_infoplan.core.runs import Columns, blocks_of, take
from pymc_infoplan.criteria.gaussian.covariances import MAX_ELEMENTS, Covariances, gains_of
from pymc_infoplan.estimators.estimate import Estimate, concatenate
from pymc_infoplan.inference.gaussian import is_constant

IN_CACHE = 2**16
"""Draws are taken together as long as they give no more numbers than this."""


@dataclass(frozen=True, eq=False, kw_only=True)
class SummedLosses(Covariances):
    """Covariances whose gains are falls in a weighted sum of losses."""

    slopes: np.ndarray
    """(S, D, r, M)."""
    shares: np.ndarray
    """(M,): the quantities' weights."""
    loss: Callable[[np.ndarray], np.ndarray] | None
    """Takes variances (..., M). None means that the quantities are new outcomes with the Fisher
    factors `slopes`, whose loss is their information about the latents, log det(I + g C g') / 2."""
    error: Callable[[np.ndarray], float]
    """Takes each quantity's gain (M,), and gives the error that their weighted sum has besides."""

    def some(self, draws: slice) -> Self:
        return replace(super().some(draws), slopes=self.slopes[draws])

    def side_by_side(self, roots: np.ndarray) -> Self:
        slopes = np.tile(self.slopes, (roots.shape[1], 1, 1, 1))
        return replace(super().side_by_side(roots), slopes=slopes)

    def _losses(self, roots: np.ndarray) -> np.ndarray:
        """Return each quantity's loss, (S, M)."""
        leverages = replace(self, roots=roots).leverages(self.slopes)
        return gains_of(leverages)[0] if self.loss is None else self.loss(leverages[0, :, 0, 0])

    def taught(self, before: np.ndarray, after: np.ndarray, gains: np.ndarray) -> np.ndarray:
        return np.asarray((self._losses(before) - self._losses(after))[None] @ self.shares)

    def mended(self, later: Self, gains: np.ndarray) -> tuple[Self, np.ndarray]:
        later = super().mended(later, gains)[0]
        return later, gains if self.spreads is None else self.taught(self.roots, later.roots, gains)

    @property
    def is_linear(self) -> bool:
        return is_constant(self.slopes.reshape(*self.slopes.shape[:2], -1).mT)

    @cached_property
    def attainable(self) -> float:
        return float(self._losses(self.roots).mean(axis=0) @ self.shares)

    def target_columns(self) -> np.ndarray:
        return np.asarray(self.slopes.any(axis=(0, 2, 3)))

    def misjudged(self, later: Self, value: float) -> tuple[float, float]:
        return 0.0, self.error((self._losses(self.roots) - self._losses(later.roots)).mean(axis=0))

    def each(self, rows: np.ndarray) -> np.ndarray:
        """Return each action's gain (S, A). The rows of an outcome's factor count one by one."""
        runs = _whitened(self.roots[0], rows, noisy=True)
        quantities = _whitened(self.roots[0], self.slopes, noisy=self.loss is None)
        draws, size, rank, count = runs.shape
        runs, numbers = runs.reshape(draws, size, -1).mT, quantities.reshape(draws, size, -1)
        gains, step = [], max(IN_CACHE // (rank * count * numbers.shape[2]), 1)
        for part in (slice(first, first + step) for first in range(0, draws, step)):
            products = np.square(runs[part] @ numbers[part])
            explained = products.reshape(len(products), rank, count, -1).sum(axis=1)
            if self.loss is None:
                logs = np.log1p(-np.minimum(explained, 1 - 1e-15))
                gains.append(logs @ np.tile(self.shares / -2, quantities.shape[2]))
            else:
                left = np.sum(quantities[part, :, :1] ** 2, axis=1)
                gains.append((self.loss(left) - self.loss(left - explained)) @ self.shares)
        return np.concatenate(gains)

    def additions(self, rows: np.ndarray, leverages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gains = np.maximum(self.each(rows).mean(axis=0), 0)
        return gains, self.floor(gains)

    @property
    def work(self) -> float:
        return self.slopes[:, 0].size / (100 if self.loss is None else 30)

    def singles(self, actions: Columns) -> Estimate:
        width = max(self.slopes[0, 0].size, self.around.centres.size)
        blocks = blocks_of(actions, max(MAX_ELEMENTS // width, 1))
        parts = [self.estimate(self.each(self.rows(take(actions, x)))[None]) for x in blocks]
        return concatenate(parts).take(np.argsort(np.concatenate(blocks)))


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
