"""Samples of an action's outcomes, over which a mean is taken, and the error of that mean.

Shapes use A actions, K outcomes of Y numbers each, and N particles.
"""

import numpy as np

from pymc_infoplan.core.resampling import systematic
from pymc_infoplan.estimators.estimate import batch_edges
from pymc_infoplan.estimators.estimator import simulated
from pymc_infoplan.estimators.predictive.base import Predictive


class OutcomeSample:
    """Outcomes from `count` particles, of which one is kept from each of some strata.

    For an outcome of one number, the strata are ranges of its sorted values, and are narrow in the
    tails. Without `strata`, every outcome is kept.

    Attributes
    ----------
    values
        (A, K, Y): the outcomes that are kept.
    sources
        (A, K): the particles that produced them.
    shares
        (K,): the share of the predictive distribution that each stands for.
    """

    def __init__(
        self,
        predictive: Predictive,
        weights: np.ndarray,
        count: int,
        strata: int | None,
        rng: np.random.Generator,
    ) -> None:
        self._particles = len(weights)
        self.all_sources = systematic(weights, count, rng.random())
        self.all_values = simulated(predictive, self.all_sources, int(rng.integers(2**62)))
        if strata is None:
            self._order = np.tile(np.arange(count), (predictive.actions, 1))
            edges = np.arange(count + 1)
        else:
            self._order = np.argsort(self.all_values[..., 0], axis=1)
            edges = np.unique(np.round(count * tail_heavy_edges(strata))).astype(int)
        self._widths = np.diff(edges)
        kept = self._order[:, edges[:-1] + rng.integers(self._widths)]
        self.values = np.take_along_axis(self.all_values, kept[..., None], axis=1)
        self.sources = self.all_sources[kept]
        self.shares = self._widths / count

    def influence(self, terms: np.ndarray) -> np.ndarray:
        """Return how the particles, as sources, move the mean of terms (A, K); (A, BATCHES)."""
        centred = (terms - (terms @ self.shares)[:, None]) / len(self.all_sources)
        deviation = np.empty(self._order.shape)
        np.put_along_axis(deviation, self._order, np.repeat(centred, self._widths, axis=1), axis=1)
        return as_sources(deviation, self.all_sources, self._particles)

    def errors_within(self, terms: np.ndarray) -> np.ndarray:
        """Return the sd (A, K) that the choice of each stratum's member gives to that mean.

        A member's term is taken as uniform over the step to the neighbouring strata.
        """
        spread = self.shares * np.sqrt((1 - 1 / self._widths) / 12)
        return np.asarray(np.gradient(terms, axis=1) * spread)


def tail_heavy_edges(strata: int) -> np.ndarray:
    """Return the probabilities (strata + 1,) that bound strata which are narrow in both tails."""
    return np.asarray(np.sin(np.linspace(0, np.pi / 2, strata + 1)) ** 2)


def as_sources(deviation: np.ndarray, sources: np.ndarray, count: int) -> np.ndarray:
    """Credit the deviations (A, S) of outcomes to the batches of their sorted sources."""
    edges = batch_edges(count)
    running = np.pad(np.cumsum(deviation, axis=1), ((0, 0), (1, 0)))
    return np.diff(running[:, np.searchsorted(sources, edges)], axis=1).astype(np.float32)
