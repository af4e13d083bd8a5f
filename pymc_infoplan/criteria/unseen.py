"""Information that lies in the posterior's far tails, where there are no particles.

An outcome that responds only to a rare value of a latent gets a score of zero, and no Monte Carlo
error, from particles that all lack that value. So for a faint score, outcomes are also simulated
from a weighted sample of the tails. What they teach, times their weights, is a part of the true
information about all latents.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from pymc_infoplan.core.resampling import systematic
from pymc_infoplan.core.runs import Columns, blocks_of, take
from pymc_infoplan.errors import ModelError
from pymc_infoplan.estimators.estimate import Estimate
from pymc_infoplan.estimators.estimator import simulated
from pymc_infoplan.estimators.reduction import reduced
from pymc_infoplan.inference.belief import Belief
from pymc_infoplan.inference.tails import with_tails

FAINT_NATS = 0.005
"""An event that 4,000 particles all miss can teach about this much, so larger scores are safe."""
TAIL_POINTS, BULK_POINTS, BULK_SOURCES = 128, 64, 8


@dataclass(frozen=True, eq=False)
class TailSample:
    """Some tail points, followed by a few particles that stand for the rest of the posterior."""

    belief: Belief
    points: np.ndarray
    weights: np.ndarray
    count: int
    """The number of tail points."""

    @classmethod
    def of(cls, belief: Belief) -> "TailSample":
        found = with_tails(belief)
        weights = found.particles.weights.ravel() / found.particles.chains
        tails = np.flatnonzero(found.in_tails & (weights > 0))
        thinning = max(1, len(tails) // TAIL_POINTS)
        tails = tails[::thinning]
        tail_weights = thinning * weights[tails]
        bulk = systematic(weights * ~found.in_tails, BULK_POINTS, 0.5)
        bulk_weights = np.full(BULK_POINTS, (1 - tail_weights.sum()) / BULK_POINTS)
        points = np.asfortranarray(found.particles.flat[np.r_[tails, bulk]])
        return cls(belief, points, np.r_[tail_weights, bulk_weights], len(tails))

    def allowed_for(self, actions: Columns, estimate: Estimate, about_all: bool) -> Estimate:
        """Return an estimate whose error covers the tails.

        If the score is `about_all` latents, and the particles showed none of it, it is mended too.
        """
        hidden = np.zeros(len(estimate.value))
        faint = np.flatnonzero(estimate.value < FAINT_NATS)
        some = take(actions, faint)
        for block in blocks_of(some, 256) if self.count and len(faint) else ():
            # The model need not hold so far out, and then its tails say nothing.
            with suppress(ModelError):
                hidden[faint[block]] = self._information(take(some, block))
        missed = about_all & (estimate.value < hidden / 100)
        error = np.maximum(hidden - estimate.value / 2, 0) / 2
        return replace(
            estimate,
            value=np.where(missed, hidden, estimate.value),
            unseen=np.hypot(estimate.unseen, error),
        )

    @np.errstate(all="ignore")
    def _information(self, actions: Columns) -> np.ndarray:
        """Return the part of each action's information that the tails' outcomes give."""
        belief, count = self.belief, self.count
        predictive = belief.problem.predict(self.points, belief.history, actions)
        if predictive.invalid is not None:
            return np.zeros(predictive.actions)
        sources = np.r_[:count, count : len(self.points) : BULK_POINTS // BULK_SOURCES]
        outcomes = simulated(predictive, sources, seed=0)
        each = np.broadcast_to(sources, outcomes.shape[:2])
        everyone = slice(0, len(self.points))
        log_shares = np.full(each.shape, -np.log(len(sources)))
        gains = reduced(predictive, outcomes, everyone, self.weights, log_shares, each, None)
        # If ordinary outcomes teach much too, they do so about a nuisance, and so do these.
        only_tails = gains.divergence[:, count:].mean(axis=1) < 10 * FAINT_NATS
        return np.asarray(only_tails * (gains.divergence[:, :count] @ self.weights[:count]))
