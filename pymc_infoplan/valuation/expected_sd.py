"""The posterior sd to expect after some runs, which is its mean over their outcomes.

There is a function for each back end. `values` takes points (N, D) to the quantities (N, T).
"""

import numpy as np

from pymc_infoplan.core.progress import progress
from pymc_infoplan.core.resampling import systematic
from pymc_infoplan.criteria.gaussian.covariances import Covariances, Values
from pymc_infoplan.criteria.reweighted import reweighted
from pymc_infoplan.criteria.scorer import FEWEST_STUDIES, Actions, affordable_studies, replicates
from pymc_infoplan.errors import ModelError
from pymc_infoplan.estimators.estimator import simulated
from pymc_infoplan.estimators.predictive.joint import joined
from pymc_infoplan.inference.belief import Belief
from pymc_infoplan.inference.gaussian import Frame, is_constant
from pymc_infoplan.smc.particles import merge_copies
from pymc_infoplan.valuation.fantasies import fantasy_posteriors
from pymc_infoplan.valuation.gaussian import scoring_draws

STUDIES, FANTASIES = 1024, 32
MAX_ROUNDS, PRECISION = 6, 0.07
"""Fantasies are drawn in rounds, until the mean of their sds has this relative error."""
BLOCKS, BLOCK_DRAWS = 6, 512
"""A few draws, at which the design misses, give much of the mean. So several blocks are taken."""
MIN_ESS = 12
"""Reweighting serves if nine outcomes in ten leave an effective sample this large."""


def centred(belief: Belief, values: Values) -> tuple[np.ndarray, np.ndarray]:
    """Return the particles' values (N, T) less their mean, and their weights (N,)."""
    weights = belief.particles.weights.ravel() / belief.particles.chains
    found = np.where(weights[:, None] > 0, values(belief.particles.flat), 0.0)
    if not np.isfinite(found).all():
        raise ModelError("The target is NaN or infinite for some particles, so it has no sd.")
    return found - weights @ found, weights


def by_reweighting(
    belief: Belief, values: Values, actions: Actions, seed: int
) -> np.ndarray | None:
    """Return None if the runs teach too much for the particles, or are too many."""
    if not belief.problem.independent_runs:
        return None
    found, weights = centred(belief, values)
    points = np.asfortranarray(belief.particles.flat)
    predictive = joined(replicates(belief, points, actions))
    if not belief.problem.discrete:
        weights = merge_copies(points, weights[None])[0]
    if predictive.invalid is not None:
        weights = weights * ~predictive.invalid[0]
    studies = min(4 * affordable_studies(predictive, weights), STUDIES)
    if studies < FEWEST_STUDIES:
        return None
    outcomes = simulated(predictive, systematic(weights, studies, 0.5), seed)
    sds, collisions = [], []
    for _, [after] in reweighted(predictive, outcomes, weights):
        sds.append(np.sqrt(np.maximum(after @ found**2 - (after @ found) ** 2, 0)))
        collisions.append(np.sum(after**2, axis=1))
    enough = np.quantile(np.concatenate(collisions), 0.9) <= 1 / MIN_ESS
    return np.concatenate(sds).mean(axis=0) if enough or belief.problem.discrete else None


def by_gaussian(belief: Belief, values: Values, actions: Actions, seed: int) -> np.ndarray:
    frame = Frame(belief, np.random.default_rng(seed))
    count, sds = scoring_draws(frame, BLOCK_DRAWS), []
    # Data bring the draws together, and then fewer are needed.
    blocks = max(1, BLOCKS - sum(len(repeats) for _, repeats in frame.measured) // 100)
    for first in range(0, min(blocks * count, len(frame.points) - count + 1), count):
        start = Covariances.of(frame.around(slice(first, first + count)), None)
        slopes, both = start.around.jacobian(values), (start, start.after(actions)[0])
        sds.append([np.linalg.norm(slopes @ x.roots[0], axis=2).mean(axis=0) for x in both])
    before, after = np.mean(sds, axis=0)
    if frame.is_normal and is_constant(slopes):
        return np.asarray(after)
    # A skewed quantity's sd is not that of its linearisation, until runs have narrowed it.
    found, weights = centred(belief, values)
    before = np.maximum(before, 1e-300)
    return np.asarray(after * (np.sqrt(weights @ found**2) / before) ** ((after / before) ** 2))


def by_fantasies(belief: Belief, values: Values, actions: Actions, seed: int) -> np.ndarray:
    rng, sds = np.random.default_rng(seed), []
    # The sd of a quantity often depends on its value.
    first = centred(belief, values)[0][:, 0]
    with progress("Forecasting", FANTASIES, belief.settings.progressbar) as advance:
        for _ in range(MAX_ROUNDS):
            for later in fantasy_posteriors(belief, actions, FANTASIES, True, rng, first):
                sds.append(values(later.particles.resampled(rng)[0]).std(axis=0))
                advance(len(sds) <= FANTASIES)
            if np.all(np.std(sds, axis=0) <= PRECISION * np.sqrt(len(sds)) * np.mean(sds, axis=0)):
                break
    return np.asarray(np.mean(sds, axis=0))
