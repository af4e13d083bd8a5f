"""Roll the carried inputs forward along imagined runs.

A state that depends on a continuous outcome follows that outcome's median, as in
certainty-equivalent control. A discrete outcome has no typical value, so several paths are
simulated, and a sequence is valued by its mean over them.
"""

import numpy as np

from pymc_infoplan.core.runs import Columns, action_at, by_measure, length, measured, take
from pymc_infoplan.design.carry import Carries, following
from pymc_infoplan.eig.estimator import simulated
from pymc_infoplan.posterior.belief import Belief

DRAWS = 16


class Paths:
    """Each sequence has `count` paths, which are neighbouring rows of its columns."""

    def __init__(self, belief: Belief, carries: Carries, example: Columns, seed: int) -> None:
        self.belief, self.carries, self.seed, self.count = belief, carries, seed, 1
        self.names = belief.problem.schema.outcome_names
        first = take(example, slice(1))
        self.need_outcomes = len(following(carries, first, {}, self.names)) < len(carries)
        if self.need_outcomes:
            rng, particles = np.random.default_rng(seed), belief.particles
            points = particles.resampled(rng, -(-DRAWS // particles.chains))
            self.points = rng.permutation(points.reshape(-1, points.shape[2]))[:DRAWS]
            run = belief.outcome_at(self.points, action_at(first, 0), rng)
            self.count = DRAWS if any(x.dtype.kind != "f" for x in run.outcome.values()) else 1

    def following(self, actions: Columns, depth: int) -> Columns:
        """Return the carried values after these actions. One whose outcome is unmeasured stays."""
        if not self.need_outcomes:
            return following(self.carries, actions, {}, self.names)
        kinds, parts = by_measure(actions), []
        for index in kinds:
            some = take(actions, index)
            outcomes = self._outcomes(some, index % self.count, depth)
            stays = {name: some[name] for name in self.carries}
            parts.append(stays | following(self.carries, some, outcomes, self.names))
        order = np.argsort(np.concatenate(kinds))
        return {name: np.concatenate([x[name] for x in parts])[order] for name in self.carries}

    def _outcomes(self, actions: Columns, paths: np.ndarray, depth: int) -> Columns:
        belief, count = self.belief, length(actions)
        predictive = belief.problem.predict(self.points, belief.history, actions, whole=True)
        if self.count == 1 and (means := predictive.means()) is not None:
            flat = np.broadcast_to(np.median(means, axis=2), (count, predictive.size))
        else:
            draws = simulated(predictive, np.arange(DRAWS), self.seed + depth)
            flat = np.median(draws, axis=1) if self.count == 1 else draws[np.arange(count), paths]
        places = predictive.named(np.arange(predictive.size, dtype=float), 0)
        found = {x: flat[:, places[x].astype(int)] for x in measured(actions, self.names)}
        whole = [x for x in found if self.count > 1 and np.all(found[x] == np.round(found[x]))]
        return found | {name: found[name].astype(int) for name in whole}
