"""The posterior sd to expect after some runs: its mean over their possible outcomes.

Where the runs teach little, the particles are reweighted by many simulated outcomes. Where they
teach much, the Gaussian approximation serves if it was found sound, or if it chose for a large
model. Otherwise simulated outcomes are told.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special

from pymc_infoplan.core.progress import progress
from pymc_infoplan.core.resampling import systematic
from pymc_infoplan.core.runs import Run
from pymc_infoplan.design.approximation import scoring_draws
from pymc_infoplan.design.design import Method, is_small
from pymc_infoplan.eig.estimator import dense_chunks, simulated
from pymc_infoplan.errors import ModelError
from pymc_infoplan.goals.gaussian import Covariances, Values
from pymc_infoplan.goals.joint import Actions, jointly
from pymc_infoplan.posterior.belief import Belief
from pymc_infoplan.posterior.gaussian import Frame, is_constant

OUTCOMES, FANTASIES, BLOCKS = 1024, 32, 6
MIN_ESS = 12
"""Reweighting serves if nine outcomes in ten leave an effective sample this large."""


@dataclass(frozen=True, eq=False)
class Forecast:
    """`actions` are the pending runs and the planned ones."""

    belief: Belief
    target: str | Sequence[str] | None
    actions: Actions
    seed: int
    method: Method
    nearly_normal: bool
    """Whether the approximation was checked, and found sound."""

    def expected_sd(self) -> pd.Series:
        labels, function = self.belief.problem.quantities.elements(self.target)
        particles = self.belief.particles
        weights = particles.weights.ravel() / particles.chains
        values = np.where(weights[:, None] > 0, function(particles.flat), 0.0)
        if not np.isfinite(values).all():
            raise ModelError("The target is NaN or infinite for some particles, so it has no sd.")
        values = values - weights @ values
        gaussian = self.method == "gaussian"
        sd = None if gaussian and self.nearly_normal else self._reweighted(values)
        if sd is None and (self.nearly_normal or (gaussian and not is_small(self.belief))):
            sd = self._linearised(function, np.sqrt(weights @ values**2))
        return pd.Series(self._told(function) if sd is None else sd, labels, name="expected_sd")

    def _reweighted(self, values: np.ndarray) -> np.ndarray | None:
        if (found := jointly(self.belief, self.actions)) is None:
            return None
        (predictive, weights), sds, sizes = found, [], []
        weights = weights.ravel()
        sources = systematic(weights / weights.sum(), OUTCOMES, 0.5)
        outcomes = simulated(predictive, sources, self.seed)
        for _, logp in dense_chunks(predictive, outcomes, slice(0, len(weights))):
            with np.errstate(divide="ignore"):
                after = special.softmax(logp[0] + np.log(weights), axis=1)
            squares = np.sum(after**2, axis=1)
            variances = np.maximum(after @ values**2 - (after @ values) ** 2, 0)
            sds.append(np.sqrt(variances))
            sizes.append(
                np.full(len(after), np.inf) if self.belief.problem.discrete else 1 / squares
            )
        enough = np.quantile(np.concatenate(sizes), 0.1, method="lower") >= MIN_ESS
        return np.concatenate(sds).mean(axis=0) if enough else None

    def _linearised(self, function: Values, now: np.ndarray) -> np.ndarray:
        frame = Frame(self.belief, np.random.default_rng(self.seed), None)
        count, sds = len(scoring_draws(frame).centres), []
        # A few draws, at which the design misses, give much of the mean. So many are taken,
        # until data have brought the draws together.
        blocks = max(1, BLOCKS - sum(len(repeats) for _, repeats in frame.measured) // 100)
        for first in range(0, min(blocks * count, len(frame.points) - count + 1), count):
            start = Covariances.of(frame.around(slice(first, first + count)), None)
            slopes, both = start.around.jacobian(function), (start, start.after(self.actions)[0])
            sds.append([np.linalg.norm(slopes @ x.roots[0], axis=2).mean(axis=0) for x in both])
        before, after = np.mean(sds, axis=0)
        if frame.is_normal and is_constant(slopes):
            return np.asarray(after)
        # A skewed quantity's sd is not that of its linearisation, until runs have narrowed it.
        before = np.maximum(before, 1e-300)
        return np.asarray(after * (now / before) ** ((after / before) ** 2))

    def _told(self, function: Values) -> np.ndarray:
        belief, rng, sds = self.belief, np.random.default_rng(self.seed), []
        particles, weights = belief.particles, belief.particles.weights.ravel()
        quiet = replace(belief, settings=replace(belief.settings, progressbar=False))
        # Truths are spread over the first number of the target, on which its sd often depends.
        order = np.argsort(function(particles.flat)[:, 0], kind="stable")
        truths = order[systematic(weights[order] / weights.sum(), FANTASIES, rng.random())]
        with progress("Forecasting", FANTASIES, belief.settings.progressbar) as advance:
            for index, truth in enumerate(truths):
                points, runs = particles.flat[[truth, *rng.permutation(truths)]], list[Run]()
                for action in self.actions:
                    so_far = replace(quiet, history=(*belief.history, *runs))
                    runs.append(so_far.outcome_at(points, dict(action), rng))
                chain = quiet.with_particles(particles.chain(index % particles.chains))
                later = chain.observe(runs, rng)[0].particles
                sds.append(function(later.resampled(rng)[0]).std(axis=0))
                advance(1)
        return np.asarray(np.mean(sds, axis=0))
