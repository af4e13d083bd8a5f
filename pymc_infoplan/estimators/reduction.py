"""From outcomes to their information gains, and from those to an `Estimate`.

    EIG = sum over outcomes of weight * (divergence + correction)

The gains are computed in single precision (`pairwise`), and again in double if tiny (`faint`).
"""

from typing import Any

import numpy as np

from pymc_infoplan.errors import ModelError
from pymc_infoplan.estimators.estimate import Estimate, batched
from pymc_infoplan.estimators.estimator import dense_chunks
from pymc_infoplan.estimators.faint import FAINT, precise_gains
from pymc_infoplan.estimators.pairwise import Gains, gains
from pymc_infoplan.estimators.predictive.base import Dense, Predictive


def _joined(parts: list[Gains]) -> Gains:
    """Join the gains of several chunks of outcomes."""
    *columns, influences = zip(*parts, strict=True)
    return Gains._make([*(np.concatenate(x, axis=1) for x in columns), sum(influences)])


def reduced(
    predictive: Predictive,
    outcomes: np.ndarray,
    particles: slice,
    weights: np.ndarray,
    log_shares: np.ndarray,
    sources: np.ndarray | None,
    bins: np.ndarray | None,
) -> Gains:
    """Return the outcomes' gains, in double precision for the actions where they are tiny."""

    def part(chunk: slice, actions: np.ndarray | slice) -> tuple[Any, ...]:
        own = None if sources is None else sources[actions, chunk]
        return weights, log_shares[actions, chunk], own, bins

    every = slice(None)
    if (pairs := predictive.pairs(outcomes, particles)) is not None:
        result = gains(pairs, *part(every, every))
    else:
        chunks = dense_chunks(predictive, outcomes, particles)
        result = _joined([gains(Dense(x), *part(s, every)) for s, x in chunks])
    if sources is not None and not result.weight[log_shares > -np.inf].all():
        raise ModelError(
            "An outcome that the model simulated has zero density under the same model. Its "
            "`random` and `logp` disagree, or draws round to the edge of the support."
        )
    total = result.weight.sum(axis=1)
    if sources is not None:
        result.influence[:] += total[:, None] * weights
    faint = (result.weight * result.divergence).sum(axis=1) < FAINT * total
    if faint.any():
        # Nodes are padded to the number that the block's sharpest action needs.
        needed = np.flatnonzero((log_shares[faint] > -np.inf).any(axis=0))[-1] + 1
        log_shares = log_shares[:, :needed]
        sources = None if sources is None else sources[:, :needed]
        chunks = dense_chunks(predictive, outcomes[:, :needed], particles)
        precise = _joined([precise_gains(x[faint], *part(s, faint)) for s, x in chunks])
        for column, better in zip(result, precise, strict=True):
            column[faint, : better.shape[1]] = better
    return result


def estimate_of(result: Gains, mi: np.ndarray, influence: np.ndarray, samples: int) -> Estimate:
    """Return the estimate `mi`, with the diagnostics that the gains give."""

    def mean(values: np.ndarray) -> np.ndarray:
        return np.asarray((result.weight * values).sum(axis=1))

    # Past saturation the source's log odds grow as the square of what is left to resolve.
    excess = mean(0.5 * np.log1p(result.excess))
    count = np.full(len(mi), float(samples))
    coarseness = np.maximum(-mean(result.correction), 0)
    floor, unseen = np.zeros((2, len(mi)))
    mi, saturation = np.maximum(mi, 0), mean(result.collision)
    return Estimate(mi, influence, saturation, excess, count, coarseness, floor, unseen)


def total_of(result: Gains, weights: np.ndarray) -> Estimate:
    """Sum the gains of outcomes that are weighted by their probabilities."""
    plain = (result.weight * result.divergence).sum(axis=1)
    mi = plain + (result.weight * result.correction).sum(axis=1)
    influence = batched(result.influence) - plain[:, None].astype("f") * batched(weights[None])
    return estimate_of(result, mi, influence, len(weights))
