"""The mean of an outcome given each particle, for any family."""

import numpy as np

from pymc_infoplan.estimators.dependence.binning import quantiles
from pymc_infoplan.estimators.dependence.densities import listed_probs, node_probs
from pymc_infoplan.estimators.estimator import simulated
from pymc_infoplan.estimators.outcomes import tail_heavy_edges
from pymc_infoplan.estimators.predictive.base import Predictive

REPLICATES, STRATA = 32, 128
MAX_REPLICATES = 1024
PRECISION = 0.03
"""A simulated mean's error, as a share of the spread of the means, at which simulation stops."""


def means_of(predictive: Predictive, particles: int, seed: int) -> np.ndarray:
    """Return the means (A, Y, N): by a formula, a sum, a quadrature rule, or else simulation."""
    if (known := predictive.means()) is not None:
        return np.broadcast_to(known, (predictive.actions, predictive.size, particles))
    weights = np.full(particles, 1 / particles)
    if (listed := listed_probs(predictive, weights)) is not None and listed.whole.all():
        return np.asarray(
            listed.outcomes.mT @ listed.probs / listed.probs.sum(axis=1, keepdims=True)
        )
    sources = np.tile(np.arange(particles), REPLICATES)

    def draw(turn: int) -> np.ndarray:
        draws = simulated(predictive, sources, seed + turn)
        return draws.reshape(len(draws), REPLICATES, particles, -1).swapaxes(2, 3)

    draws = draw(0)
    means, noise = draws.mean(axis=1), draws.var(axis=1, ddof=1).mean(axis=2)
    exact, serves = means, np.zeros(len(means), dtype=bool)
    if predictive.size == 1:
        exact, serves = _by_strata(predictive, np.sort(draws.reshape(len(draws), -1)), weights)
    turns = 1
    while turns * REPLICATES < MAX_REPLICATES:
        if np.all((noise / (turns * REPLICATES) <= PRECISION**2 * means.var(axis=2))[~serves]):
            break
        means, turns = (turns * means + draw(turns).mean(axis=1)) / (turns + 1), turns + 1
    return np.where(serves[:, None, None], exact, means)


def _by_strata(
    predictive: Predictive, ordered: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Reweight strata of sorted draws (A, n) for each particle. Also return where that serves."""
    count = ordered.shape[1]
    ends = np.unique(np.round(count * tail_heavy_edges(STRATA)))
    nodes = quantiles(ordered, (ends[:-1] + ends[1:]) / (2 * count))
    probs, serves = node_probs(predictive, nodes, np.diff(ends) / count, weights)
    centre = ordered[:, count // 2, None]
    values = np.add.reduceat(ordered - centre, ends[:-1].astype(int), axis=1) / np.diff(ends)
    return centre[..., None] + values[:, None] @ probs, serves
