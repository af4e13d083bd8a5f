"""Expected information gain where one outcome is nearly certain, such as a count of zero.

Simulation meets few of the other outcomes or none, though they carry the information. So the
others are lumped into one event L, whose gain is an exact sum, and by the chain rule

    EIG = EIG of the lumped outcome + P(L) * (mean gain of an outcome in L - gain of L)

Only the last mean is estimated from simulated outcomes.
"""

from dataclasses import replace

import numpy as np

from pymc_infoplan.estimators.estimate import Estimate
from pymc_infoplan.estimators.estimator import dense_chunks
from pymc_infoplan.estimators.faint import precise_gains
from pymc_infoplan.estimators.predictive.base import Predictive
from pymc_infoplan.estimators.predictive.families import MAX_OUTCOMES
from pymc_infoplan.estimators.reduction import reduced, total_of

FEW = 128
"""With more unusual outcomes than this among the simulated ones, their plain mean serves."""
UNSEEN_GAIN = 0.5
"""The standard error, in nats, of what an outcome that was never simulated would teach."""


def usual_outcomes(outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a typical outcome (A, 1, Y) of those simulated, and the actions where few differ."""
    count = outcomes.shape[1]
    probe = np.sort(outcomes[:, np.linspace(0, count - 1, 15).astype(int)], axis=1)
    usual = probe[:, 7:8]
    return usual, (outcomes != usual).any(axis=2).sum(axis=1) <= min(FEW, count // 4)


def _listed(
    predictive: Predictive,
    weights: np.ndarray,
    outcomes: np.ndarray,
    usual: np.ndarray,
    rare: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """List the usual outcome of the `rare` actions, its neighbours, and last "any other".

    A neighbour differs by one count in one element of a vector. Neighbours are listed only if they
    hold most of the remaining probability, as they do for counts and not for continuous values.

    Return the log probabilities (rare, K, n), and which of the `outcomes` (A, S) are not listed.
    """
    size = predictive.size if 1 < predictive.size < MAX_OUTCOMES else 0
    steps = np.eye(size + 1, predictive.size, -1) * np.where(usual == 0, 1, -1)
    # The other actions of the block keep an outcome that is sure to be valid.
    listed = np.where(rare[:, None, None], usual + steps, outcomes[:, :1])
    chunks = dense_chunks(predictive, listed, slice(0, len(weights)))
    values = np.concatenate([x[rare] for _, x in chunks], axis=1, dtype=float)
    rest = -np.expm1(np.minimum(values[:, 0], 0))
    near = np.exp(np.minimum(values[:, 1:], 1)).sum(axis=1)
    fits = (near <= rest * (1 + 1e-6) + 1e-14) | (weights == 0)
    counts = fits.all(axis=1) & (near @ weights >= 0.8 * (rest @ weights))
    values[~counts, 1:] = -np.inf
    with np.errstate(divide="ignore"):
        other = np.log(np.maximum(rest - counts[:, None] * near, 0))

    unlisted = rare[:, None] & (outcomes != usual).any(axis=2)
    for action in np.flatnonzero(rare)[counts]:
        for neighbour in listed[action, 1:]:
            unlisted[action] &= (outcomes[action] != neighbour).any(axis=1)
    return np.concatenate([values, other[:, None]], axis=1), unlisted


def rare_estimate(
    predictive: Predictive,
    weights: np.ndarray,
    sources: np.ndarray,
    outcomes: np.ndarray,
    usual: np.ndarray,
    rare: np.ndarray,
    bins: np.ndarray | None,
) -> Estimate:
    """Score the `rare` actions, whose simulated `outcomes` are nearly all the `usual` one.

    The sum over the listed outcomes and "any other" is a lower bound. The few others that were
    simulated show how much more it teaches to know which one came.
    """
    values, others = _listed(predictive, weights, outcomes, usual, rare)
    summed = precise_gains(values, weights, np.zeros(values.shape[:2]), None, bins)
    estimate, p_lump = total_of(summed, weights), summed.weight[:, -1]

    order = np.argsort(~others, axis=1, kind="stable")[:, : max(others.sum(axis=1).max(), 1)]
    real = np.take_along_axis(others, order, axis=1)
    picked = np.take_along_axis(outcomes, order[..., None], axis=1)
    everyone, log_shares = slice(0, len(weights)), np.where(real, 0.0, -np.inf)
    result = reduced(predictive, picked, everyone, weights, log_shares, sources[order], bins)
    lumped = (summed.divergence + summed.correction)[:, -1:]
    real = real[rare]
    more = real * ((result.divergence + result.correction)[rare] - lumped)
    # One pseudo-outcome with no further gain keeps the mean defined where none was simulated.
    count = real.sum(axis=1) + 1
    mean = more.sum(axis=1) / count
    spread = np.sqrt(UNSEEN_GAIN**2 + (real * (more - mean[:, None]) ** 2).sum(axis=1)) / count
    value = estimate.value + p_lump * np.maximum(mean, 0)
    return replace(estimate, value=value, unseen=p_lump * spread)
